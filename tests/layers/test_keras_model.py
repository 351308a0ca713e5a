"""A network as an ordinary Keras model: symbolic tensors, `predict`, `evaluate`, `fit` and `export`."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnbuild import RnnbuildError
from rnnbuild.data.examples import Ragged
from rnnbuild.layers.outputs import compute_outputs
from tests.support.assertions import assert_close, run_in_subprocess
from tests.support.model_catalog import MODEL_CATALOG
from tests.support.synthetic_data import make_spec

LENGTHS = np.array([3, 13, 1, 8])
IS_PADDING = np.arange(LENGTHS.max()) >= LENGTHS[:, None]
# Classification of a series and of text, regression, tags of a series and of text, a language model and a forecast.
HEAD_EXAMPLES = ["gru", "gru_none", "lstm_peephole", "own_cell", "crf_tagger", "words", "forecast"]


def make_padded_inputs(examples):
    """Return four sequences of `LENGTHS`. Their padding is NaN or a valid id, so only the lengths identify it."""
    inputs = Ragged(examples.inputs.values, np.array([0, 5, 9, 70]), LENGTHS).to_padded()
    inputs[IS_PADDING] = np.nan if inputs.ndim == 3 else inputs[0, 0]
    return inputs


def assert_rows_match(batch_outputs, compute_row):
    """Assert that each row of `batch_outputs` starts with `compute_row(index)`, which has no padding."""
    for index, actual in enumerate(np.asarray(batch_outputs)):
        expected = compute_row(index)[0]
        assert_close(actual[: len(expected)], expected, 1e-5)


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_symbolic_graph_matches_the_network(name, build_network):
    network, examples = build_network(name)
    inputs = make_padded_inputs(examples)
    assert network.input == network.inputs and network.outputs == [network.output]
    functional = keras.Model(network.inputs, network.output)
    functional.save("functional.keras")
    loaded = keras.models.load_model("functional.keras")
    assert loaded.count_params() == functional.count_params()
    for arguments in ([inputs, LENGTHS], [inputs[1:2], None]):
        expected = network(arguments)
        assert_close(functional(arguments), expected, 1e-5)
        assert_close(loaded(arguments), expected, 1e-5)

    symbolic = keras.tree.flatten([layer.output for layer in network.layers])
    for tensor, value in zip(symbolic, keras.Model(network.inputs, symbolic)([inputs, LENGTHS]), strict=True):
        assert value.shape.is_compatible_with(tensor.shape) and value.dtype == tensor.dtype


@pytest.mark.parametrize("name", ["gru", "gru_before", "gru_none", "crf_tagger", "words", "forecast_by_window"])
def test_layer_outputs_are_invariant_to_padding(name, build_network):
    network, examples = build_network(name)
    inputs = make_padded_inputs(examples)
    for layer in filter(None, [network.get_layer("recurrent_1"), network.pooling, network.crf]):
        extractor = keras.Model(network.inputs, layer.output)
        assert_rows_match(
            extractor([inputs, LENGTHS]),
            lambda index, extractor=extractor: extractor([inputs[index : index + 1, : LENGTHS[index]], None]),
        )


def test_crf_output_is_the_decoded_tags(build_network):
    network, examples = build_network("crf_tagger")
    inputs = make_padded_inputs(examples)
    tags = keras.Model(network.inputs, network.get_layer("crf").output).predict([inputs, LENGTHS], verbose=0)
    np.testing.assert_array_equal(tags, compute_outputs(network, inputs, LENGTHS))


def test_new_layers_receive_the_mask(build_network):
    network, examples = build_network("gru")
    inputs = make_padded_inputs(examples)
    model = keras.Model(network.inputs, keras.layers.GlobalAveragePooling1D()(network.get_layer("recurrent_1").output))
    assert_close(model([inputs, LENGTHS]), network.encode(inputs, LENGTHS).hidden, 1e-5)


def test_summary_lists_output_shapes(build_network, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    network, _ = build_network("gru")
    lines = []
    network.summary(print_fn=lambda line, **_: lines.append(line))
    summary = "".join(lines)
    assert "(None, None, 19)" in summary and "(None, 19)" in summary and "?" not in summary
    assert f"Total params: {network.count_params():,}" in summary


def test_all_input_forms_give_the_same_outputs(build_network):
    network, examples = build_network("gru")
    inputs = make_padded_inputs(examples)
    expected = network(inputs, lengths=tf.constant(LENGTHS, tf.int32))
    by_name = {"inputs": inputs, "lengths": LENGTHS}
    for outputs in (
        network(inputs, LENGTHS.tolist()),
        network((inputs.astype(np.float64), LENGTHS)),
        network(by_name),
        tf.function(network)(inputs, LENGTHS),
        network.predict([inputs, LENGTHS], batch_size=3, verbose=0),
        network.predict(by_name, verbose=0),
        network.predict(tf.data.Dataset.from_tensor_slices(by_name).batch(2), verbose=0),
        network.predict(tf.data.Dataset.from_tensor_slices(((inputs, LENGTHS),)).batch(2), verbose=0),
    ):
        assert_close(outputs, expected, 1e-5)
    for outputs in (network(inputs[1:2].tolist()), network([inputs[1:2]]), network.predict(inputs[1:2], verbose=0)):
        assert_close(outputs, expected[1:2], 1e-5)


def test_invalid_inputs_are_rejected(build_network):
    network, examples = build_network("gru")
    inputs = make_padded_inputs(examples)
    with pytest.raises(RnnbuildError, match=r"optionally 'lengths', but got \['inputs', 'length'\]"):
        network({"inputs": inputs, "length": LENGTHS})
    with pytest.raises(RnnbuildError, match=r"`inputs` must have the shape \(None, None, 3\), but has \(4, 13, 2\)"):
        network(inputs[:, :, :2])
    with pytest.raises(RnnbuildError, match=r"`lengths` must have the shape \(None,\), but has \(4, 13\)"):
        network([inputs, ~IS_PADDING])
    with pytest.raises(RnnbuildError, match="`lengths` must have 4 values, one per example, but has 2"):
        network([inputs, LENGTHS[:2]])
    for length in (-1, 14):
        with pytest.raises(RnnbuildError, match=f"`lengths` must be from 0 to the 13 steps, but contains {length}"):
            network(inputs, lengths=np.array([1, 2, length, 3]))
    with pytest.warns(UserWarning, match="ignores the Keras mask"):
        network(keras.layers.Masking()(np.nan_to_num(inputs)))


def test_network_is_a_layer_of_another_model(build_network):
    network, examples = build_network("gru")
    inputs = make_padded_inputs(examples)[1:2]
    model = keras.Sequential([keras.Input((None, 3)), network, keras.layers.Softmax()])
    model.save("outer.keras")
    assert_close(keras.models.load_model("outer.keras")(inputs), tf.nn.softmax(network(inputs)), 1e-5)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # A CRF's transitions do not affect the logits.
@pytest.mark.parametrize("name", HEAD_EXAMPLES)
def test_predict_evaluate_and_fit_ignore_padding(name, build_network, tmp_path):
    spec = make_spec(name, tmp_path)
    network, examples = build_network(spec | {"model": spec["model"] | {"dropout": 0, "recurrent_dropout": 0}})
    inputs, task = make_padded_inputs(examples), network.config.task
    outputs = network.predict((inputs, LENGTHS), verbose=0)
    assert_rows_match(outputs, lambda index: network(inputs[index : index + 1, : LENGTHS[index]]))

    targets = outputs + np.float32(2)
    if task.predicts_each_step:
        targets[IS_PADDING] = 1000
    network.compile(keras.optimizers.Adam(1e-5), "mse", metrics=["mae"])
    loss, mean_absolute_error = network.evaluate([inputs, LENGTHS], targets, verbose=0)
    assert (loss, mean_absolute_error) == pytest.approx((4, 2), rel=1e-3)
    dataset = tf.data.Dataset.from_tensors(({"inputs": inputs, "lengths": LENGTHS}, targets))
    network.fit(dataset.repeat(5), verbose=0)
    assert network.evaluate([inputs, LENGTHS], targets, verbose=0)[0] < loss


def test_exports_run_without_rnnbuild(build_network):
    for name in HEAD_EXAMPLES:
        network, examples = build_network(name)
        inputs = make_padded_inputs(examples)
        np.savez(name, inputs=inputs, lengths=LENGTHS.astype(np.int32), expected=network(inputs, LENGTHS))
        network.export(name, verbose=False)
        assert b"PyFunc" not in Path(name, "saved_model.pb").read_bytes()
    script = """
        import numpy as np, tensorflow as tf
        for name in sys.argv[1:]:
            model, (inputs, lengths, expected) = tf.saved_model.load(name), np.load(f"{name}.npz").values()
            (signature_output,) = model.signatures["serving_default"](inputs=inputs, lengths=lengths).values()
            batches = [inputs, lengths], (inputs, lengths), {"inputs": inputs, "lengths": lengths}
            for actual in (signature_output, *map(model.serve, batches)):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
            np.testing.assert_allclose(model.serve(inputs[1:2]), expected[1:2], rtol=1e-4, atol=1e-4)
    """
    run_in_subprocess(script, *HEAD_EXAMPLES)
