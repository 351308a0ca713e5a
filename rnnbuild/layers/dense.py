"""The dense layer. On sequences it uses a kernel, since TensorFlow's matmul is slow for a small matrix."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.kernels.ops.dense import matmul, matmul_transposed
from rnnbuild.kernels.runtime import buffers
from rnnbuild.layers import context
from rnnbuild.layers.backends.python_ops import call_gradient_function, call_python, forbid_saving
from rnnbuild.utils.arrays import Array

MAX_KERNEL_WEIGHTS = 50_000  # The largest matrix that stays in the L2 cache together with the rows.


@keras.saving.register_keras_serializable("rnnbuild")
class Dense(keras.layers.Dense):
    """Keras's `Dense`, computed by `apply_affine`. It must have a bias."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.activation(apply_affine(inputs, tf.convert_to_tensor(self.kernel), tf.convert_to_tensor(self.bias)))


def apply_affine(values: tf.Tensor, matrix: tf.Tensor, bias: tf.Tensor, transposed: bool = False) -> tf.Tensor:
    """Return `values @ matrix + bias` on the last axis. If `transposed`, `matrix` is [outputs, inputs]."""
    if values.shape.rank == 2:
        return tf.nn.bias_add(tf.matmul(values, matrix, transpose_b=transposed), bias)
    rows = tf.reshape(values, (-1, values.shape[-1]))
    weight_count = matrix.shape.num_elements()  # None if the shape is dynamic.
    fits_kernel = weight_count and weight_count <= MAX_KERNEL_WEIGHTS
    if fits_kernel and context.select_backend([values, matrix]) is context.Backend.FUSED:
        forbid_saving()
        results = tf.custom_gradient(_run_affine_kernel)(rows, tf.transpose(matrix) if transposed else matrix, bias)
    else:
        results = apply_affine(rows, matrix, bias, transposed)
    return tf.reshape(results, [*tf.unstack(tf.shape(values)[:-1]), bias.shape[0] or tf.size(bias)])


def _run_affine_kernel(rows: tf.Tensor, matrix: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """Return `rows @ matrix + bias` and its gradient function, as `tf.custom_gradient` requires."""
    thread_count = context.get_thread_limit()

    def compute_outputs(rows: Array, matrix: Array, bias: Array) -> list[Array]:
        outputs = buffers.allocate_aligned(len(rows), len(bias))
        return [np.add(matmul(rows, matrix, thread_count), bias, out=outputs)]

    def compute_matmul_gradients(rows: Array, matrix: Array, upstream: Array) -> list[Array]:
        return [matmul(upstream, matrix.T, thread_count), matmul_transposed(rows, upstream, thread_count)]

    def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
        shapes = [rows.shape, matrix.shape]
        gradients = call_gradient_function(compute_matmul_gradients, [rows, matrix, upstream], shapes)
        return [*gradients, tf.raw_ops.BiasAddGrad(out_backprop=upstream)]

    (outputs,) = call_python(compute_outputs, [rows, matrix, bias], [(rows.shape[0], bias.shape[0])])
    return outputs, compute_gradients
