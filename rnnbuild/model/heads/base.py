"""The interface of a head."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.spec.task import Task
from rnnbuild.utils.arrays import Array

type Metrics = dict[str, float]
type Predictions = Any  # An array with a row for each example, or a ragged array with a value for each step.

MAX_SAMPLE_EXAMPLES = 1000
MAX_SAMPLE_STEPS = 100_000


class Head(ABC):
    baseline_name: ClassVar[str]
    tolerance: ClassVar[float] = 1e-4  # The maximum of `compute_difference` for a float export.

    def __init__(self, encoding: Encoding, task: Task) -> None:
        self.encoding = encoding
        self.task = task

    @abstractmethod
    def compute_metrics(self, predictions: Predictions, examples: Examples) -> Metrics:
        """Return the metrics of `predictions`. The first is `task.primary_metric`."""

    @abstractmethod
    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        """Return the predictions of a naive predictor that is fitted to `training`."""

    @abstractmethod
    def build_records(self, predictions: Predictions, examples: Examples) -> Iterator[dict[str, Any]]:
        """Yield the JSON object that `predict` outputs for each example."""

    def compute_class_metrics(self, predictions: Predictions, examples: Examples) -> dict[str, Metrics]:
        """Return the metrics of each class or target column, by name."""
        return {}

    def get_initial_bias(self, training: Examples) -> Array | None:
        """Return the output layer's initial bias, or None to keep zeros."""
        return None

    def select_sample(self, examples: Examples, max_count: int = MAX_SAMPLE_EXAMPLES) -> Examples:
        """Return the examples that a run stores to verify its exports."""
        return examples[self.select_sample_indices(examples, max_count)]

    def select_sample_indices(self, examples: Examples, max_count: int = MAX_SAMPLE_EXAMPLES) -> Array:
        """Return the sorted indices of up to `max_count` random examples, with about `MAX_SAMPLE_STEPS` steps."""
        indices = np.random.default_rng(0).permutation(len(examples))[:max_count]
        count = np.searchsorted(examples.inputs.lengths[indices].cumsum(), MAX_SAMPLE_STEPS) + 1
        return np.sort(indices[:count])

    def collect_predictions(self, outputs: list[Array], sample: Examples) -> Predictions:
        """Return the predictions that correspond to an export's output for each example of `sample`."""
        return Ragged.from_sequences(outputs, np.int32) if self.task.predicts_each_step else np.stack(outputs)

    def compute_difference(self, actual: list[Array], expected: list[Array]) -> float:
        """Return the maximum absolute difference between two models' outputs."""
        return float(np.abs(np.stack(actual) - np.stack(expected)).max())


def flatten(values: Predictions) -> Array:
    return values.flatten() if isinstance(values, Ragged) else values
