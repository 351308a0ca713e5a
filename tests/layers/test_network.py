"""Every network of the catalog: padding, saving, and the effect of each option."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import rnnbuild
from rnnbuild.data.examples import Ragged
from rnnbuild.graph import sqrt
from rnnbuild.layers import Recurrent, dropout
from rnnbuild.layers.context import Backend, use_backend
from rnnbuild.layers.outputs import compute_outputs
from rnnbuild.layers.pooling import Pooling
from rnnbuild.model.layers import PoolingConfig
from tests.support import synthetic_data
from tests.support.assertions import assert_close, perturb_weights
from tests.support.model_catalog import MODEL_CATALOG


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_outputs_are_invariant_to_padding_and_saving(name, build_network):
    network, examples = build_network(name)
    inputs = Ragged(examples.inputs.values, np.array([0, 5, 9, 70]), np.array([3, 50, 1, 14]))
    padded, lengths = inputs.to_padded(), None
    if not network.tokens:
        padded[np.arange(50) >= inputs.lengths[:, None]] = np.nan
        lengths = tf.constant(inputs.lengths, tf.int32)
    batch_outputs = compute_outputs(network, tf.constant(padded), lengths).numpy()
    for actual, sequence in zip(batch_outputs, inputs, strict=True):
        expected = compute_outputs(network, tf.constant(sequence[None]), None)[0]
        assert_close(actual[: len(sequence)] if network.config.task.decoder else actual, expected, 1e-5)
    assert np.isfinite(compute_outputs(network, tf.constant(padded[1:2]), tf.constant([0]))).all()

    network.save("model.keras")
    np.testing.assert_array_equal(keras.models.load_model("model.keras")(padded[1:2]), network(padded[1:2]))


@pytest.mark.parametrize(("kind", "expected"), [("last", [-1, -2]), ("mean", [-3, -4]), ("max", [-1, -2])])
def test_pooling_of_negative_outputs_ignores_padding(kind, expected):
    steps = np.array([[[-5, -2], [-1, -6], [0, 0]]], np.float32)
    pooling = Pooling(PoolingConfig(kind, width=2, directions=2))
    assert pooling(steps, mask=tf.constant([[True, True, False]])).numpy().tolist() == [expected]


@pytest.mark.parametrize("kind", ["last", "mean", "max"])
@pytest.mark.parametrize("backend", Backend)
def test_pooling_in_the_recurrence_matches_pooling_of_its_outputs(kind, backend):
    layer = Recurrent("lstm", 11, bidirectional=True, return_sequences=True, seed=0)
    pooling = Pooling(PoolingConfig(kind, width=22, directions=2))
    steps, mask = tf.random.stateless_normal((4, 9, 3), (1, 2)), tf.sequence_mask([9, 0, 1, 5])
    layer.build(steps.shape)
    sources, results = [steps, *(weight.value for weight in perturb_weights(layer).weights)], []
    for compute_pooled in (
        lambda: pooling.run_in_recurrence(layer.build_call(steps, mask)),
        lambda: pooling(layer(steps, mask=mask)),
    ):
        with use_backend(backend), tf.GradientTape() as tape:
            tape.watch(steps)
            pooled = compute_pooled()
            loss = tf.reduce_sum(tf.sin(3 * pooled))
        results.append([pooled, *map(tf.convert_to_tensor, tape.gradient(loss, sources))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_fused_gradients_match_tensorflow_ops(name, build_network):
    network, examples = build_network(name)
    batch, results = examples.get_batch(np.arange(3)), []
    weights = [weight.value for weight in network.trainable_variables]
    for backend in Backend:
        with use_backend(backend), tf.GradientTape() as tape:
            logits = network(batch.inputs[:, :6], np.minimum(batch.lengths, 6))
            loss = tf.reduce_sum(logits * np.random.default_rng(0).normal(size=logits.shape))
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        results.append([logits, *map(tf.convert_to_tensor, gradients)])
    for fused, portable in zip(*results, strict=True):
        assert_close(fused, portable, 5e-4)


def test_max_pooling_propagates_nan():
    layer = Recurrent(lambda cell, x: sqrt(cell.update(cell.state("h"), x)), 1)
    layer.build((None, None, 1))
    steps = tf.constant([[4.0, -1, 9], [-1, 4, 9], [4, 9, 1], [4, 9, -1]])[:, :, None]
    pooled = Pooling(PoolingConfig("max", width=1, directions=1)).run_in_recurrence(layer.build_call(steps))
    np.testing.assert_array_equal(pooled[:, 0], [np.nan, np.nan, 3, np.nan])


def test_second_derivative_of_the_dense_kernel_raises_an_error(tmp_path):
    network = rnnbuild.build(synthetic_data.make_spec("crf_tagger", tmp_path))
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = tf.reduce_sum(network(tf.constant([[32, 48]])) ** 2)
        penalty = tf.reduce_sum(inner.gradient(loss, network.last_layer.kernel) ** 2)
    with pytest.raises(Exception, match="no second derivatives"):
        outer.gradient(penalty, network.last_layer.kernel)


def test_row_of_zeros_is_not_padding():
    synthetic_data.write_file("d.ts", "@classLabel true\n@data\n1,-1:a\n-1,1:b\n")  # Zero is also the mean.
    spec = {"data": {"train": "d.ts"}, "model": {"head": {"type": "classify", "pool": "last"}}}
    network = perturb_weights(rnnbuild.build(spec))
    assert np.abs(network(np.array([[[1.0], [0.0], [1.0]]])) - network(np.array([[[1.0], [1.0]]]))).max() > 1e-3


def test_residual_layer_adds_its_input(tmp_path):
    spec = {"data": synthetic_data.write_series(tmp_path), "model": {"units": 4, "depth": 2, "residual": True}}
    network, rows = rnnbuild.build(spec), tf.constant([[[0.5, 1, 101_000], [2, 0, 101_100]]])
    network.recurrent_layers[1].set_weights([0 * weight for weight in network.recurrent_layers[1].get_weights()])
    one_layer = rnnbuild.build(spec | {"model": {"units": 4}})
    one_layer.recurrent_layers[0].set_weights(network.recurrent_layers[0].get_weights())
    assert_close(network.encode(rows, None).hidden, one_layer.encode(rows, None).hidden, 1e-6)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout", "jitter", "token_dropout"])
def test_noise_applies_only_in_training(option, tmp_path, build_network):
    is_text = option == "token_dropout"
    no_noise = {"dropout": 0, "recurrent_dropout": 0, "token_dropout" if is_text else "jitter": 0}
    data = synthetic_data.write_texts(tmp_path) if is_text else synthetic_data.write_series(tmp_path)
    for rate in (0, 0.4):
        network, examples = build_network({"data": data, "model": no_noise | {"units": 8, option: rate}})
        inputs = [examples.inputs[np.array([1])].to_padded(), None]
        for model in (network, keras.Model(network.inputs, network.output)):
            assert (np.abs(model(inputs, training=True) - model(inputs)).max() > 1e-5) == bool(rate)
            np.testing.assert_array_equal(model(inputs), model(inputs))


def test_relative_forecast_is_shift_equivariant(build_network):
    network, examples = build_network("forecast")
    window = examples.inputs[np.array([7])].to_padded()
    assert [column.name for column in network.config.encoding.features] == ["mode", "a", "b"]
    shift = network(window + np.float32([0, 5, 0])) - network(window)
    np.testing.assert_allclose(shift[0], [[5, 0]] * 3, atol=1e-4)


def test_options_without_effect_on_the_data_are_rejected(tmp_path):
    data = synthetic_data.write_log(tmp_path) | {"features": ["mode"], "window": 4}
    for target, model in (("a", {"head": {"type": "forecast", "joint": True}}), ("hot", {"jitter": 0.1})):
        with pytest.raises(rnnbuild.RnnbuildError, match="has no effect"):
            rnnbuild.build({"data": data | {"target": target}, "model": model})


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_mask_is_uncorrelated_and_shared_with_the_gradient(rate):
    values, seed_generator = tf.ones((64, 35, 101)), keras.random.SeedGenerator(0)
    with tf.GradientTape() as tape:
        tape.watch(values)
        outputs = dropout.apply_dropout(values, rate, seed_generator)
    np.testing.assert_array_equal(tape.gradient(outputs, values), outputs)
    assert np.unique(outputs) == pytest.approx([0, 1 / (1 - rate)])
    mask = np.ravel(outputs) == 0
    next_mask = np.ravel(dropout.apply_dropout(values, rate, seed_generator)) == 0
    assert mask.mean() == pytest.approx(rate, abs=0.005)
    for other_mask in (next_mask, *(np.roll(mask, shift) for shift in (1, 2, 8, 101, 128, 4096))):
        assert abs(np.corrcoef(mask, other_mask)[0, 1]) < 0.01
