"""`head.scaling: window` and non-negative targets, in Keras and in every back end."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.export.exporter import EXPORT_FORMATS
from rnnbuild.export.formats.base import ExportContext, run_steps
from rnnbuild.layers import Network
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec
from tests.support.assertions import perturb_weights
from tests.support.export_jobs import get_trained_outputs, write_export

WINDOW = 10
FORMATS = ["tflite", "c", "micro"] if find_spec("tflite_micro") else ["tflite", "c"]


def make_examples(sequences):
    return Examples(Ragged.from_sequences(list(sequences), np.float32))


def make_context(head, targets, sequences, quantize=False):
    """Return the export context of an untrained model with three features, of which a forecast's `targets` are two."""
    model = {"units": 6, "patch": 3, "head": head}
    edge = {"max_steps": WINDOW, "quantize": quantize}
    spec = Spec(data={"train": "none", "window": WINDOW, "stride": 1}, model=model, edge=edge)
    features = targets if head["type"] == "forecast" else [Column("x"), Column("y")]
    encoding = Encoding(features=[Column("covariate"), *features], targets=targets)
    network = perturb_weights(Network(ModelConfig.from_spec(spec, encoding)), size=0.3)
    return ExportContext(network, spec, make_examples(sequences), "model")


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("relative", [False, True])
def test_window_scaling_is_equivariant_to_magnitude_in_every_format(relative, joint):
    window = np.random.default_rng(0).normal(size=(WINDOW, 3)).astype(np.float32) + np.float32([0, 5, -3])
    factors = np.float32([1, 2.0**-24, 2.0**10])
    constant = np.tile(np.float32([0, 0.1, 0]), (WINDOW, 1))
    targets = [Column("a", 4e5, 1e3), Column("b", -7.0, 2.0)]
    head = {"type": "forecast", "horizon": 2, "scaling": "window", "relative": relative, "joint": joint}
    context = make_context(head, targets, [window])
    (unit_forecast,) = get_trained_outputs(context, [window])
    assert np.abs(unit_forecast - window[-1, 1:]).min() > 1e-3
    runners = [write_export(EXPORT_FORMATS[name](context)).load(Path()).run_one for name in FORMATS]
    for run in [lambda examples: {"values": get_trained_outputs(context, examples.inputs)[0]}, *runners]:
        actual = run(make_examples([window * factors]))["values"]
        np.testing.assert_allclose(actual / factors[1:], unit_forecast, atol=1e-4, equal_nan=False)
        np.testing.assert_allclose(run(make_examples([constant]))["values"], [[0.1, 0]] * 2, atol=1e-7)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(
    "head",
    [
        {"type": "regress", "pool": "last"},
        {"type": "forecast", "horizon": 2, "relative": True},
        {"type": "forecast", "horizon": 2, "relative": False, "joint": True},
        {"type": "forecast", "horizon": 2, "relative": True, "scaling": "window"},
        {"type": "forecast", "horizon": 2, "relative": False, "scaling": "window"},
    ],
)
def test_non_negative_targets_are_clamped_in_inference_only(head, quantize):
    windows = np.random.default_rng(0).normal(size=(24, WINDOW, 3)).astype(np.float32)
    context = make_context(head, [Column("a", 0.1, 1.0, non_negative=True), Column("b", 0.1, 1.0)], windows, quantize)
    expected = context.network(windows, training=True).numpy()
    assert (expected[..., 0] < -0.05).any() and (expected[..., 0] > 0.05).any() and (expected[..., 1] < -0.05).any()
    expected[..., 0] = np.maximum(expected[..., 0], 0)
    np.testing.assert_allclose(context.network(windows), expected, atol=1e-6)

    has_saved_model = head["type"] == "regress" and not quantize
    for name in [*FORMATS, "saved_model"] if has_saved_model else FORMATS:
        loaded = write_export(EXPORT_FORMATS[name](context)).load(Path())
        runners = [loaded.run_one, loaded.run_counts]
        if loaded.stepper:
            runners.append(lambda example, stepper=loaded.stepper: run_steps(stepper, example)[-1])
        for run in filter(None, runners):
            actual = np.array([run(make_examples([window]))["values"] for window in windows])
            np.testing.assert_allclose(actual, expected, atol=0.08 if quantize else 1e-4, equal_nan=False)
            assert actual[..., 0].min() > -1e-3
