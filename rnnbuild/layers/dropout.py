"""Random masks. An example's mask does not depend on how its batch is sharded between workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from rnnbuild.kernels.ops import dropout as dropout_kernel
from rnnbuild.layers import context
from rnnbuild.layers.backends.python_ops import call_python, forbid_saving
from rnnbuild.layers.base import Shape
from rnnbuild.utils.arrays import Array, ceil_div

_shard: ContextVar[tuple[tf.Tensor, tf.Tensor] | None] = ContextVar("shard", default=None)


@keras.saving.register_keras_serializable("rnnbuild")
class Dropout(keras.layers.Layer):
    """Returns `apply_dropout` of its input in training. Several layers may share one `seed_generator`."""

    def __init__(self, rate: float, seed_generator: keras.random.SeedGenerator | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate
        self.seed_generator = seed_generator or keras.random.SeedGenerator()
        self.supports_masking = True
        self.built = True

    def call(self, values: tf.Tensor, training: bool = False) -> tf.Tensor:
        return apply_dropout(values, self.rate, self.seed_generator) if training and self.rate else values

    def compute_output_shape(self, values_shape: Shape) -> Shape:
        return values_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rate": self.rate}


@contextmanager
def use_shard(start: tf.Tensor, size: tf.Tensor) -> Iterator[None]:
    """Declare that the ops traced in this scope process `size` examples of a batch, beginning at index `start`."""
    token = _shard.set((start, size))
    try:
        yield
    finally:
        _shard.reset(token)


def sample_sharded(sample_values: Callable[[tf.Tensor], tf.Tensor], shape: Any) -> tf.Tensor:
    """Return this shard's random values, of `shape`, whose first axis is the examples.

    `sample_values(n)` must return at least n values, and a larger n must only append values.
    """
    size = tf.reduce_prod(shape)
    offset = _get_shard_offset(size)
    return tf.reshape(sample_values(offset + size)[offset : offset + size], shape)


def sample_bernoulli(probability: float, shape: Any, seed_generator: keras.random.SeedGenerator) -> tf.Tensor:
    """Return booleans of `shape`. Each uses 16 random bits, not 32, since generating them is most of the cost."""

    def sample_int16(size: tf.Tensor) -> tf.Tensor:
        words = tf.random.stateless_uniform([ceil_div(size, 4)], seed_generator.next(), None, None, tf.int64)
        return tf.reshape(tf.bitcast(words, tf.int16), [-1])

    threshold = min(round(probability * 2**16), 2**16 - 1) - 2**15
    return sample_sharded(sample_int16, shape) < threshold


def sample_dropout_mask(
    rate: float, shape: Any, seed_generator: keras.random.SeedGenerator, dtype: Any = tf.float32
) -> tf.Tensor:
    """Return a dropout mask that is scaled to a mean of 1."""
    return tf.cast(sample_bernoulli(1 - rate, shape, seed_generator), dtype) * (1 / (1 - rate))


def apply_dropout(values: tf.Tensor, rate: float, seed_generator: keras.random.SeedGenerator) -> tf.Tensor:
    """Return `values` times a dropout mask. The kernel regenerates the mask for the gradient and never stores it."""
    if context.select_backend([values]) is not context.Backend.FUSED:
        return values * sample_dropout_mask(rate, tf.shape(values), seed_generator)
    forbid_saving()
    thread_count = context.get_thread_limit()
    mask_arguments = seed_generator.next(), _get_shard_offset(tf.size(values))

    def run_kernel(array: Array, seed: Array, offset: Array) -> list[Array]:
        return [dropout_kernel.apply_dropout(array, rate, hash(tuple(seed.tolist())), int(offset), thread_count)]

    def apply_mask(tensor: tf.Tensor) -> tf.Tensor:
        return call_python(run_kernel, [tensor, *mask_arguments], [values.shape])[0]

    return tf.custom_gradient(lambda tensor: (apply_mask(tensor), apply_mask))(values)


def _get_shard_offset(size: tf.Tensor) -> Any:
    """Return the number of values in the examples before this shard, given that the shard has `size` values."""
    if (shard := _shard.get()) is None:
        return 0
    start, example_count = shard
    return size // example_count * start
