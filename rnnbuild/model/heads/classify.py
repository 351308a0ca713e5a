"""A label for each sequence, or several binary labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples
from rnnbuild.model.heads.base import Head, Metrics, Predictions, flatten
from rnnbuild.model.heads.metrics import (
    compute_label_metrics,
    compute_macro_f1,
    compute_metrics_from_counts,
    compute_standard_metrics,
)
from rnnbuild.spec.task import TargetType, Task
from rnnbuild.utils.arrays import Array


class ClassificationHead(Head):
    baseline_name = "most frequent label"

    def compute_metrics(self, predictions: Predictions, examples: Examples) -> Metrics:
        macro_f1 = compute_macro_f1(self.compute_class_metrics(predictions, examples))
        return compute_standard_metrics(self, predictions, examples) | {"macro_f1": macro_f1}

    def compute_class_metrics(self, predictions: Predictions, examples: Examples) -> dict[str, Metrics]:
        return compute_label_metrics(examples.labels, predictions.argmax(axis=1), flatten(examples.targets))

    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        frequencies = np.bincount(flatten(training.targets), minlength=len(self.encoding.labels)) / len(training)
        return np.broadcast_to(frequencies, (len(examples), len(frequencies)))

    def build_records(self, predictions: Predictions, examples: Examples) -> Iterator[dict[str, Any]]:
        labels = self.encoding.labels
        for label_index, row in zip(predictions.argmax(axis=1), predictions.tolist(), strict=True):
            yield {"label": labels[label_index], "probabilities": dict(zip(labels, row, strict=True))}


class MultiLabelHead(Head):
    baseline_name = "label frequencies"

    def get_initial_bias(self, training: Examples) -> Array:
        """Return each label's log-odds. From a zero bias, the units saturate to supply that offset instead."""
        positive_counts = flatten(training.targets).sum(axis=0)
        return np.log((positive_counts + 0.5) / (len(training) - positive_counts + 0.5))

    def compute_metrics(self, predictions: Predictions, examples: Examples) -> Metrics:
        """Return F1 first: where labels are rare, predicting none of them has a high accuracy."""
        macro_f1 = compute_macro_f1(self.compute_class_metrics(predictions, examples))
        return {"macro_f1": macro_f1} | compute_standard_metrics(self, predictions, examples)

    def compute_class_metrics(self, predictions: Predictions, examples: Examples) -> dict[str, Metrics]:
        predicted, true = predictions > 0.5, flatten(examples.targets) > 0.5
        return compute_metrics_from_counts(
            self.encoding.labels, (predicted & true).sum(axis=0), predicted.sum(axis=0), true.sum(axis=0)
        )

    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        return np.broadcast_to(flatten(training.targets).mean(axis=0), flatten(examples.targets).shape)

    def build_records(self, predictions: Predictions, examples: Examples) -> Iterator[dict[str, Any]]:
        for row in predictions.tolist():
            probabilities = dict(zip(self.encoding.labels, row, strict=True))
            yield {
                "labels": [label for label, probability in probabilities.items() if probability > 0.5],
                "probabilities": probabilities,
            }


def create_head(encoding: Encoding, task: Task) -> Head:
    head_type = MultiLabelHead if task.target_type is TargetType.MULTI_LABEL else ClassificationHead
    return head_type(encoding, task)
