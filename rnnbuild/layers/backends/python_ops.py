"""TensorFlow ops that call kernels through Python. They cannot be saved, and have only first, reverse derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from rnnbuild.layers import tf_internal

REJECTED_GRADIENT = "RnnbuildRejectedGradient"

type ArrayFunction = Callable[..., list[Any]]


def call_python(function: ArrayFunction, operands: Sequence[Any], shapes: Sequence[Any]) -> list[tf.Tensor]:
    """Return the results of a pure `function` that maps the arrays of `operands` to float32 arrays of `shapes`."""
    dtypes = [tf.float32] * len(shapes)
    if tf_internal.is_in_forward_mode():  # The accumulator was opened after the back end was selected.
        _reject_derivative()
    if tf.executing_eagerly():
        return tf.nest.flatten(tf.numpy_function(function, operands, dtypes, stateful=False))
    results = tf.raw_ops.PyFuncStateless(input=operands, token=tf_internal.register_callback(function), Tout=dtypes)
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return results


def call_gradient_function(
    function: ArrayFunction, operands: list[tf.Tensor], shapes: list[Any], depends_on: Sequence[tf.Tensor] = ()
) -> list[Any]:
    """Return `call_python` of the arguments, as an op whose own gradient raises an error and is not silently zero.

    `depends_on` lists the tensors besides `operands` that the results are a function of.
    """
    sources = [tensor for tensor in (*operands, *depends_on) if tensor.dtype.is_floating]
    if not tf_internal.is_recorded(sources):
        with tf.compat.v1.get_default_graph().gradient_override_map({"PyFuncStateless": REJECTED_GRADIENT}):
            return call_python(function, operands, shapes)

    def reject_gradient(*upstream: tf.Tensor) -> list[Any]:
        return call_python(_reject_derivative, [upstream[0]], [source.shape for source in sources])

    return tf.custom_gradient(lambda *_: (call_python(function, operands, shapes), reject_gradient))(*sources)


def forbid_saving() -> None:
    """Make `tf.saved_model.save` reject the function that is being traced."""
    tf_internal.mark_as_unsaveable(
        "This function was traced with rnnbuild's fused kernels, which run only in this process. "
        "Export a new tf.function that has not been called, or create the layer with fused=False."
    )


def _reject_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "Fused kernels have no second derivatives and no forward mode: create the layer with fused=False."
    )


@tf.RegisterGradient(REJECTED_GRADIENT)
def _build_rejected_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    """Return gradients that raise an error when run, for a graph that is differentiated after it was traced.

    The forward derivatives of a traced graph are also built from this function.
    """
    operands = [gradient for gradient in upstream if gradient is not None]
    gradients = call_python(_reject_derivative, operands, [source.shape for source in op.inputs])
    return [
        gradient if gradient.dtype == source.dtype else None
        for gradient, source in zip(gradients, op.inputs, strict=True)
    ]
