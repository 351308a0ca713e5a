"""Selects the back end and the device for a call."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import Enum, auto

import tensorflow as tf

from rnnbuild.kernels.runtime.cores import count_usable_cores
from rnnbuild.layers import tf_internal


class Backend(Enum):
    FUSED = auto()
    PORTABLE = auto()


_backend_override: ContextVar[Backend | None] = ContextVar("backend", default=None)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Use `backend` for every op that is run or traced in this scope."""
    token = _backend_override.set(backend)
    try:
        yield
    finally:
        _backend_override.reset(token)


def get_backend_override() -> Backend | None:
    """Return the back end of the innermost `use_backend` scope, or None."""
    return _backend_override.get()


def use_cpu() -> AbstractContextManager[None]:
    """Return a scope that keeps variables and ops on the CPU. A GPU has no fused kernels, and multiplies in TF32."""
    return tf.device("/CPU:0")


def select_backend(tensors: Sequence[tf.Tensor]) -> Backend:
    """Return `FUSED`, unless the ops on `tensors` may run where Python cannot be called or need forward derivatives."""
    if backend := get_backend_override():
        return backend
    # An accumulator that does not watch `tensors` may still watch their gradients.
    if is_on_gpu() or tf_internal.is_in_forward_mode():
        return Backend.PORTABLE
    if tf.executing_eagerly():
        return Backend.FUSED
    if tf_internal.is_tracing_for_xla() or tf_internal.is_in_save_context():
        return Backend.PORTABLE
    if _is_in_get_concrete_function() and not tf_internal.is_recorded(tensors):
        return Backend.PORTABLE
    return Backend.FUSED


def get_thread_limit() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or count_usable_cores()


def is_on_gpu() -> bool:
    """Return whether an op created now would be placed on a device other than the CPU."""
    scope = tf_internal.get_eager_device_scope() if tf.executing_eagerly() else tf.no_op().device
    if device_type := tf.DeviceSpec.from_string(scope).device_type:
        return device_type != "CPU"
    return bool(tf.config.get_visible_devices("GPU"))


def _is_in_get_concrete_function() -> bool:
    """Return whether the current trace was started by `get_concrete_function`, and not by a call.

    `keras.Model.export` and the TFLite converter trace that way before any save context exists, and then save that
    trace. TensorFlow keeps no state that distinguishes the two kinds of trace, and a layer in a user's model has no
    export hook, so only the call stack can tell. Where it gives a wrong False, `forbid_saving` rejects the export.
    """
    return any(frame.f_code.co_name == "get_concrete_function" for frame, _ in traceback.walk_stack(None))
