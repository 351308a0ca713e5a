"""The verifier rejects a quantised export whose outputs are wrong, even where its score is unchanged."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.sample import Sample
from rnnbuild.export.agreement import check_outputs
from rnnbuild.export.formats.base import ExportContext, LoadedExport
from rnnbuild.export.formats.c import CFormat
from rnnbuild.export.verify import Verifier
from rnnbuild.runs.sample import load_sample
from tests.support import synthetic_data
from tests.support.export_jobs import get_catalog_context, get_trained_outputs, write_export
from tests.support.firmware import require_programs

SCORED_COUNT = 8
HEADS = {"classify": "lstm", "multi_label": "fastgrnn", "regress": "lstm_peephole", "forecast": "forecast"}
HEADS |= {"tag": "crf_tagger", "language": "words"}


def verify_with_corruption(name, corrupt_output, tolerance=None):
    """Verify the trained model itself, with `corrupt_output` applied to its outputs for the unscored examples."""
    context = get_catalog_context(name, quantize=True)
    scored, unscored = (context.sample[indices] for indices in np.split(np.arange(len(context.sample)), [SCORED_COUNT]))
    sample, spec = (
        Sample.from_examples(scored, "validation", unscored),
        context.spec.override(edge={"tolerance": tolerance}),
    )
    scored_inputs = {inputs.tobytes() for inputs in scored.inputs}

    def run_one(example):
        (output,) = get_trained_outputs(context, [example.inputs.to_padded()[0]])
        is_scored = example.inputs.flatten().tobytes() in scored_inputs
        return {context.head.task.output_name: output if is_scored else corrupt_output(output, context.head.encoding)}

    return Verifier(replace(context, sample=sample, spec=spec)).verify(
        LoadedExport({}, run_one), "model.c", quantized=True
    )


def shift_output(output, encoding):
    if encoding.targets:
        return output + [0.1 * target.scale for target in encoding.targets]
    return (output + 1) % len(encoding.labels) if output.dtype.kind == "i" else output + 0.1


@pytest.mark.parametrize("head", HEADS)
def test_wrong_outputs_on_training_examples_are_rejected_unless_tolerated(head):
    with pytest.raises(RnnbuildError, match=r"Quantising model.c changes .* nothing was exported.* --tolerance"):
        verify_with_corruption(HEADS[head], shift_output)
    assert verify_with_corruption(HEADS[head], shift_output, tolerance=1)["largest_difference"] > 0.09


@pytest.mark.parametrize("head", ["classify", "regress"])
def test_nan_outputs_are_rejected_at_any_tolerance(head):
    with pytest.raises(RnnbuildError, match=r"changes a .* by nan"):
        verify_with_corruption(HEADS[head], lambda output, encoding: output * np.nan, tolerance=1)


def get_failures(head, actual, expected):
    checks = check_outputs(get_catalog_context(HEADS[head]).head, list(actual), list(expected))
    return [check.description for check in checks if check.ratio > 1]


def test_rare_label_that_is_lost_by_a_small_margin_is_reported():
    expected = np.array([[0.9, 0.05, 0.05]] * 995 + [[0.46, 0.54, 0]] * 5)
    actual = np.array([[0.9, 0.05, 0.05]] * 995 + [[0.51, 0.49, 0]] * 5)
    assert get_failures("classify", actual, expected) == ["changes 5 of the trained model's 5 predictions of 'neg'"]
    assert get_failures("multi_label", actual[:, :2], expected[:, :2]) == [
        "changes 5 of the trained model's 5 predictions of 'wet'",
        "changes 5 of the trained model's 5 predictions of not 'hot'",
    ]
    expected[-5:] = [0.499, 0.501, 0]
    assert get_failures("classify", actual, expected) == []


def test_rare_tag_that_is_lost_is_reported():
    expected = np.zeros((100, 20), int)
    expected[:4, 0] = 1
    assert get_failures("tag", expected * 0, expected) == ["changes 4 of the trained model's 4 predictions of 'B-VERB'"]


def test_one_saturated_value_is_reported():
    (target,) = get_catalog_context(HEADS["regress"]).head.encoding.targets
    expected = target.mean + target.scale * np.append(np.zeros(999), 3)[:, None]
    actual = np.minimum(expected, target.mean + 2 * target.scale)
    assert get_failures("regress", actual, expected) == ["changes a value, in training standard deviations, by 1"]


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_layer_norm_on_a_quiet_signal_agrees_or_is_rejected(cell):
    require_programs("gcc")
    model = {"cell": cell, "units": 12, "gates": {"layer_norm": True}, "head": {"type": "classify", "pool": "last"}}
    run = rnnbuild.fit(
        {"data": synthetic_data.write_series(Path()), "model": model, "train": {"epochs": 10}}, "run", quiet=True
    )
    assert run.export(tflite=True, quantize=True)["files"]["tflite"]["verified"]

    context = ExportContext(
        run.model, run.spec.override(edge={"quantize": True}), load_sample("run/sample.npz"), "model"
    )
    loaded, rng = write_export(CFormat(context)).load(Path()), np.random.default_rng(5)
    means, scales = np.array([(column.mean, column.scale) for column in context.head.encoding.features]).T
    signals = [(means + scales * rng.normal(0, size, (30, 3))).astype(np.float32) for size in [0.003, 0.01] * 20]
    actual = [
        loaded.run_one(Examples(Ragged.from_sequences([signal], np.float32)))["probabilities"] for signal in signals
    ]
    difference = np.abs(np.array(actual) - get_trained_outputs(context, signals)).max()
    try:
        run.export(c=True, quantize=True)
    except RnnbuildError as error:
        assert "close to the training mean" in str(error) and not Path("run/export/c").exists()
    else:
        assert difference < 0.1
