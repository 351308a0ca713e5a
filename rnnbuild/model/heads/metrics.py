"""Classification and regression metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnbuild.data.encoding import Column
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.model.heads.base import Head, Metrics, Predictions, flatten
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import Array

METRIC_CHUNK_VALUES = 1 << 20  # A long horizon has too many errors to keep in memory.


def compute_standard_metrics(head: Head, predictions: Predictions, examples: Examples) -> Metrics:
    """Return the metrics that every task of the same target type has. Exports are verified on these."""
    match head.task.target_type:
        case TargetType.LABEL:
            labels = flatten(predictions) if head.task.decoder else predictions.argmax(axis=1)
            return {"accuracy": float(np.mean(labels == flatten(examples.targets)))}
        case TargetType.MULTI_LABEL:
            return {"accuracy": float(np.mean((predictions > 0.5) == examples.targets))}
        case TargetType.NUMBER:
            return compute_error_metrics(head.encoding.targets, predictions, examples, head.encoding.target_scales)[0]
        case TargetType.TOKEN:
            loss = -float(flatten(predictions).mean(dtype=np.float64))
            return {"loss": loss, "perplexity": compute_perplexity(loss)}


def compute_perplexity(losses: Array | float) -> Any:
    """Return the exponential of each loss as a Python float, limited so that it stays finite."""
    return np.exp(np.minimum(losses, 700)).tolist()


def compute_metrics_from_counts(
    names: Sequence[str], correct_counts: Array, predicted_counts: Array, true_counts: Array
) -> dict[str, Metrics]:
    """Return each class's precision, recall and F1. A class that is neither predicted nor true is omitted."""
    return {
        name: {
            "precision": float(correct / max(predicted, 1)),
            "recall": float(correct / max(true, 1)),
            "f1": float(2 * correct / (predicted + true)),
            "examples": int(true),
        }
        for name, correct, predicted, true in zip(names, correct_counts, predicted_counts, true_counts, strict=True)
        if predicted + true
    }


def compute_label_metrics(names: Sequence[str], predicted: Array, true: Array) -> dict[str, Metrics]:
    """Return each class's metrics, from the predicted and true label indices."""
    counts = (np.bincount(labels, minlength=len(names)) for labels in (true[predicted == true], predicted, true))
    return compute_metrics_from_counts(names, *counts)


def compute_macro_f1(class_metrics: dict[str, Metrics]) -> float:
    return float(np.mean([metrics["f1"] for metrics in class_metrics.values()])) if class_metrics else 1.0


def compute_error_metrics(
    columns: Sequence[Column], predictions: Predictions, examples: Examples, scales: Array
) -> tuple[Metrics, dict[str, Metrics]]:
    """Return the metrics over all target `columns`, and those of each. `scales` must broadcast to `predictions`."""
    assert examples.targets is not None
    sums = np.zeros((4, len(columns)))
    chunk_size = max(METRIC_CHUNK_VALUES // predictions[0].size, 1)
    scales = np.broadcast_to(scales, predictions.shape)
    for start in range(0, len(predictions), chunk_size):
        stop = min(start + chunk_size, len(predictions))
        targets = examples.targets[np.arange(start, stop)]
        targets = targets.to_padded() if isinstance(targets, Ragged) else targets
        is_present = ~np.isnan(targets)
        errors = np.where(is_present, predictions[start:stop].astype(np.float64) - targets, 0)
        terms = np.square(errors / scales[start:stop]), np.square(errors), np.abs(errors), is_present
        sums += [term.reshape(-1, len(columns)).sum(axis=0) for term in terms]
    by_target = {column.name: _average_errors(*totals) for column, totals in zip(columns, sums.T, strict=True)}
    return _average_errors(*sums.sum(axis=1)), by_target


def _average_errors(scaled_squares: float, squares: float, magnitudes: float, count: float) -> Metrics:
    count = count or np.nan
    return {
        "scaled_mse": float(scaled_squares / count),
        "rmse": float(np.sqrt(squares / count)),
        "mae": float(magnitudes / count),
    }
