"""`TracedFunction`, which runs a function of a model in a session."""

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.layers.traced import TracedFunction


def test_variable_values_are_fed_without_a_copy_and_can_be_refreshed():
    variable = keras.Variable(np.ones(100, np.float32))
    function = TracedFunction(lambda scale: scale * tf.reduce_sum(variable), [tf.TensorSpec(())], [variable])
    assert np.shares_memory(function.values[0], np.asarray(memoryview(variable.value.read_value())))
    scale = np.array(2, np.float32)
    variable.assign(3 * variable)
    assert function(scale) == [200]
    function.refresh_values()
    assert function(scale) == [600]
