"""State that is carried from step to step, in every export."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from keras.layers import GRU, LSTM

from rnnbuild.compiler.lowering import lower_model
from rnnbuild.compiler.synthetic_inputs import generate_synthetic_input
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.export.formats.base import ExportContext, extract_outputs, run_steps
from rnnbuild.export.registry import EXPORT_FORMATS
from rnnbuild.layers import Network
from rnnbuild.layers.outputs import compute_outputs
from rnnbuild.spec import Spec
from tests.support import synthetic_data
from tests.support.assertions import assert_close, perturb_weights
from tests.support.export_jobs import get_catalog_context, get_trained_outputs, make_export_context, write_export
from tests.support.random_models import generate_model_config

EDGE_FORMATS = ["tflite", "c", "micro"] if find_spec("tflite_micro") else ["tflite", "c"]


def load_export(export_format, context):
    return write_export(EXPORT_FORMATS[export_format](context)).load(Path())


def make_example(inputs):
    return Examples(Ragged.from_sequences([inputs], inputs.dtype.type))


@pytest.mark.parametrize("export_format", [*EDGE_FORMATS, "saved_model"])
def test_two_interleaved_streams_match_full_runs(export_format, tmp_path):
    """The widths are equal, so swapped states would still have valid shapes."""
    model = {"cell": "lstm", "units": 6, "depth": 2, "patch": 3, "head": {"type": "classify", "pool": "attention"}}
    context = make_export_context({"data": synthetic_data.write_series(tmp_path), "model": model})
    loaded, streams = load_export(export_format, context), np.split(context.sample.inputs.flatten()[:40], 2)
    expected = [get_trained_outputs(context, [stream[: n + 1] for n in range(20)]) for stream in streams]
    for _ in range(2):  # The second iteration follows a reset.
        states = [loaded.stepper.create_state(), loaded.stepper.create_state()]
        for step in range(20):
            for index in range(2):
                outputs, states[index] = loaded.stepper.step(streams[index][step], states[index])
                assert_close(outputs["probabilities"], expected[index][step], 1e-5)
    first, _, repeated = (loaded.run_one(make_example(streams[index]))["probabilities"] for index in (0, 1, 0))
    np.testing.assert_array_equal(first, repeated)


@pytest.mark.parametrize("pool", ["last", "mean"])
@pytest.mark.parametrize("export_format", EDGE_FORMATS)
def test_quantized_error_does_not_grow_along_a_stream(export_format, pool, tmp_path):
    model = {"cell": "lstm", "units": 12, "head": {"type": "classify", "pool": pool}}
    context = make_export_context({"data": synthetic_data.write_series(tmp_path), "model": model}, quantize=True)
    rows = context.sample.inputs.flatten()
    stream = rows[np.random.default_rng(0).integers(len(rows), size=10_000)]
    outputs = np.array(
        extract_outputs(run_steps(load_export(export_format, context).stepper, make_example(stream)), context.head)
    )

    def measure_error(end, steps=50):
        lengths = np.arange(end - steps + 1, end + 1, dtype=np.int32)
        expected = compute_outputs(context.network, np.broadcast_to(stream[:end], (steps, end, 3)), lengths).numpy()
        return np.abs(outputs[lengths - 1] - expected).max()

    assert max(measure_error(1000), measure_error(10_000)) < 2 * measure_error(100)
    assert measure_error(1000, 1000) < 0.02


@pytest.mark.parametrize("name", ["gru_none", "words"])
@pytest.mark.parametrize("export_format", [name for name in EDGE_FORMATS if name != "c"])
def test_id_zero_is_skipped_as_padding(export_format, name):
    context = get_catalog_context(name)
    ids = generate_synthetic_input(lower_model(context.network.config), 5)
    output = load_export(export_format, context).run_one(make_example(np.insert(ids, [0, 2, 5], 0)))
    assert_close(output["probabilities"], get_trained_outputs(context, [ids])[0], 1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_random_models_match_keras_in_every_format(seed):
    config = generate_model_config(np.random.default_rng([1, seed]))
    network = perturb_weights(Network(config, seed), size=0.05)
    inputs = generate_synthetic_input(lower_model(config), 32)
    spec = Spec(data={"train": "none"}, model=config.model.model_dump(), edge={"max_steps": 32})
    context, head = ExportContext(network, spec, make_example(inputs), "model"), network.head
    (expected,) = get_trained_outputs(context, [inputs])
    for export_format in EDGE_FORMATS:
        loaded = load_export(export_format, context)
        assert_close(extract_outputs([loaded.run_one(make_example(inputs))], head)[0], expected, 1e-4)
        if loaded.stepper:
            last = run_steps(loaded.stepper, make_example(inputs))[-1][head.task.output_name]
            assert_close(last, expected[-1] if head.task.decoder else expected, 1e-4)


@pytest.mark.parametrize("units", [5, 70])  # At 70 units, the C alternates the order in which it reads weights.
@pytest.mark.parametrize(
    ("cell", "gates", "keras_class"), [("gru", {}, GRU), ("gru", {"reset": "before"}, GRU), ("lstm", {}, LSTM)]
)
def test_weights_of_a_builtin_keras_layer_reproduce_its_outputs(cell, gates, keras_class, units):
    synthetic_data.write_file("d.ts", "@targetLabel true\n@data\n1,-1:-1,1:1\n-1,1:1,-1:-1\n")  # No scaling is needed.
    model = {"cell": cell, "gates": gates, "units": units, "head": "regress"}
    context = make_export_context({"data": {"train": "d.ts", "validation": 0}, "model": model})
    features, network = np.random.default_rng(0).normal(size=(1, 9, 2)).astype(np.float32), context.network
    keras_layer = keras_class(units, **({"reset_after": False} if gates else {}))
    keras_layer.build(features.shape)
    network.recurrent_layers[0].take_weights(perturb_weights(keras_layer, size=0.1))
    for export_format in EDGE_FORMATS:
        output = load_export(export_format, context).run_one(make_example(features[0]))["values"]
        assert_close(output, network.last_layer(keras_layer(features))[0], 2e-5)
