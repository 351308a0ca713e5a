"""Random perturbations of scaled series, for training."""

import math

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.layers import dropout
from rnnbuild.model.layers import ScalingConfig

# A full mixing matrix for each example is quadratic in the columns, so wider tables get one of low rank.
MAX_FULL_RANK_COLUMNS = 128
MIXING_RANK = 8


def apply_jitter(steps: tf.Tensor, config: ScalingConfig, seed_generator: keras.random.SeedGenerator) -> tf.Tensor:
    """Return `steps` with one random mixing and shift for each sequence. The trailing one-hot columns are unchanged."""
    strength = config.jitter
    column_count = sum(column.categories is None for column in config.features)

    def sample_normal(row_count: int) -> tf.Tensor:
        shape = (tf.shape(steps)[0], row_count, column_count)
        return dropout.sample_sharded(lambda size: keras.random.normal([size], seed=seed_generator), shape)

    has_categories = column_count < steps.shape[2]
    numbers = steps[:, :, :column_count] if has_categories else steps
    if column_count <= MAX_FULL_RANK_COLUMNS:
        deviations = np.array([strength / math.sqrt(column_count)] * column_count + [strength], np.float32)
        samples = sample_normal(column_count + 1) * deviations[:, None]
        mixed, shift = tf.matmul(numbers, samples[:, :-1]), samples[:, -1:]
    else:
        down, up, shift = tf.split(sample_normal(2 * MIXING_RANK + 1), [MIXING_RANK, MIXING_RANK, 1], axis=1)
        projected = tf.matmul(numbers, down, transpose_b=True) * (strength / math.sqrt(column_count * MIXING_RANK))
        mixed, shift = tf.matmul(projected, up), shift * strength
    jittered = numbers + mixed + shift
    return tf.concat([jittered, steps[:, :, column_count:]], axis=2) if has_categories else jittered
