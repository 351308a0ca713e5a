"""Quantisation, budgets and missing runtimes, through the commands and the public API."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.compiler.backends.c.weights import build_weight_tables
from rnnbuild.compiler.fixed_point import MAX_COLUMN_SUM, quantize_matrix
from rnnbuild.data.sample import Sample
from rnnbuild.export.exporter import export_model
from rnnbuild.export.formats import micro, micro_arena, tflite_runner
from rnnbuild.export.formats.base import ExportContext
from rnnbuild.runs.sample import load_sample, write_sample
from rnnbuild.spec.edge import Edge
from tests.support import synthetic_data
from tests.support.export_jobs import make_export_context


def write_spec_file(model, edge=None):
    spec = {"data": synthetic_data.write_series(Path()), "model": model, "train": {"epochs": 3}, "edge": edge or {}}
    return synthetic_data.write_file("spec.yaml", json.dumps(spec))


@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e4, 1e4, width=32)))
def test_quantized_weights_are_within_half_a_step(matrix):
    quantized = quantize_matrix(matrix)
    assert (np.abs(quantized.values * quantized.scales - matrix) <= quantized.scales * 0.5001).all()
    assert quantized.scales.max() <= max(np.abs(matrix).max() / 126, 1e-8)


def test_no_input_can_overflow_a_long_column():
    assert np.abs(quantize_matrix(np.ones((5000, 2))).values).sum(axis=0).max() <= MAX_COLUMN_SUM


def test_weights_shrink_three_and_a_half_times(tmp_path):
    context = make_export_context(
        {"data": synthetic_data.write_series(tmp_path), "model": {"units": 32}}, quantize=True
    )
    float_bytes, quantized_bytes = (
        sum(table.values.nbytes for table in build_weight_tables(program))
        for program in (context.program, context.c_program)
    )
    assert float_bytes >= 3.5 * quantized_bytes


def test_quantized_export_reports_both_metrics_and_requires_valid_calibration_data(command):
    run = rnnbuild.fit(write_spec_file({"units": 4}), "run", quiet=True)
    trained, quantised = command("export", "run", "--tflite", "--quantize").splitlines()[2:4]
    accuracy = f"{run.metrics['scores']['validation']['metrics']['accuracy']:.4f}"
    assert trained.split() == ["trained", "model", accuracy] and quantised.split()[1:5:3] == ["(quantised)", accuracy]

    sample = load_sample(Path("run/sample.npz"))
    sample.inputs.values[0, 0] = np.inf
    context = ExportContext(run.model, run.spec.override(edge={"quantize": True}), sample, "model")
    with pytest.raises(RnnbuildError, match="contains an infinite"):
        export_model(context, ["c"], Path("broken"))
    write_sample(Sample.from_examples(sample[np.arange(0)], "train"), Path("run/sample.npz"))
    assert "is empty" in command("export", "run", "--c", "--quantize", fails=True)


def test_a_large_loss_fails_the_export():
    run = rnnbuild.fit(write_spec_file({"cell": "rnn", "units": 8}), "run", settings=["train.epochs=20"], quiet=True)
    dense = run.model.last_layer
    # Adding one value to every logit leaves the float outputs unchanged, but uses up the range of 8-bit weights.
    dense.kernel.assign_add(np.eye(8, 1, dtype=np.float32) * 2000)
    with pytest.raises(RnnbuildError, match=r"takes its accuracy from (1\.0|0\.[89]).* --tolerance"):
        run.export(c=True, quantize=True)
    assert not list(Path("run/export").iterdir())
    manifest = run.export(tflite=True, quantize=True, tolerance=1)
    assert manifest["files"]["tflite"]["metrics"]["accuracy"] < manifest["trained"]["accuracy"] - 0.2


@pytest.mark.parametrize(
    ("text", "size"), [("64 KiB", 65_536), ("1.5k", 1536), ("2MB", 2 << 20), ("900 B", 900), (7, 7)]
)
def test_sizes_are_parsed_with_units(text, size):
    assert Edge(flash=text).budgets == {"flash": size}


def test_a_budget_is_checked_before_training_and_the_suggested_width_fits(command):
    spec = write_spec_file({"cell": "lstm", "units": 64}, {"flash": "8 KiB", "ram": 4096})
    message = command("fit", spec, fails=True)
    assert re.search(r"float C on a Cortex-M4.*`edge.flash` allows 8,192 B \(layer 1 6\d\.\d KiB, code", message)
    assert command("check", spec, fails=True) == message and not Path("runs").exists()
    float_units, quantized_units = map(int, re.findall(r"model.units: (\d+)", message))
    assert "of 8,192 B" in command("check", spec, "--set", f"model.units={float_units}")
    command("check", spec, "--set", f"model.units={float_units + 1}", fails=True)

    command("fit", spec, "--set", f"model.units={quantized_units - 1}", "--set", "edge.quantize=true")
    table = command("export", "--c", "--name", "walk")
    assert re.search(r"c/walk.c \(quantised\) .* 7,\d\d\d B", table) and "calling walk_reset and walk_step" in table
    assert "does not fit" in command("export", "--c", "--no-quantize", fails=True)
    assert "does not fit" in command("export", "--c", "--ram", "100", fails=True)


def test_options_with_no_effect_are_rejected(command):
    command("fit", write_spec_file({"units": 4, "bidirectional": True}))
    for options, message in [
        (["--quantize"], "add --tflite"),
        (["--tflite", "--tolerance", "0.1"], "no effect without --quantize"),
        (["--tflite", "--name", "x"], "--name requires --micro or --c"),
        (["--c", "--name", "a-b"], "must be a C identifier"),
        (["--c", "--flash", "lots"], "flash"),
        (["--c", "--max-steps", "2"], "a held-out example has"),
    ]:
        assert message in command("export", *options, fails=True)
    assert "no step interface, since the backward direction needs the whole sequence" in command(
        "export", "--c", "--tflite"
    )
    assert "model_step" not in next(Path("runs").glob("*/export/c/model.h")).read_text()


def test_an_export_without_its_runtime_is_marked_unverified(command, monkeypatch):
    command("fit", write_spec_file({"units": 4}), "--out", "run")
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        patch.setitem(sys.modules, "tflite_micro", None)
        table = command("export", "run", "--c", "--micro")
    assert table.count("not verified") == 4 and "Install a C compiler" in table and "tflite-micro" in table
    files = json.loads(Path("run/export/export.json").read_text())["files"]
    assert {name: file["verified"] for name, file in files.items()} == {"micro": False, "c": False}


def test_a_failing_tool_leaves_no_files(command, monkeypatch):
    command("fit", write_spec_file({"units": 4}), "--out", "run")
    monkeypatch.setattr(micro, "find_spec", lambda name: True)
    monkeypatch.setattr(micro_arena, "__file__", synthetic_data.write_file("abort.py", "import os; os.abort()"))
    monkeypatch.setenv("CC", "false")
    for option in ("--micro", "--c"):
        assert "failed with status" in command("export", "run", "--tflite", option, fails=True)
    assert not list(Path("run/export").iterdir())
    command("evaluate", "run")


def test_slow_trends_small_deviations_and_rare_values_are_quantised(monkeypatch):
    time, rng = np.arange(600), np.random.default_rng(0)
    columns = (
        time / 2 + 5 * np.sin(time / 9),
        48.45 + rng.normal(size=600) / 1e4,
        rng.random(600) * (time < 300) / 3,
    )
    synthetic_data.write_file(
        "d.csv", "y,latitude,rain\n" + "\n".join(",".join(map(str, row)) for row in zip(*columns, strict=True))
    )
    data = {"train": "d.csv", "target": "y", "features": ["latitude", "rain"], "window": 12}
    run = rnnbuild.fit({"data": data, "model": {"units": 8, "head": "forecast"}, "train": {"epochs": 5}}, quiet=True)
    monkeypatch.setenv("CC", shutil.which("arm-none-eabi-gcc") or "")
    files = run.export(c=True, micro=True, tflite=True, quantize=True, tolerance=0.2)["files"]
    assert files["tflite"]["verified"] and files["tflite"]["largest_difference"] < 0.01
    with pytest.raises(ValueError, match="Expected rows"):
        tflite_runner.Model(run.path / "export/model.tflite").predict([[1, 2, 3, 4]])
    synthetic_data.write_file("occupied/c", "a file")
    with pytest.raises(RnnbuildError, match="is not from an earlier export"):
        run.export("occupied", tflite=True, c=True)
