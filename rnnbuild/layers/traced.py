"""Runs a traced function of a model with minimal overhead for each call."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.layers import tf_internal
from rnnbuild.layers.context import Backend, get_backend_override, use_backend, use_cpu
from rnnbuild.utils.arrays import Array

INLINE_EXECUTOR = "SINGLE_THREADED_EXECUTOR"
USE_CALLING_THREAD = -1  # As a value of `inter_op_parallelism_threads`.


class TracedFunction:
    """A function that is traced once and runs on the CPU. It takes arrays that match `signature`, and returns a list.

    For a small model, a `tf.function` spends longer dispatching its ops to other threads than running them. Only a
    session runs them in the calling thread. The values of `variables` are fed to the session, and are not copied.
    """

    def __init__(
        self, function: Callable[..., Any], signature: Sequence[tf.TensorSpec], variables: Sequence[keras.Variable]
    ) -> None:
        self._variables = variables
        self.values: list[Array] = []

        def call_stateless(*tensors: tf.Tensor) -> Any:
            with keras.StatelessScope(list(zip(variables, tensors[len(signature) :], strict=True))):
                return function(*tensors[: len(signature)])

        specs = [*signature, *(tf.TensorSpec(variable.shape, variable.dtype) for variable in variables)]
        with (
            use_cpu(),
            use_backend(get_backend_override() or Backend.FUSED),
            tf.experimental.function_executor_type(INLINE_EXECUTOR),
        ):
            self.concrete = tf.function(call_stateless, specs, autograph=False).get_concrete_function()
        # With several workers, Python ops are assigned to a device that exists only in the cluster.
        tf_internal.clear_devices(self.concrete.graph)
        self._captured_values = [tensor.numpy() for tensor in self.concrete.captured_inputs]
        self._session = tf.compat.v1.Session(graph=self.concrete.graph, config=_build_session_config())
        self._callable = tf_internal.make_session_callable(self._session, self.concrete.inputs, self.concrete.outputs)
        self.refresh_values()

    def refresh_values(self) -> None:
        """Set `values` to read-only views of the current values of the variables."""
        with use_cpu():
            self.values = [np.asarray(variable.value.read_value()) for variable in self._variables]

    def __call__(self, *arrays: Any) -> list[Any]:
        return self._callable(*arrays, *self.values, *self._captured_values)


def _build_session_config() -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.intra_op_parallelism_threads = tf.config.threading.get_intra_op_parallelism_threads()
    config.inter_op_parallelism_threads = USE_CALLING_THREAD
    config.experimental.executor_type = INLINE_EXECUTOR
    config.device_count["GPU"] = 0
    return config
