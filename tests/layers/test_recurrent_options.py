"""The stateful mode, initialisers and regularisers of `Recurrent`, compared with Keras's layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.initializers import Constant, HeNormal, RandomUniform
from keras.layers import GRU, LSTM, Bidirectional
from keras.regularizers import L1, L2

from rnnbuild import RnnbuildError
from rnnbuild.layers import Recurrent
from tests.support.assertions import assert_close

INPUTS = np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32)
REGULARIZERS = {
    "kernel_regularizer": L2(0.3),
    "recurrent_regularizer": L1(0.05),
    "bias_regularizer": L2(0.7),
    "activity_regularizer": L2(0.2),
}
KERAS_LAYERS = {
    "lstm": lambda **options: LSTM(5, **options),
    "gru": lambda **options: GRU(5, reset_after=False, **options),
    "bidirectional": lambda **options: Bidirectional(LSTM(5, **options)),
}


def build_model(layer):
    return keras.Sequential([keras.Input(batch_shape=(3, None, 4)), layer])


def build_weights(layer):
    layer.build(INPUTS.shape)
    return {weight.name: weight.numpy() for weight in layer.weights}


@pytest.mark.parametrize("name", KERAS_LAYERS)
def test_stateful_layer_matches_keras(name):
    reference = KERAS_LAYERS[name](stateful=True, return_sequences=True)
    reference(INPUTS)
    layer = Recurrent.from_keras(reference)
    assert layer.stateful and len(layer.weights) == len(layer.trainable_weights)
    mask = tf.sequence_mask([8, 2, 0])
    initial_state = [tf.ones((3, 5)) for _ in reference.states]
    for options in ({}, {"mask": mask}, {"initial_state": initial_state}, {}):
        assert_close(layer(INPUTS, **options), reference(INPUTS, **options), 1e-5)
        for actual, expected in zip(layer.states, reference.states, strict=True):
            assert_close(actual, expected, 1e-5)
    layer.reset_states()
    reference.reset_states()
    assert_close(layer(INPUTS), reference(INPUTS), 1e-5)


def test_stateful_model_trains_like_keras():
    reference = build_model(LSTM(5, stateful=True))
    model = build_model(Recurrent.from_keras(reference.layers[0]))
    inputs = np.concatenate([INPUTS, -INPUTS])
    for candidate in (model, reference):
        candidate.compile(keras.optimizers.SGD(0.5), "mse")
        candidate.fit(inputs, np.ones((6, 5)), batch_size=3, epochs=2, shuffle=False, verbose=0)
    for actual, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        assert_close(actual, expected)
    assert_close(model.predict(inputs, batch_size=3, verbose=0), reference.predict(inputs, batch_size=3, verbose=0))


def test_saved_and_exported_stateful_models_continue_a_sequence():
    model = build_model(Recurrent("gru", 5, stateful=True))
    expected = model(INPUTS)
    model.layers[0].reset_state()
    model.save("model.keras")
    model.export("exported", verbose=False)
    exported = tf.saved_model.load("exported")
    for predict in (model, keras.models.load_model("model.keras"), exported.serve):
        predict(INPUTS[:, :3])
        assert_close(predict(INPUTS[:, 3:]), expected, 1e-5)


def test_stateful_layer_requires_one_batch_size():
    with pytest.raises(RnnbuildError, match="requires a static batch size"):
        Recurrent("gru", 5, stateful=True).build((None, None, 4))
    layer = Recurrent("gru", 5, stateful=True)
    layer(INPUTS)
    with pytest.raises(RnnbuildError, match="batch size 3, but got 1"):
        layer(INPUTS[:1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        tf.function(layer, [tf.TensorSpec((None, None, 4))])(INPUTS[:1])


@pytest.mark.parametrize("unit_forget_bias", [True, False])
def test_initializers_match_keras(unit_forget_bias):
    initializers = {
        "kernel_initializer": HeNormal(seed=1),
        "recurrent_initializer": RandomUniform(seed=2),
        "bias_initializer": Constant(0.25),
    }
    reference = LSTM(5, unit_forget_bias=unit_forget_bias, **initializers)
    expected = build_weights(reference)
    layer = Recurrent("lstm", 5, {"forget_bias": float(unit_forget_bias)}, **initializers)
    np.testing.assert_equal(build_weights(layer), expected)
    for source in (layer, Recurrent.from_keras(reference)):
        np.testing.assert_equal(build_weights(Recurrent.from_config(source.get_config())), expected)


def test_initializers_apply_by_the_role_of_a_weight():
    gates = {"projection": 3, "rank": 2, "peephole": True}
    layer = Recurrent("lstm", 5, gates, kernel_initializer="ones", recurrent_initializer=Constant(2))
    values = {name: np.unique(weight).tolist() for name, weight in build_weights(layer).items()}
    assert values["kernel"] == values["kernel_down"] == [1]
    assert values["recurrent_kernel"] == values["recurrent_kernel_down"] == values["projection"] == [2]
    assert values["bias"] == [0, 1] and values["input_peephole"] == [0]


def test_seed_determines_unseeded_initializers_and_directions_differ():
    first, repeated, other = (
        build_weights(Recurrent("gru", 5, bidirectional=True, kernel_initializer="he_normal", seed=seed))
        for seed in (0, 0, 1)
    )
    np.testing.assert_equal(first, repeated)
    assert not np.array_equal(first["forward_kernel"], other["forward_kernel"])
    assert not np.array_equal(first["forward_kernel"], first["backward_kernel"])


@pytest.mark.parametrize("name", KERAS_LAYERS)
def test_regularization_losses_match_keras(name):
    reference = build_model(KERAS_LAYERS[name](bias_initializer="random_normal", **REGULARIZERS))
    build_model(Recurrent.from_keras(reference.layers[0])).save("model.keras")
    model, losses = keras.models.load_model("model.keras"), []
    for candidate in (model, reference):
        with tf.GradientTape() as tape:
            candidate(INPUTS)
            loss = tf.add_n(candidate.losses)
        losses.append((loss, tape.gradient(loss, candidate.weights[0])))
    for actual, expected in zip(*losses, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("option", ["kernel_initializer", "bias_regularizer"])
def test_unknown_initializer_or_regularizer_is_rejected(option):
    with pytest.raises(RnnbuildError, match=f"{option}: .*'unknown'"):
        Recurrent("gru", 5, **{option: "unknown"})
