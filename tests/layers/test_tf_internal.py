"""Each private TensorFlow name that the package uses. A failure here means that a TensorFlow release changed one."""

import gc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import rnnbuild
from rnnbuild.layers import tf_internal

SCALAR = tf.TensorSpec(())


def test_no_other_module_imports_private_names():
    pattern = re.compile(r"\btensorflow\.(python|core)\b|\btf\._|\bkeras\.src\b")
    sources = Path(rnnbuild.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if pattern.search(path.read_text("utf-8"))] == ["tf_internal.py"]


def test_is_recorded():
    watched, unwatched = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        assert tf_internal.is_recorded([unwatched, watched])
        assert not tf_internal.is_recorded([unwatched])
    assert not tf_internal.is_recorded([watched])


def test_is_in_forward_mode():
    with tf.autodiff.ForwardAccumulator(tf.constant(1.0), tf.constant(1.0)):
        assert tf_internal.is_in_forward_mode()
    assert not tf_internal.is_in_forward_mode()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_is_tracing_for_xla(jit_compile):
    function = tf.function(lambda: tf.constant(tf_internal.is_tracing_for_xla()), jit_compile=jit_compile)
    assert function() == jit_compile


def test_is_in_save_context():
    module = tf.Module()
    module.is_saving = tf.function(lambda: tf.constant(tf_internal.is_in_save_context()), [])
    assert not module.is_saving()
    tf.saved_model.save(module, "saved")
    assert tf.saved_model.load("saved").is_saving()


def test_get_eager_device_scope():
    assert tf_internal.get_eager_device_scope() == ""
    with tf.device("GPU:0"):
        assert tf_internal.get_eager_device_scope().endswith("GPU:0")


def test_mark_as_unsaveable():
    def mark_and_negate(value):
        tf_internal.mark_as_unsaveable("the reason")
        return -value

    assert mark_and_negate(1) == -1
    with pytest.raises(ValueError, match="the reason"):
        tf.saved_model.save(tf.Module(), "saved", tf.function(mark_and_negate, [SCALAR]))


def test_register_callback_keeps_it_alive_as_long_as_the_graph():
    references = []

    def call_callback(values):
        def double_array(array):
            return [2 * array]

        references.append(weakref.ref(double_array))
        token = tf_internal.register_callback(double_array)
        return tf.raw_ops.PyFuncStateless(input=[values], token=token, Tout=[tf.float32])[0]

    function = tf.function(call_callback, autograph=False).get_concrete_function(tf.TensorSpec((2,)))
    gc.collect()
    assert function(tf.constant([1.0, 2.0])).numpy().tolist() == [2, 4]
    del function
    gc.collect()
    assert references[0]() is None


def test_clear_devices():
    with tf.Graph().as_default() as graph, tf.device("/job:worker/CPU:0"):
        operation = tf.no_op()
    assert operation.device
    tf_internal.clear_devices(graph)
    assert not operation.device


def test_make_session_callable():
    function = tf.function(lambda a, b: (a - b, a * b)).get_concrete_function(SCALAR, SCALAR)
    session = tf.compat.v1.Session(graph=function.graph)
    run_function = tf_internal.make_session_callable(session, function.inputs, function.outputs)
    assert run_function(np.array(5, np.float32), np.array(2, np.float32)) == [3, 10]
