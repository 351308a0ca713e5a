"""Every engine returns the outputs of the Keras network, however the examples are batched."""

import numpy as np
import pytest
import tensorflow as tf

import rnnbuild
from rnnbuild.data.examples import Ragged
from rnnbuild.inference import DEFER_JIT_VARIABLE, batching, kernel_scans, program_engine
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.inference.program_engine import ProgramEngine
from rnnbuild.layers.outputs import compute_outputs
from rnnbuild.runs.model_file import read_model_file
from rnnbuild.runs.weights import count_layer_weights
from rnnbuild.spec import load_spec
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.assertions import assert_close, perturb_weights
from tests.support.model_catalog import MODEL_CATALOG
from tests.support.predictions import get_outputs
from tests.support.projects import FIXTURES


def create_program_engine(network):
    return ProgramEngine(network.config, network.get_named_weights())


for_each_engine = pytest.mark.parametrize("create_engine", [KerasEngine, create_program_engine])


def build_perturbed_network(spec):
    """Return a network with random weights, and its training examples."""
    setup = prepare_training(load_spec(spec))
    return perturb_weights(setup.build_network()), setup.dataset.splits["train"]


def predict_values(engine, examples):
    predictions = engine.predict(examples).predictions
    return predictions.flatten() if isinstance(predictions, Ragged) else predictions


def forbid_kernels(monkeypatch):
    monkeypatch.setattr(kernel_scans.KernelScan, "run_batch", lambda *_: pytest.fail("A kernel was called."))


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_program_engine_matches_keras_on_kernels_and_in_numpy(name, tmp_path, monkeypatch):
    network, examples = build_perturbed_network(synthetic_data.make_spec(name, tmp_path))
    network.save("model.keras")
    stored = read_model_file(tmp_path / "model.keras")
    assert sum(count_layer_weights(stored.config).values()) == network.count_params()
    expected = predict_values(KerasEngine(network), examples)
    assert_close(predict_values(ProgramEngine(*stored), examples), expected, 2e-5)

    monkeypatch.setenv(DEFER_JIT_VARIABLE, "1")
    forbid_kernels(monkeypatch)
    assert_close(predict_values(ProgramEngine(*stored), examples), expected, 2e-5)


@pytest.mark.parametrize("pool", ["last", "mean", "max"])
def test_program_engine_pools_a_residual_layer(pool, tmp_path):
    model = {
        "units": 5,
        "depth": 2,
        "residual": True,
        "bidirectional": True,
        "head": {"type": "classify", "pool": pool},
    }
    network, examples = build_perturbed_network({"data": synthetic_data.write_series(tmp_path), "model": model})
    expected = predict_values(KerasEngine(network), examples)
    assert_close(predict_values(create_program_engine(network), examples), expected, 2e-5)


def test_deferred_jit_compiles_kernels_for_a_large_job(tmp_path, monkeypatch):
    network, examples = build_perturbed_network({"data": synthetic_data.write_series(tmp_path), "model": {"units": 8}})
    monkeypatch.setenv(DEFER_JIT_VARIABLE, "1")
    forbid_kernels(monkeypatch)
    engine = create_program_engine(network)
    engine.predict(examples)
    with pytest.raises(pytest.fail.Exception, match="A kernel was called"):
        engine.predict(examples[np.arange(200_000) % len(examples)])


def test_log_probabilities_of_improbable_tokens_do_not_underflow(monkeypatch):
    monkeypatch.setattr(program_engine, "CACHE_FLOATS", 4)
    logits = np.array([[[0, 500], [1, 1], [500, 0]]], np.float32)
    actual = program_engine._compute_log_probabilities(logits, np.zeros((1, 3), int))
    np.testing.assert_allclose(actual, [[-500, -np.log(2), 0]], atol=1e-6)


@for_each_engine
@pytest.mark.parametrize(
    ("write_data", "head"),
    [
        (synthetic_data.write_texts, "classify"),
        (synthetic_data.write_conll, "tag"),
        (synthetic_data.write_series, "classify"),
    ],
)
def test_concurrent_batches_match_single_examples(create_engine, write_data, head, tmp_path, monkeypatch):
    network, examples = build_perturbed_network({"data": write_data(tmp_path), "model": {"units": 8, "head": head}})
    engine = create_engine(network)
    monkeypatch.setattr(batching, "MAX_BATCH_STEPS", 40)
    monkeypatch.setattr(engine, "count_workers", lambda chain_count: 3)
    assert len(engine.split_batches(examples)) > 3
    for actual, inputs in zip(engine.predict(examples).predictions, examples.inputs, strict=True):
        assert_close(actual, compute_outputs(network, tf.constant(inputs[None]), None)[0], 1e-5)


def test_concurrent_streams_of_a_corpus_carry_their_states(tmp_path, monkeypatch):
    data = synthetic_data.write_corpus(tmp_path, 1400) | {"tokens": "chars", "window": 50}
    network, examples = build_perturbed_network({"data": data, "model": {"units": 8, "depth": 2, "head": "language"}})
    monkeypatch.setattr(program_engine, "_get_thread_limit", lambda: 3)
    engine = create_program_engine(network)
    assert engine.count_workers(len(engine.split_batches(examples))) == 3
    assert_close(predict_values(engine, examples), predict_values(KerasEngine(network), examples), 2e-5)


@for_each_engine
@pytest.mark.parametrize(
    ("stride", "model"),
    [
        (1, {"patch": 3, "bidirectional": True, "head": {"type": "classify", "pool": "max"}}),
        (2, {"patch": 4, "depth": 2, "residual": True, "head": {"type": "classify", "pool": "attention"}}),
        (6, {"patch": 1, "cell": "fastgrnn", "head": "regress"}),
    ],
)
def test_shared_patches_match_separate_windows(create_engine, stride, model, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_STEPS", 100)
    data = synthetic_data.write_log(tmp_path) | {"target": "hot", "features": ["a", "b", "mode"], "window": 12}
    network, examples = build_perturbed_network({"data": data | {"stride": stride}, "model": {"units": 5} | model})
    assert batching.has_shared_patches(network.config, examples)
    expected = compute_outputs(network, tf.constant(examples.inputs.to_padded()), None)
    assert_close(predict_values(create_engine(network), examples), expected, 1e-5)


def test_predictions_follow_weights_that_are_changed_in_memory():
    run = rnnbuild.load(FIXTURES / "format_2/text")
    texts = ["a very good film", "bad plot"]
    original = get_outputs(run.predict(texts))
    model = run.model
    assert_close(get_outputs(run.predict(texts)), original, 1e-5)
    assert np.ptp(original) > 1e-3
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    assert_close(get_outputs(run.predict(texts)), np.full_like(original, 1 / 3), 1e-5)
