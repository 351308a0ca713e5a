"""Quantised cells that divide by, or take the root of, values far smaller than those of the calibration data."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from rnnbuild.compiler.backends.c.host import NATIVE_FLAGS
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.export.registry import EXPORT_FORMATS
from rnnbuild.graph import exp, mean, relu, sqrt, tanh
from tests.support import synthetic_data
from tests.support.export_jobs import get_expected_outputs, make_export_context, write_export
from tests.support.firmware import SANITIZER_FLAGS, generate_caller, links_float_arithmetic, run_on_chip, run_on_host

INTEGER_FORMATS = ["c", "micro"] if find_spec("tflite_micro") else ["c"]


def update_state(cell, v):
    h = cell.state("h")
    return cell.update(h, 0.5 * h + tanh(v))


def step_reciprocal(cell, x):
    """The epsilon is too small for any Q format, and the reciprocal is multiplied twice."""
    v = cell.project("v", x)
    return update_state(cell, 1 / sqrt(relu(mean(v * v) - mean(v) * mean(v)) + 1e-9) * cell.weight("gain", 1.0) * v)


def step_cosine(cell, x):
    """The dividend is as small as the divisor."""
    a, b = cell.project("a", x), cell.project("b", x)
    return update_state(cell, a * b / (mean(a * a) + mean(b * b) + 1e-7))


def step_running_power(cell, x):
    """The divisor is a state, which is copied to another state."""
    v, power, earlier = cell.project("v", x), cell.state("power"), cell.state("earlier")
    cell.update(earlier, power)
    return update_state(cell, v / sqrt(cell.update(power, 0.01 * power + mean(v * v)) + 1e-6) + earlier)


def step_softmax(cell, x):
    """A smaller input makes all exponentials smaller."""
    v = cell.project("v", x)
    exponentials = exp(v + 12 * tanh(mean(v * v)) - 12)
    return update_state(cell, exponentials / mean(exponentials))


MODELS = {cell: {"cell": cell, "gates": {"layer_norm": True}} for cell in ("rnn", "gru", "lstm")}
CUSTOM_CELLS = [step_reciprocal, step_cosine, step_running_power, step_softmax]
MODELS |= {cell.__name__: {"cell": f"{__file__}:{cell.__name__}"} for cell in CUSTOM_CELLS}


def make_quiet_signals(name):
    """Return an export context, and signals that fade to the mean. The input's Q format represents them exactly."""
    model = MODELS[name] | {"units": 11, "head": {"type": "classify", "pool": "last"}}
    context = make_export_context({"data": synthetic_data.write_series(Path()), "model": model}, quantize=True)
    means, scales = np.array([(column.mean, column.scale) for column in context.head.encoding.features]).T
    waves = np.sin(np.arange(12)[:, None] * [0.3, 0.8, 1.1] + [1, 2, 4])
    silent_steps = 10 if name == "rnn" else 400  # With no input that cell is chaotic, even in float.
    steps = [np.rint(size * waves) for size in (1000, 100, 30, 10)] + [np.zeros((1, 3)), np.zeros((silent_steps, 3))]
    steps.append(np.concatenate([steps[0], steps[-1], steps[2][:2]]))
    return context, [(means + scales * signal / 1024).astype(np.float32) for signal in steps]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("export_format", INTEGER_FORMATS)
def test_outputs_are_accurate_for_signals_at_or_near_the_mean(export_format, name):
    context, signals = make_quiet_signals(name)
    loaded = write_export(EXPORT_FORMATS[export_format](context)).load(Path())
    actual = [
        loaded.run_one(Examples(Ragged.from_sequences([signal], np.float32)))["probabilities"] for signal in signals
    ]
    differences = np.abs(np.array(actual) - get_expected_outputs(context, signals)).max(axis=1)
    limits = np.full(len(signals), 0.005)
    limits[3] = 0.025  # At 0.01 deviations, a matmul's result spans only tens of steps of its 16-bit format.
    assert (differences < limits).all(), differences


@pytest.mark.parametrize("name", MODELS)
def test_cortex_m0_is_bit_exact_without_floating_point_arithmetic(name):
    context, signals = make_quiet_signals(name)
    c_format = write_export(EXPORT_FORMATS["c"](context))
    (zeros, sizes), flags = np.array(c_format.verified_counts).T, c_format.count_flags
    counts = [np.rint((signal - zeros) / sizes).astype(np.int16) for signal in signals]
    main = generate_caller(counts, [3] * len(counts), "run_counts", "int16_t")
    expected = run_on_host("c", main, "gcc", *SANITIZER_FLAGS, *NATIVE_FLAGS, *flags)
    np.testing.assert_array_equal(run_on_chip("c", main, "cortex-m0", *flags)[0], expected)
    assert not links_float_arithmetic()
