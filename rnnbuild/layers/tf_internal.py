"""Every use of a private TensorFlow name. Each function has a test that fails if its name moves or changes meaning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops import control_flow_util, script_ops
from tensorflow.python.saved_model import save_context

from rnnbuild.utils.arrays import Array


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Return whether an open gradient tape watches any of `tensors`."""
    return bool(record.should_record_backprop(list(tensors)))


def is_in_forward_mode() -> bool:
    """Return whether a `ForwardAccumulator` is open, whichever tensors it watches."""
    return bool(forwardprop_util.pack_tangents([]).indices)


def is_tracing_for_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_in_save_context() -> bool:
    """Return whether `tf.saved_model.save` is running."""
    return save_context.in_save_context()


def get_eager_device_scope() -> str:
    """Return the name in the innermost eager `tf.device` scope, or an empty string."""
    return context.context().device_name


def mark_as_unsaveable(reason: str) -> None:
    """Make `tf.saved_model.save` reject the function that is being traced, if any, with `reason`."""
    graph = tf.compat.v1.get_default_graph()
    if isinstance(graph, FuncGraph):
        graph.mark_as_unsaveable(reason)


class _UnconvertedCallback(script_ops.EagerFunc):
    """TensorFlow passes on the results of an `EagerFunc` as they are. It converts any others, at 10 µs each."""

    def __init__(self, function: Callable[..., list[Any]]) -> None:
        self._function = function

    def __call__(self, device: Any, token: Any, arrays: Sequence[Any]) -> list[Any]:
        return [np.ascontiguousarray(result) for result in self._function(*arrays)]


def register_callback(function: Callable[..., list[Any]]) -> str:
    """Return the token with which a `PyFuncStateless` op of the default graph calls `function` on arrays."""
    callback, graph = _UnconvertedCallback(function), tf.compat.v1.get_default_graph()
    # The registry has only a weak reference, so the graph must keep the callback alive.
    graph.rnnbuild_callbacks = [*getattr(graph, "rnnbuild_callbacks", ()), callback]
    return script_ops._py_funcs.insert(callback)


def clear_devices(graph: tf.Graph) -> None:
    """Remove the device assignment of every op in `graph`."""
    for operation in graph.get_operations():
        operation._set_device("")


def make_session_callable(
    session: tf.compat.v1.Session, feeds: Sequence[tf.Tensor], fetches: Sequence[tf.Tensor]
) -> Callable[..., list[Array]]:
    """Return a function from the values of `feeds` to those of `fetches`.

    With feeds, the public `Session.make_callable` only wraps `Session.run`, which validates each of them in Python.
    """
    options = CallableOptions(feed=[tensor.name for tensor in feeds], fetch=[tensor.name for tensor in fetches])
    return session._make_callable_from_options(options)
