"""`step` after its first window, and lengths that are not a multiple of `patch`, in every export."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.compiler.backends.c.literals import Table
from rnnbuild.compiler.interpreter import run_program
from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.export.formats import tflite_runner
from rnnbuild.export.formats.base import ExportContext, extract_outputs, run_steps
from rnnbuild.export.long_streams import verify_long_stream
from rnnbuild.export.registry import EXPORT_FORMATS
from rnnbuild.layers import Network, preprocessing
from rnnbuild.layers.outputs import compute_outputs
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.layers import PartialPatch, PatchConfig
from rnnbuild.spec import Spec
from tests.support import synthetic_data
from tests.support.assertions import perturb_weights
from tests.support.export_jobs import write_export
from tests.support.firmware import SANITIZER_FLAGS, run_on_host
from tests.support.skipping import require_module

WINDOW = 14
STREAM = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
FORMATS = ["tflite", "c", "micro"] if find_spec("tflite_micro") else ["tflite", "c"]

# name: (head, patch, edge.stream_states, whether the model is of format 1, the lengths of the contexts in one cycle)
CASES = {
    "mean": ({"type": "classify", "pool": "mean"}, 1, 2, False, range(8, 15)),
    "attention": ({"type": "classify", "pool": "attention"}, 3, 3, False, range(10, 16)),
    "max_format_1": ({"type": "classify", "pool": "max"}, 4, 2, True, range(9, 17)),
    "last": ({"type": "regress", "pool": "last"}, 4, 2, False, [12, 16]),
    "tag": ({"type": "tag", "crf": False}, 1, 7, False, [13, 14]),
    "stored_last": ({"type": "regress", "pool": "last"}, 4, "window", False, [14]),
    "stored_format_1": ({"type": "classify", "pool": "mean"}, 3, "window", True, [14]),
    "stored_tag": ({"type": "tag", "crf": False}, 1, "window", False, [14]),
}
SAVED_MODEL_CASES = ("attention", "last", "stored_tag")


def make_examples(sequences):
    return Examples(Ragged.from_sequences(list(sequences), np.float32))


def make_context(head, patch, stream_states=None, is_format_1=False, partial_patch=None, **edge):
    model = {"cell": "lstm", "units": 5, "head": head} | ({"patch": patch} if patch > 1 else {})
    edge |= {"max_steps": WINDOW, "stream_states": stream_states}
    spec = Spec(data={"train": "none", "window": WINDOW, "stride": 5}, model=model, edge=edge)
    outputs = {"targets": [Column("y")]} if head["type"] == "regress" else {"labels": ["a", "b", "c"]}
    stored = ModelConfig.from_spec(spec, Encoding(features=[Column("u", 0.3), Column("v")], **outputs)).to_json()
    if is_format_1:
        del stored["partial_patch"]
    elif partial_patch:
        stored["partial_patch"] = partial_patch
    network = perturb_weights(Network(ModelConfig.from_json(stored)), size=0.5)
    return ExportContext(network, spec, make_examples(STREAM[start : start + WINDOW] for start in range(30)), "model")


def run_on_suffixes(network, stream, ends, lengths):
    """Return the trained model's output for the `lengths` rows before each of `ends`, or a tagger's last tag."""
    lengths = np.asarray(lengths, np.int32)
    outputs = compute_outputs(network, Ragged(stream, ends - lengths, lengths).to_padded(), lengths).numpy()
    return outputs[np.arange(len(ends)), lengths - 1] if network.config.task.predicts_each_step else outputs


def compute_expected_stream(context):
    ends = np.arange(len(STREAM)) + 1
    return run_on_suffixes(
        context.network, STREAM, ends, [context.program.stream_plan.get_context_length(end) for end in ends]
    )


def make_main(body):
    declarations = '#include <string.h>\n#include "model.h"\nvoid show(uint32_t word);\nstatic model_workspace w;'
    return f"{declarations}\nint main(void) {{\n{body}\n}}\n"


def make_stream_program(inputs, output_count, suffix=""):
    """Return C statements that show each output of two streams, of which the second skips most outputs."""
    c_type = "int16_t" if suffix else "float"
    return f"""{Table("x", inputs)} {c_type} out[{output_count}];
        for (int stride = 1; stride <= 7; stride += 6) {{
            model_reset(&w);
            for (int t = 0; t < {len(inputs)}; t++) {{
                if (model_step{suffix}(&w, x + 2 * t, t % stride ? NULL : out)) return 1;
                for (int i = 0; t % stride == 0 && i < {output_count}; i++) {{
                    const float value = (float)out[i]; uint32_t bits; memcpy(&bits, &value, 4); show(bits);
                }}
            }}
        }}
        return 0;"""


@pytest.mark.parametrize("name", CASES)
def test_step_equals_a_full_run_of_the_latest_rows_in_every_format(name):
    *options, context_lengths = CASES[name]
    context = make_context(*options)
    lengths = [context.program.stream_plan.get_context_length(count) for count in range(1, 100)]
    assert lengths[:WINDOW] == list(range(1, WINDOW + 1)) and set(lengths[20:]) == set(context_lengths)
    expected = compute_expected_stream(context)
    for format_name in [*FORMATS, "saved_model"] if name in SAVED_MODEL_CASES else FORMATS:
        loaded = write_export(EXPORT_FORMATS[format_name](context)).load(Path())
        if loaded.stepper:  # Micro's wrapper stores the window, and is tested below.
            outputs = run_steps(loaded.stepper, make_examples([STREAM]))
            outputs = [{key: np.atleast_1d(value) for key, value in step.items()} for step in outputs]
            actual = np.reshape(extract_outputs(outputs, context.head), expected.shape)
            np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False, err_msg=format_name)
            verify_long_stream(context, loaded, format_name)
        for length in (1, 2, 5, 12, 13, 14):
            (actual,) = extract_outputs([loaded.run_one(make_examples([STREAM[:length]]))], context.head)
            actual = actual[-1] if context.head.task.predicts_each_step else actual
            np.testing.assert_allclose(actual, expected[length - 1], atol=1e-5, equal_nan=False, err_msg=format_name)


@pytest.mark.parametrize("name", ["attention", "last", "stored_last"])
def test_step_counts_follows_the_same_plan_with_or_without_outputs(name):
    context = make_context(*CASES[name][:-1], quantize=True, input_scale="1/4096")
    write_export(EXPORT_FORMATS["c"](context))
    expected = compute_expected_stream(context)
    body = make_stream_program(np.rint(STREAM * 4096).astype(np.int16), expected.shape[1], "_counts")
    scores = run_on_host("c", make_main(body), "gcc", *SANITIZER_FLAGS).view(np.float32).reshape(-1, expected.shape[1])
    scores = scores * 2.0 ** -context.c_program.frac_bits[context.c_program.logits]
    actual = scores if name.endswith("last") else np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(actual, np.concatenate([expected, expected[::7]]), atol=0.03, equal_nan=False)


@pytest.mark.parametrize("name", ["last", "stored_last", "stored_tag"])
def test_micro_wrapper_follows_the_plan(name):
    require_module("tflite_micro")
    from tests.support.micro_headers import run_wrapper

    context = make_context(*CASES[name][:-1])
    write_export(EXPORT_FORMATS["micro"](context))
    expected = compute_expected_stream(context).ravel()
    expected, body = np.concatenate([expected, expected[::7]]), make_stream_program(STREAM, 1)
    if context.program.is_streaming:  # `run` reads every row, even of a sequence that is longer than the window.
        expected = np.append(expected, compute_outputs(context.network, STREAM[None], None))
        run = f"model_run(&w, x, {len(STREAM)}, out); uint32_t bits; memcpy(&bits, out, 4); show(bits); return 0;"
        body = body.removesuffix("return 0;") + run
    np.testing.assert_allclose(run_wrapper(make_main(body)).view(np.float32), expected, atol=1e-5, equal_nan=False)


def test_verification_rejects_a_state_that_never_restarts():
    context = make_context(*CASES["mean"][:-1])
    unbounded = replace(context)
    unbounded.c_program = replace(
        context.program, stream_plan=replace(context.program.stream_plan, window=None, state_count=1, has_push=False)
    )
    with pytest.raises(RnnbuildError, match=r"On a stream of 35 rows, `step` of model\.c differs"):
        verify_long_stream(context, write_export(EXPORT_FORMATS["c"](unbounded)).load(Path()), "model.c")


@pytest.mark.parametrize(
    ("partial_patch", "length", "expected"),
    [
        (PartialPatch.OVERLAP_FIRST, 7, [1, 2, 3, 2, 3, 4, 5, 6, 7]),
        (PartialPatch.OVERLAP_LAST, 7, [1, 2, 3, 4, 5, 6, 5, 6, 7]),
        (PartialPatch.ZEROS, 7, [1, 2, 3, 4, 5, 6, 7, 0, 0]),
        (PartialPatch.OVERLAP_FIRST, 2, [1, 1, 2]),
        (PartialPatch.OVERLAP_LAST, 2, [1, 1, 2]),
        (PartialPatch.OVERLAP_FIRST, 6, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_partial_patch_policy_selects_the_expected_rows(partial_patch, length, expected):
    context = make_context({"type": "regress", "pool": "last"}, 3, partial_patch=partial_patch)
    config = context.network.config.find_layer(PatchConfig)
    rows = np.arange(1, 11, dtype=np.float32)[None, :, None]
    unmasked, _ = preprocessing.join_patches(rows[:, :length], None, config)
    is_valid = np.arange(10)[None] < length
    masked, mask = preprocessing.join_patches(np.where(is_valid[:, :, None], rows, 0), is_valid, config)
    assert unmasked.numpy().ravel().tolist() == masked[mask].numpy().ravel().tolist() == expected
    inputs = Ragged.from_sequences([STREAM[:length], STREAM[:11]], np.float32)
    trained = compute_outputs(context.network, inputs.to_padded(), inputs.lengths.astype(np.int32))
    interpreted = run_program(context.program, inputs.to_padded(), inputs.lengths).outputs
    np.testing.assert_allclose(interpreted, trained, atol=1e-5, equal_nan=False)


def fit_on_windows(signal, targets, window, model, **edge):
    synthetic_data.write_file(
        "train.csv", "x,y\n" + "".join(f"{x:.4f},{y}\n" for x, y in zip(signal, targets, strict=True))
    )
    data = {"train": "train.csv", "target": "y", "window": window, "stride": 3}
    spec = {"data": data, "model": {"units": 16} | model, "train": {"epochs": 12}, "edge": edge}
    return rnnbuild.fit(spec, "run", quiet=True)


def run_tflite_stream(run, signal):
    """Export `run`, and return the manifest and the output of `step` at each row."""
    manifest = run.export("export", tflite=True)
    model, state, outputs = tflite_runner.Model("export/model.tflite"), None, []
    for row in model.encode(signal[:, None]):
        output, state = model.step(row, state)
        outputs.append(output)
    return manifest, np.array(outputs)


def test_window_classifier_follows_a_long_stream():
    rng, times = np.random.default_rng(0), np.arange(6000)
    labels = times // 300 % 3
    signal = (np.sin(times * np.array([0.25, 0.6, 1.2])[labels]) + rng.normal(0, 0.2, len(times))).astype(np.float32)
    run = fit_on_windows(signal[:4200], np.array(list("abc"))[labels[:4200]], 40, {})
    manifest, outputs = run_tflite_stream(run, signal[4200:])
    ends = np.arange(4240, 6001)
    sliding = run_on_suffixes(run.model, signal[:, None], ends, np.full(len(ends), 40))
    sliding_accuracy = np.mean(sliding.argmax(1) == labels[ends - 1])
    step_accuracy = np.mean(outputs[39:].argmax(1) == labels[ends - 1])
    assert sliding_accuracy > 0.85 and step_accuracy >= sliding_accuracy - 0.02
    assert manifest["stream_states"] == 2


def test_regression_is_equally_accurate_at_every_position_in_a_patch():
    signal = np.random.default_rng(0).normal(size=4000).astype(np.float32)
    targets = np.convolve(signal, np.full(6, 1 / 6))[: len(signal)]  # It depends on the lags within two patches.
    run = fit_on_windows(signal[:3000], targets[:3000], 32, {"patch": 4, "head": "regress"})
    ends = np.arange(3100, 4001)
    errors = {}
    for length in range(29, 36):
        values = run_on_suffixes(run.model, signal[:, None], ends, np.full(len(ends), length))
        errors[length] = np.sqrt(np.mean((values[:, 0] - targets[ends - 1]) ** 2))
    assert errors[32] < 0.25 * targets.std() and max(errors.values()) < 1.1 * errors[32]
    step_errors = run_tflite_stream(run, signal[3000:])[1][100:, 0] - targets[3100:]
    assert np.sqrt(np.mean(step_errors.reshape(-1, 4) ** 2, axis=0)).max() < 1.2 * errors[32]


def test_model_that_needs_its_full_window_gets_exact_sliding_windows():
    signal = np.random.default_rng(0).normal(size=3200).astype(np.float32)
    targets = np.convolve(signal, np.ones(16))[: len(signal)]
    run = fit_on_windows(signal[:3000], targets[:3000], 16, {"head": {"type": "regress", "pool": "mean"}})
    manifest, outputs = run_tflite_stream(run, signal[3000:])
    ends = np.arange(3016, 3201)
    sliding = run_on_suffixes(run.model, signal[:, None], ends, np.full(len(ends), 16))
    np.testing.assert_allclose(outputs[15:], sliding, atol=1e-4, equal_nan=False)
    assert manifest["stream_states"] == "window"
    with pytest.raises(RnnbuildError, match=r"`edge\.stream_states: 2`, `step` scores .* below sliding windows"):
        run.export("other", tflite=True, stream_states=2)
