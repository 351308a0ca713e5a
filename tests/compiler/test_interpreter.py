"""The NumPy interpreter of a lowered program, against the Keras network."""

from functools import cache
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from rnnbuild.compiler import ir
from rnnbuild.compiler.interpreter import Interpreter, compute_logits, compute_outputs, evaluate_node, run_program
from rnnbuild.compiler.lowering import lower_layers, lower_model
from rnnbuild.compiler.passes.fuse_gates import fuse_gates
from rnnbuild.compiler.passes.streaming import build_step_program
from rnnbuild.data.examples import Ragged
from rnnbuild.layers import Network, outputs
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.layers import PartialPatch
from rnnbuild.spec import load_spec
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.assertions import perturb_weights
from tests.support.model_catalog import MODEL_CATALOG

TOLERANCES = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": False}
EXAMPLE_COUNT = 6


@cache
def create_network(name):
    """Return a catalog model with random weights, and a batch of its inputs with different lengths."""
    with TemporaryDirectory() as directory:
        setup = prepare_training(load_spec(synthetic_data.make_spec(name, directory)))
    network = perturb_weights(Network(setup.config), size=0.1)
    examples = setup.dataset.splits["train"].inputs[np.arange(EXAMPLE_COUNT)]
    sequences = [sequence[: max(len(sequence) - 2 * index, 1)] for index, sequence in enumerate(examples)]
    return network, Ragged.from_sequences(sequences, examples.values.dtype.type)


def assert_outputs_match(actual, expected, lengths, axis):
    if axis is ir.Axis.STEP:
        mask = np.arange(expected.shape[1]) < lengths[:, None]
        actual, expected = actual[mask], expected[mask]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, **TOLERANCES)


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_interpreter_matches_keras_on_a_ragged_batch(name):
    network, batch = create_network(name)
    inputs, lengths = batch.to_padded(), batch.lengths
    expected = outputs.compute_outputs(network, inputs, lengths.astype(np.int32)).numpy()
    weights = network.get_named_weights()
    fused = lower_model(network.config, weights)
    programs = [fused, fuse_gates(fused)]
    if fused.output.unit is not ir.Unit.TOKEN_PROBABILITY:
        programs.append(lower_layers(network.config, weights))
    for program in programs:
        assert_outputs_match(run_program(program, inputs, lengths).outputs, expected, lengths, program.output.axis)


@pytest.mark.parametrize("policy", PartialPatch)
def test_interpreter_matches_keras_for_each_partial_patch_policy(policy):
    trained, batch = create_network("gru")
    network = Network(ModelConfig.from_json(trained.config.to_json() | {"partial_patch": policy}))
    network.set_weights(trained.get_weights())
    inputs, lengths = batch.to_padded(), batch.lengths
    assert set(lengths % network.config.patch) == {0, 1, 2}
    actual = run_program(lower_model(network.config, network.get_named_weights()), inputs, lengths).outputs
    np.testing.assert_allclose(actual, outputs.compute_outputs(network, inputs, lengths.astype(np.int32)), **TOLERANCES)


@pytest.mark.parametrize("name", ["words", "characters"])
def test_language_model_has_logits_for_each_step_and_carries_its_state(name):
    network, batch = create_network(name)
    ids = next(iter(batch))[None]
    expected = network(ids).numpy()
    program = lower_layers(network.config, network.get_named_weights())
    first = run_program(program, ids[:, :3], np.array([3]), logits_only=True)
    rest = run_program(program, ids[:, 3:], np.array([ids.shape[1] - 3]), first.states, logits_only=True)
    np.testing.assert_allclose(np.concatenate([first.logits, rest.logits], axis=1), expected, **TOLERANCES)


@pytest.mark.parametrize("name", ["gru", "crf_tagger", "forecast", "forecast_by_window"])
def test_postprocessing_of_the_logits_equals_the_outputs(name):
    network, batch = create_network(name)
    program, sequence = lower_model(network.config, network.get_named_weights()), next(iter(batch))
    result = run_program(program, sequence[None], np.array([len(sequence)]))
    np.testing.assert_array_equal(compute_outputs(program, result.logits, sequence), result.outputs[0])
    np.testing.assert_array_equal(compute_logits(program, sequence), result.logits.ravel()[-program.logits.width :])


@pytest.mark.parametrize(
    ("name", "reverse_flags"),
    [("lstm_projected", [False]), ("lstm", [True, False, True, False]), ("lstm_peephole", [True, False])],
)
def test_stages_fuse_into_one_scan_for_each_change_of_direction(name, reverse_flags):
    program = lower_model(create_network(name)[0].config)
    assert [scan.reverse for scan in program.scans] == reverse_flags
    assert [type(stage) for stage in program.network] == [ir.Scan] * len(reverse_flags) + [ir.Map]


@pytest.mark.parametrize("name", ["rnn", "gru", "gru_none", "lstm_projected", "fastgrnn", "own_cell", "words"])
def test_step_program_equals_a_full_run_on_the_planned_context(name):
    network, batch = create_network(name)
    program = lower_model(network.config, network.get_named_weights())
    step, stream = build_step_program(program), batch.flatten()[:30]
    state = np.zeros((1, step.state.width), np.float32)
    for count, row in enumerate(stream, 1):
        interpreter = Interpreter(step, row[None], np.array([1]))
        interpreter.values[step.state] = state
        interpreter.run_stages(step.stages)
        state = interpreter.values[step.next_state]
        context = stream[count - program.stream_plan.get_context_length(count) : count]
        np.testing.assert_allclose(interpreter.values[step.logits][0], compute_logits(program, context), **TOLERANCES)


def test_softmax_is_finite_for_large_logits():
    program = lower_model(create_network("gru")[0].config)
    logits = np.linspace(-1e4, 1e4, program.logits.width, dtype=np.float32)
    probabilities = evaluate_node(program.postprocessing[0].output, {program.logits: logits}, {})
    assert probabilities.tolist() == [0] * (len(logits) - 1) + [1]
