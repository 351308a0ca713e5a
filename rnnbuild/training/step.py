"""One training step, traced once for all batch sizes and sequence lengths."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rnnbuild.data.examples import Batch, Examples
from rnnbuild.inference.keras_engine import get_batch_spec, is_padded
from rnnbuild.layers import Network, dropout
from rnnbuild.layers.losses import compute_training_losses
from rnnbuild.layers.network import Encoded
from rnnbuild.layers.traced import TracedFunction
from rnnbuild.spec.train import Train
from rnnbuild.training.distributed import Workers
from rnnbuild.training.optimizer import WeightUpdater
from rnnbuild.training.weighting import compute_error_scales, make_loss_weights
from rnnbuild.utils.arrays import Array

# The fraction of training over which adversarial perturbations grow. At full size from the start, training stalls.
ADVERSARIAL_RAMP_FRACTION = 0.5
SEED_STRIDE = 1_000_003  # Between the seeds of consecutive steps.
STOP_CODE_COUNT = 5  # Including 0, which means to continue.


class StepStatistics(NamedTuple):
    loss_sum: float
    loss_count: float  # The number of terms in `loss_sum`.
    gradient_norm: float  # Of the mean gradient, before clipping.
    stop_code: int  # The maximum over all workers.


class TrainingStep:
    def __init__(
        self, network: Network, train: Train, training: Examples, updater: WeightUpdater, workers: Workers
    ) -> None:
        self._network = network
        self._train = train
        self._updater = updater
        self._workers = workers
        self._get_loss_weights = make_loss_weights(train, network.config.encoding, training)
        self._error_scales = compute_error_scales(network.config, training, training)
        self._is_padded = is_padded(training)
        self._mean_length = float(training.inputs.lengths.mean())
        self._seeds = [variable for variable in network.variables if variable.name == "seed_generator_state"]
        self._initial_seeds = [seed.numpy() for seed in self._seeds]

        input_spec, *other_specs = get_batch_spec(network, training)
        if not self._is_padded:  # A static length lets TensorFlow constant-fold much of the graph.
            input_spec = tf.TensorSpec((None, training.inputs.lengths[0], *input_spec.shape[2:]), input_spec.dtype)
        signature = [input_spec, *other_specs, tf.TensorSpec((2,), tf.int32), tf.TensorSpec(())]
        if self._error_scales is not None:
            signature.append(tf.TensorSpec((None, *self._error_scales.shape[1:])))
        variables = [*updater.variables, *network.non_trainable_weights]
        self.traced = TracedFunction(self._compute_gradients, signature, variables)
        self.traced.values[: len(updater.weights)] = updater.weights

    def __call__(self, batch: Batch, state: Array, stop_code: int = 0, indices: Array | None = None) -> StepStatistics:
        """Train on this worker's shard of `batch`, and update `state` in place. Return statistics over all workers.

        `indices` locates the batch in the training split, and is required where each group has its own error scale.
        """
        updater = self._updater
        batch_size = len(batch.lengths)
        shard = self._workers.get_shard(batch_size)
        loss_sum = loss_count = squared_norm = 0.0
        if shard.start < shard.stop:
            assert batch.targets is not None
            arguments = [batch.inputs[shard], batch.lengths[shard], state[shard], batch.targets[shard]]
            arguments.append(np.array([updater.step_count, shard.start], np.int32))
            arguments.append(np.array(updater.progress, np.float32))
            if self._error_scales is not None:
                arguments.append(self._error_scales[indices][shard])
            loss_statistics, state[shard], *gradients = self.traced(*arguments)
            loss_sum, loss_count = loss_statistics.tolist()
            squared_norm = updater.load_gradients(gradients)
        else:
            updater.gradient.fill(0)

        if self._workers.count > 1:
            # One all-reduce sums the gradient, the loss and a one-hot stop code.
            scalars = np.array([loss_sum, loss_count, *(np.arange(1, STOP_CODE_COUNT) == stop_code)], np.float32)
            sums = self._workers.all_reduce(np.concatenate([updater.gradient, scalars]))
            loss_sum, loss_count, *code_counts = sums[-len(scalars) :].tolist()
            stop_code = max((code for code, count in enumerate(code_counts, 1) if count), default=0)
            squared_norm = updater.load_flat_gradient(sums[: -len(scalars)])

        if self._network.config.task.predicts_each_step:
            # Batches are bucketed by length, so dividing by `loss_count` would overweight short sequences.
            scale = 1 / (batch_size * self._mean_length)
        else:
            scale = 1 / max(loss_count, 1)
        gradient_norm = math.sqrt(squared_norm) * scale
        updater.apply_gradient(gradient_norm, scale)
        return StepStatistics(loss_sum, loss_count, gradient_norm, stop_code)

    def _compute_gradients(
        self,
        inputs: tf.Tensor,
        lengths: tf.Tensor,
        state: tf.Tensor,
        targets: tf.Tensor,
        position: tf.Tensor,
        progress: tf.Tensor,
        error_scales: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """Return the loss's sum and count, the new state, and the flattened gradients.

        `position` holds the index of the training step, and the offset of the shard in its batch.
        """
        network, train = self._network, self._train
        step_index, shard_offset = position[0], position[1]

        def compute_loss(embedded: Encoded) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
            encoded = network.run_recurrent_layers(embedded, state, training=True)
            losses, mask = compute_training_losses(network, encoded, Batch(inputs, lengths, targets), error_scales)
            return tf.reduce_sum(losses * mask * self._get_loss_weights(targets)), tf.reduce_sum(mask), encoded.state

        # Seeds depend only on the step index, so that a resumed run draws the same random numbers.
        for seed, initial_seed in zip(self._seeds, self._initial_seeds, strict=True):
            stride = np.array([SEED_STRIDE, 0], initial_seed.dtype)
            seed.assign(initial_seed + tf.cast(step_index, initial_seed.dtype) * stride)
        weights = [variable.value for variable in self._updater.variables]
        with dropout.use_shard(shard_offset, tf.size(lengths)), tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            embedded = network.embed(inputs, lengths if self._is_padded else None, training=True)
            if train.adversarial:
                with tape.stop_recording():
                    with tf.GradientTape(watch_accessed_variables=False) as input_tape:
                        input_tape.watch(embedded.hidden)
                        clean_loss = compute_loss(embedded)[0]
                    direction = _normalize_sequences(input_tape.gradient(clean_loss, embedded.hidden))
                    strength = train.adversarial * tf.minimum(progress / ADVERSARIAL_RAMP_FRACTION, 1.0)
                    perturbation = direction * _compute_sequence_norms(embedded) * strength
                embedded = embedded._replace(hidden=embedded.hidden + perturbation)
            loss_sum, loss_count, new_state = compute_loss(embedded)
        gradients = self._updater.flatten_gradients(tape.gradient(loss_sum, weights))
        return [tf.stack([loss_sum, loss_count]), new_state, *gradients]


def _normalize_sequences(sequences: tf.Tensor) -> tf.Tensor:
    return tf.math.l2_normalize(sequences, axis=(1, 2), epsilon=1e-30)


def _compute_sequence_norms(embedded: Encoded) -> tf.Tensor:
    """Return the norm of each sequence without its padding, as [batch, 1, 1]."""
    squares = tf.reduce_sum(tf.square(embedded.hidden), axis=2)
    if embedded.mask is not None:
        squares = tf.where(embedded.mask, squares, 0.0)
    return tf.sqrt(tf.reduce_sum(squares, axis=1))[:, None, None]
