"""Numeric targets for each sequence, in the units of the data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnbuild.data.examples import Examples
from rnnbuild.model.heads.base import Head, Metrics, Predictions
from rnnbuild.model.heads.metrics import compute_error_metrics, compute_standard_metrics
from rnnbuild.utils.arrays import Array


class RegressionHead(Head):
    baseline_name = "training mean"

    def compute_metrics(self, predictions: Predictions, examples: Examples) -> Metrics:
        """Return `scaled_mse` first, because it weighs all targets alike, whatever their units."""
        return compute_standard_metrics(self, predictions, examples)

    def compute_class_metrics(self, predictions: Predictions, examples: Examples) -> dict[str, Metrics]:
        if len(self.encoding.targets) == 1:
            return {}
        return compute_error_metrics(self.encoding.targets, predictions, examples, self.encoding.target_scales)[1]

    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        return np.tile([target.mean for target in self.encoding.targets], (len(examples), 1))

    def build_records(self, predictions: Predictions, examples: Examples) -> Iterator[dict[str, Any]]:
        names = [target.name for target in self.encoding.targets]
        return ({"values": values.tolist(), "columns": names} for values in predictions)

    def compute_difference(self, actual: list[Array], expected: list[Array]) -> float:
        """Return the maximum difference in training deviations, beyond the float32 rounding of the value."""
        differences = np.abs(np.stack(actual) - np.stack(expected)) - 2 * np.spacing(np.abs(np.stack(expected)))
        return float((np.maximum(differences, 0) / self.encoding.target_scales).max())


create_head = RegressionHead
