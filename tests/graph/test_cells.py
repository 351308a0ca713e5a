"""Every cell of the catalogue: fused against portable, and both against NumPy."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from rnnbuild import RnnbuildError
from rnnbuild.graph import tanh
from rnnbuild.graph.cells import CELLS
from rnnbuild.kernels.codegen.target import LANES_VARIABLE
from rnnbuild.layers import Recurrent
from rnnbuild.layers.context import Backend, use_backend
from rnnbuild.spec.model import ModelOptions
from rnnbuild.spec.schema import get_alternatives, get_alternatives_at, get_choices
from tests.support.assertions import assert_close, perturb_weights
from tests.support.model_catalog import MODEL_CATALOG
from tests.support.reference_cells import ReferenceCell, sigmoid
from tests.support.synthetic_data import write_file

LENGTHS = np.array([9, 1, 4, 0, 9, 7, 2, 5, 8, 3, 9])
INPUT_WIDTH = 7


def build_layer(name, **overrides):
    model = MODEL_CATALOG[name][2]
    options = {key: model[key] for key in ("bidirectional", "recurrent_dropout", "zoneout") if key in model} | overrides
    layer = Recurrent(model["cell"], int(np.max(model["units"])), model.get("gates"), seed=1, **options)
    layer.build((None, None, INPUT_WIDTH))
    return perturb_weights(layer)


def compute_results_and_gradients(layer, backend):
    rng = np.random.default_rng(2)
    inputs = tf.constant(rng.normal(size=(len(LENGTHS), LENGTHS.max(), INPUT_WIDTH)), tf.float32)
    widths = [state.width for state in layer.equations.states] * layer.directions
    initial_state = [tf.constant(rng.normal(size=(len(LENGTHS), width)), tf.float32) for width in widths]
    if getattr(layer, "seed_generator", None):
        layer.seed_generator.state.assign([1, 0])  # The same dropout masks for both back ends.
    with use_backend(backend), tf.GradientTape() as tape:
        tape.watch([inputs, initial_state])
        results = layer(inputs, initial_state=initial_state, mask=tf.sequence_mask(LENGTHS), training=True)
        loss = sum(tf.reduce_sum(result * rng.normal(size=result.shape)) for result in results)
    return [*results, *tape.gradient(loss, [inputs, *initial_state, *layer.trainable_weights])]


@pytest.mark.parametrize("name", MODEL_CATALOG)
@pytest.mark.parametrize("return_sequences", [True, False])
def test_fused_outputs_and_gradients_match_portable_at_every_vector_width(name, return_sequences, monkeypatch):
    layer = build_layer(name, return_sequences=return_sequences, return_state=True)
    expected_tensors = compute_results_and_gradients(layer, Backend.PORTABLE)
    for lanes in ("4", "8", "16"):
        monkeypatch.setenv(LANES_VARIABLE, lanes)
        actual_tensors = compute_results_and_gradients(layer, Backend.FUSED)
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("name", MODEL_CATALOG)
@pytest.mark.parametrize("backend", [Backend.FUSED, Backend.PORTABLE])
def test_cell_matches_numpy(name, backend):
    model = MODEL_CATALOG[name][2]
    layer = build_layer(name, return_sequences=True, return_state=True, bidirectional=False)
    weights = {weight.name: weight.numpy() for weight in layer.weights}
    cell = model["cell"].rpartition(":")[2]
    reference = ReferenceCell(cell, model.get("gates", {}), layer.units, weights, model.get("zoneout", 0))
    inputs = np.random.default_rng(3).normal(size=(len(LENGTHS), LENGTHS.max(), INPUT_WIDTH)).astype(np.float32)
    with use_backend(backend):
        outputs, *states = layer(inputs, mask=tf.sequence_mask(LENGTHS))
    for row in np.flatnonzero(LENGTHS):
        expected, final_states = reference.run_sequence(inputs[row, : LENGTHS[row]])
        assert_close(outputs[row, : LENGTHS[row]], expected, 2e-5)
        assert_close(np.concatenate([state[row] for state in states]), np.concatenate(final_states), 2e-5)


def test_catalogue_uses_every_option_and_choice():
    models = [ModelOptions.model_validate(model) for _, _, model in MODEL_CATALOG.values()]
    sections = {
        ("model",): models,
        ("model", "gates"): [model.gates for model in models],
        ("model", "head"): [model.head for model in models],
    }
    for keys, groups in sections.items():
        for alternative in get_alternatives_at(keys):
            for option, schema in alternative.get("properties", {}).items():
                assert any(option in group.model_fields_set for group in groups), option
                if option != "head":
                    used_values = {str(getattr(group, option, None)) for group in groups}
                    assert set(get_choices(get_alternatives(schema))) <= used_values, option
    assert set(CELLS) <= {model.cell for model in models}


def test_peephole_lstm_matches_explicit_formulas():
    """The input and forget gates read the old cell state, and the output gate the new one."""
    layer = Recurrent("lstm", 1, {"peephole": True}, return_sequences=True)
    layer.build((None, None, 1))
    weights = [[0.5, -0.3, 0.8, 0.2]], [[0.1, 0.4, -0.6, 0.7]], [0.1, 1, 0, -0.2], [0.9], [-0.7], [1.3]
    layer.set_weights([np.array(weight) for weight in weights])
    c1 = sigmoid(0.5 + 0.1) * np.tanh(0.8)
    h1 = sigmoid(0.2 - 0.2 + 1.3 * c1) * np.tanh(c1)
    c2 = sigmoid(-0.6 + 0.4 * h1 + 1 - 0.7 * c1) * c1 + sigmoid(1 + 0.1 * h1 + 0.1 + 0.9 * c1) * np.tanh(1.6 - 0.6 * h1)
    h2 = sigmoid(0.4 + 0.7 * h1 - 0.2 + 1.3 * c2) * np.tanh(c2)
    assert_close(layer(np.array([[[1.0], [2.0]]])), [[[h1], [h2]]], 1e-6)


def test_zero_peepholes_match_a_standard_lstm():
    inputs = np.random.default_rng(0).normal(size=(2, 6, 3))
    standard, peephole = Recurrent("lstm", 5), Recurrent("lstm", 5, {"peephole": True})
    for layer in (standard, peephole):
        layer.build(inputs.shape)
    peephole.set_weights([*perturb_weights(standard).get_weights(), *np.zeros((3, 5))])
    assert_close(peephole(inputs), standard(inputs), 1e-6)


def test_initial_weights_follow_their_initializers():
    layer = Recurrent("lstm", 16, {"forget_bias": 2.5})
    layer.build((None, None, 200))
    kernel, recurrent, bias = layer.get_weights()
    for gate in np.split(recurrent, 4, axis=1):
        assert_close(gate.T @ gate, np.eye(16), 1e-5)
    assert kernel.std() == pytest.approx(np.sqrt(2 / (200 + 16)), rel=0.05)
    assert bias.tolist() == [0] * 16 + [2.5] * 16 + [0] * 32


def test_recurrent_dropout_uses_one_mask_per_sequence():
    def return_state(cell, x):
        h = cell.state("h")
        cell.update(h, h)
        return cell.linear("masked", h) + 0 * x

    layer = Recurrent(return_state, 40, return_sequences=True, recurrent_dropout=0.25)
    layer.build((None, None, 1))
    layer.set_weights([np.eye(40)])
    masked = layer(np.zeros((50, 6, 1)), initial_state=[tf.ones((50, 40))], training=True).numpy()
    assert (masked == masked[:, :1]).all() and (masked[0] != masked[1]).any()
    assert np.unique(masked) == pytest.approx([0, 4 / 3])
    assert (masked == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_zoneout_masks_have_the_configured_rate_and_are_independent_per_step():
    layer = Recurrent("rnn", 40, return_sequences=True, zoneout=0.25)
    is_retained = np.abs(np.diff(layer(np.random.default_rng(0).normal(size=(30, 8, 3)), training=True), axis=1)) < 1e-6
    assert is_retained.mean() == pytest.approx(0.25, abs=0.03)
    assert (is_retained[:, 1:] & is_retained[:, :-1]).mean() == pytest.approx(0.25**2, abs=0.02)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (lambda cell, x: tanh(cell.affine("a", x)), "at least one state"),
        (lambda cell, x: cell.state("h"), "'h' is never set"),
        (lambda cell, x: cell.update(cell.state("h"), x), "has width 4, but got 3"),
        (lambda cell, x: cell.state("h") + x, "widths 4 and 3"),
        (lambda cell, x: x if x else x, "cannot branch"),  # noqa: RUF034
        (lambda cell, x: None, "returned None"),
        (lambda cell, x: cell.update(cell.state("h"), 1.0), r"cell.update requires a vector .* got 1.0.*0 \* h \+ 1"),
        (lambda cell, x: cell.affine("a", [x, x]), "Gate 'a' requires a vector"),
        (lambda cell, x: cell.project("a", 2), "cell.project requires a vector"),
        (lambda cell, x: tanh(0.5), "tanh requires a vector"),
        (lambda cell, x: x * [1, 2, 3], r"scalars, but got \[1, 2, 3\]"),
    ],
)
def test_invalid_cell_raises_a_specific_error(cell, message):
    with pytest.raises(RnnbuildError, match=message):
        Recurrent(cell, 4).build((None, None, 3))


def test_error_in_a_cell_file_includes_its_line_number():
    write_file(Path("custom.py"), "def custom(cell, x):\n    h = cell.state('h')\n    return tahn(h)\n")
    with pytest.raises(RnnbuildError, match=r"custom.py:3: NameError"):
        Recurrent("custom.py:custom", 4).build((None, None, 3))
    with pytest.raises(RnnbuildError, match="Did you mean 'custom'"):
        Recurrent("custom.py:cutsom", 4).build((None, None, 3))
