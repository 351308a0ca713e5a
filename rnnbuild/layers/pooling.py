"""The layer that reduces the step axis."""

from typing import Any

import keras
import tensorflow as tf

from rnnbuild.graph.nodes import Op
from rnnbuild.layers.backends.call import RecurrenceCall
from rnnbuild.layers.backends.dispatch import run_recurrence
from rnnbuild.layers.base import ConfiguredLayer, Shape
from rnnbuild.model.layers import PoolingConfig

MASKED_VALUE = -1e30  # Below any valid value, but finite, so that an empty sequence gives no NaN.


@keras.saving.register_keras_serializable("rnnbuild")
class Pooling(ConfiguredLayer[PoolingConfig]):
    """Returns one vector for each sequence. Masked steps must contain zeros, and do not affect the result."""

    config_type = PoolingConfig

    def __init__(self, config: PoolingConfig, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(config, config.name, **kwargs)
        if config.kind == "attention":
            width = config.width
            self.keys = self.add_weight((width, width), keras.initializers.GlorotUniform(seed), name="keys")
            self.query = self.add_weight((width, 1), keras.initializers.GlorotUniform(seed + 1), name="query")

    def call(self, steps: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        match self.config.kind:
            case "last":
                return get_last_step(steps, mask, self.config.directions)
            case "mean":
                return _divide_by_step_count(tf.reduce_sum(steps, axis=1), steps, mask)
            case "max":
                maxima = tf.reduce_max(_suppress_masked_steps(steps, mask), axis=1)
                return maxima * tf.cast(maxima > MASKED_VALUE / 2, tf.float32)
            case _:
                logits = keras.ops.matmul(tf.tanh(keras.ops.matmul(steps, self.keys)), self.query)
                attention = tf.nn.softmax(_suppress_masked_steps(logits, mask)[:, :, 0])
                return tf.reduce_sum(steps * attention[:, :, None], axis=1)

    def run_in_recurrence(self, call: RecurrenceCall) -> tf.Tensor:
        """Return the pooled outputs of `call`, reduced inside its loop so that no step's output is stored.

        The kind must not be `attention`.
        """
        call = call._replace(return_sequences=False)
        match self.config.kind:
            case "last":
                return run_recurrence(call).outputs
            case "mean":
                sums = run_recurrence(call._replace(equations=call.equations.add_pooling_state(Op.ADD))).outputs
                return _divide_by_step_count(sums, call.stepwise_input, call.mask)
            case _:
                call = call._replace(
                    equations=call.equations.add_pooling_state(Op.MAXIMUM), last_state_start=MASKED_VALUE
                )
                return run_recurrence(call).outputs

    def compute_mask(self, steps: tf.Tensor, mask: tf.Tensor | None) -> None:
        return None

    def compute_output_shape(self, steps_shape: Shape) -> Shape:
        return steps_shape[0], self.config.width


def get_last_step(steps: tf.Tensor, mask: tf.Tensor | None, directions: int) -> tf.Tensor:
    """Return each direction's final output. That of the backward direction is at the first valid step."""
    width = steps.shape[2]
    if mask is None:
        last_outputs, first_outputs = steps[:, -1], steps[:, 0]
    else:
        step_count, is_valid = tf.shape(steps)[1], tf.cast(mask, tf.int32)
        last_indices = tf.reduce_max(is_valid * tf.range(step_count), axis=1)
        first_indices = step_count - 1 - tf.reduce_max(is_valid * (step_count - 1 - tf.range(step_count)), axis=1)
        rows = tf.reshape(steps, (-1, width))
        starts = tf.range(tf.shape(steps)[0]) * step_count
        last_outputs, first_outputs = tf.gather(rows, starts + last_indices), tf.gather(rows, starts + first_indices)
    if directions == 1:
        return last_outputs
    return tf.concat([last_outputs[:, : width // 2], first_outputs[:, width // 2 :]], axis=1)


def _suppress_masked_steps(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Return `values` with `MASKED_VALUE` added at masked steps."""
    return values if mask is None else values + tf.cast(~mask, tf.float32)[:, :, None] * MASKED_VALUE


def _divide_by_step_count(sums: tf.Tensor, steps: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Return `sums` divided by each sequence's number of valid steps, or by 1 if it has none."""
    counts = tf.shape(steps)[1] if mask is None else tf.reduce_sum(tf.cast(mask, tf.int32), axis=1, keepdims=True)
    return sums / tf.cast(tf.maximum(counts, 1), tf.float32)
