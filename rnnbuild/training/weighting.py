"""The weights of classes and of groups, in the training loss and in the validation score."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.heads.base import Predictions, flatten
from rnnbuild.spec.train import Train
from rnnbuild.training.series_statistics import compute_group_scales
from rnnbuild.utils.arrays import Array

MIN_PROBABILITY = 1e-7


def make_loss_weights(train: Train, encoding: Encoding, training: Examples) -> Callable[[tf.Tensor], tf.Tensor | float]:
    """Return a function from a batch's targets to their weights in the loss."""
    if train.class_weight is None:
        return lambda targets: 1.0
    weights = _compute_class_weights(train, encoding, training)
    if encoding.yes_or_no:
        return lambda targets: 1 + targets * (weights - 1)
    return lambda targets: tf.gather(weights, targets)


def compute_weighted_metrics(
    train: Train, encoding: Encoding, predictions: Predictions, examples: Examples
) -> tuple[float, float | None]:
    """Return the accuracy and the cross-entropy under `train.class_weight`. Tags have no probabilities, so no loss.

    Multi-label metrics are the mean over the columns, which are weighted independently.
    """
    class_weights = _compute_class_weights(train, encoding, examples)
    targets = flatten(examples.targets)
    if encoding.yes_or_no:
        weights = 1 + targets * (class_weights - 1)
        is_correct = (predictions > 0.5) == targets
        likelihoods = np.where(targets, predictions, 1 - predictions)
    elif isinstance(predictions, Ragged):
        return float(np.average(predictions.flatten() == targets, weights=class_weights[targets])), None
    else:
        weights = class_weights[targets]
        is_correct = predictions.argmax(axis=1) == targets
        is_trained_label = targets < predictions.shape[1]  # A label that training never saw adds no loss.
        likelihoods = np.where(is_trained_label, predictions[np.arange(len(targets)), targets * is_trained_label], 1)
    losses = -np.log(np.maximum(likelihoods, MIN_PROBABILITY))
    accuracy = np.average(is_correct, axis=0, weights=weights.astype(float)).mean()
    loss = np.average(losses, axis=0, weights=weights.astype(float)).mean()
    return float(accuracy), float(loss)


def compute_error_scales(config: ModelConfig, examples: Examples, training: Examples) -> Array | None:
    """Return the divisor of each example's errors, or None if it is the training deviation for all examples.

    Only `scaling: window` can fit a small series beside large ones, so only then are all groups weighted equally.
    """
    if not config.task.window_scaling:
        return None
    return compute_group_scales(examples, training, config.encoding)


def _compute_class_weights(train: Train, encoding: Encoding, examples: Examples) -> Array:
    """Return a weight for each label. A multi-label column's is that of its positives, and its negatives have 1."""
    labels = examples.labels or encoding.labels
    if isinstance(train.class_weight, dict):
        return np.array([train.class_weight.get(label, 1.0) for label in labels], np.float32)
    if encoding.yes_or_no:
        positives = np.maximum(flatten(examples.targets).sum(axis=0), 1)
        return (np.maximum(len(examples) - positives, 1) / positives).astype(np.float32)
    counts = np.bincount(flatten(examples.targets), minlength=len(encoding.labels)).clip(min=1)
    return (counts.mean() / counts).astype(np.float32)
