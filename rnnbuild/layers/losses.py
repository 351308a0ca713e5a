"""The losses, selected by the task's target type and decoder."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.data.examples import Batch
from rnnbuild.layers.network import Encoded, Network
from rnnbuild.spec.task import TargetType

# Each item's loss, and its weight, which is 0 for padding and missing targets. Both have the shape of the targets.
type Losses = tuple[tf.Tensor, tf.Tensor]

# A sampled softmax always includes this many of the most frequent tokens, or this fraction if that is fewer.
ALWAYS_SAMPLED_COUNT = 500
ALWAYS_SAMPLED_FRACTION = 1 / 8


def compute_losses(network: Network, logits: tf.Tensor, batch: Batch, error_scales: Any = None) -> Losses:
    """Return the exact losses of `logits`. Numeric errors are divided by `error_scales`, or the training deviations."""
    task = network.config.task
    match task.target_type:
        case TargetType.NUMBER:
            assert task.loss is not None
            if error_scales is None:
                error_scales = network.config.encoding.target_scales
            is_present = ~tf.math.is_nan(batch.targets)
            errors = tf.where(is_present, logits - batch.targets, 0.0) / error_scales
            return ERROR_LOSSES[task.loss](errors), tf.cast(is_present, tf.float32)
        case TargetType.MULTI_LABEL:
            return tf.nn.sigmoid_cross_entropy_with_logits(batch.targets, logits), tf.ones_like(logits)
        case TargetType.TOKEN:
            return compute_token_losses(logits, batch.targets), _build_step_mask(batch)
        case TargetType.LABEL if network.crf is not None:
            return _compute_crf_losses(network, logits, batch)
        case TargetType.LABEL:
            # A label that was absent from the training split has no logit.
            has_logit = batch.targets < logits.shape[-1]
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.where(has_logit, batch.targets, 0), logits)
            weights = tf.cast(has_logit, tf.float32)
            return losses, weights * _build_step_mask(batch) if task.predicts_each_step else weights


def compute_training_losses(network: Network, encoded: Encoded, batch: Batch, error_scales: Any = None) -> Losses:
    """Return the losses that training minimises, which include label smoothing and softmax sampling."""
    task = network.config.task
    if task.sampled_softmax:
        return _compute_sampled_losses(network, encoded, batch)
    logits = network.decode(encoded, training=True)
    losses, weights = compute_losses(network, logits, batch, error_scales)
    if smoothing := task.label_smoothing:
        if task.target_type is TargetType.MULTI_LABEL:
            uniform_losses = tf.nn.softplus(logits) - logits / 2
        else:
            uniform_losses = -tf.reduce_mean(tf.nn.log_softmax(logits), axis=-1)
        losses = (1 - smoothing) * losses + smoothing * uniform_losses
    return losses, weights


def compute_token_losses(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Return the cross-entropy of each target. On a CPU this is several times faster than TensorFlow's op."""
    indices = tf.stack([tf.range(tf.size(targets)), tf.reshape(targets, [-1])], axis=1)

    @tf.custom_gradient
    def compute_row_losses(rows: tf.Tensor) -> tuple[tf.Tensor, Any]:
        maxima = tf.reduce_max(rows, axis=1, keepdims=True)
        exponentials = tf.exp(rows - maxima)
        sums = tf.reduce_sum(exponentials, axis=1)

        def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
            return tf.tensor_scatter_nd_sub(exponentials * (upstream / sums)[:, None], indices, upstream)

        return tf.math.log(sums) + maxima[:, 0] - tf.gather_nd(rows, indices), compute_gradient

    return tf.reshape(compute_row_losses(tf.reshape(logits, (-1, tf.shape(logits)[-1]))), tf.shape(targets))


def _compute_huber_loss(errors: tf.Tensor) -> tf.Tensor:
    clipped = tf.clip_by_value(errors, -1.0, 1.0)
    return clipped * (errors - clipped / 2)


ERROR_LOSSES: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "mae": tf.abs,
    "mse": tf.square,
    "huber": _compute_huber_loss,
}


def _compute_crf_losses(network: Network, logits: tf.Tensor, batch: Batch) -> Losses:
    """Return each sequence's negative log-likelihood, divided equally among its steps."""
    assert network.crf is not None
    mask = _build_step_mask(batch)
    tags = tf.minimum(batch.targets, logits.shape[-1] - 1)
    has_all_logits = tf.cast(tf.reduce_all(tf.equal(tags, batch.targets), axis=1, keepdims=True), tf.float32)
    sequence_losses = -network.crf.compute_log_likelihood(logits, tags, batch.lengths)
    step_losses = sequence_losses / tf.cast(tf.maximum(batch.lengths, 1), tf.float32)
    return mask * step_losses[:, None], mask * has_all_logits


def _compute_sampled_losses(network: Network, encoded: Encoded, batch: Batch) -> Losses:
    """Return the losses over the batch's targets and other tokens, sampled with probability proportional to 1 / rank.

    Dividing by that probability keeps the estimate of the softmax's denominator unbiased.
    """
    assert network.token_scores is not None
    token_count = network.config.output_width
    always_sampled_count = min(ALWAYS_SAMPLED_COUNT, token_count * ALWAYS_SAMPLED_FRACTION)
    probabilities = np.minimum(always_sampled_count / np.arange(1, token_count + 1), 1).astype(np.float32)
    targets = tf.reshape(batch.targets, (-1, 1))
    probabilities = tf.tensor_scatter_nd_update(probabilities, targets, tf.ones(tf.size(targets)))
    is_sampled = keras.random.uniform((token_count,), seed=network.token_scores.seed_generator) < probabilities
    token_ids = tf.where(is_sampled)[:, 0]
    logits = network.decode(encoded, training=True, token_ids=token_ids) - tf.math.log(
        tf.gather(probabilities, token_ids)
    )
    sample_indices = tf.cumsum(tf.cast(is_sampled, tf.int32), exclusive=True)
    return compute_losses(network, logits, batch._replace(targets=tf.gather(sample_indices, batch.targets)))


def _build_step_mask(batch: Batch) -> tf.Tensor:
    return tf.sequence_mask(batch.lengths, tf.shape(batch.inputs)[1], tf.float32)
