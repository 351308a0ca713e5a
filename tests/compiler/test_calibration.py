"""Quantised exports cover the range of the training data, whichever examples were held out."""

import json
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import rnnbuild
from rnnbuild.data import coverage
from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.export.formats.base import ExportContext
from rnnbuild.export.registry import EXPORT_FORMATS
from rnnbuild.runs.sample import load_sample, upgrade_sample
from tests.support import synthetic_data
from tests.support.export_jobs import get_trained_outputs, write_export
from tests.support.firmware import require_programs

INTEGER_FORMATS = ["c", "micro"] if find_spec("tflite_micro") else ["c"]
FORMAT_1_RUNS = sorted(path.parent for path in (Path(__file__).parents[1] / "fixtures/format_1").glob("*/run.json"))


def write_table(path, columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    return synthetic_data.write_file(path, "\n".join([",".join(columns), *rows]))


def make_recording(rng, is_shaking):
    noise = rng.normal(0, 0.02, (20, 1))
    return (noise + is_shaking * np.sin(np.arange(20)[:, None] + rng.uniform(0, 6))).astype(np.float32)


def load_format_1_sample(run):
    """Return the sample as format 1 stored it: the held-out examples, and nothing else."""
    scored = load_sample(run.path / "sample.npz").scored
    metadata = json.dumps({"labels": scored.labels, "texts": None})
    arrays = {"inputs": scored.inputs.flatten(), "inputs_lengths": scored.inputs.lengths, "targets": scored.targets}
    np.savez("format_1.npz", words=np.array(metadata), **arrays)
    return load_sample(Path("format_1.npz"))


def run_quantized(run, sample, export_format, inputs):
    """Return the export's outputs for `inputs`, and the trained model's."""
    require_programs("gcc")
    context = ExportContext(run.model, run.spec.override(edge={"quantize": True}), sample, "model")
    loaded = write_export(EXPORT_FORMATS[export_format](context)).load(Path())
    outputs = [
        loaded.run_one(Examples(Ragged.from_sequences([rows], np.float32)))[context.head.task.output_name]
        for rows in inputs
    ]
    return np.array(outputs), np.array(get_trained_outputs(context, inputs))


@pytest.fixture(scope="module")
def idle_ending_run(tmp_path_factory):
    """Return a run whose held-out rows, the last, stay near the mean of a load that ranges from 20 to 180."""
    directory, time = tmp_path_factory.mktemp("idle_ending"), np.arange(1600)
    load = 100 + 78 * np.sin(time / 40) * (time < 1400) + 2 * np.sin(time / 7)
    power = 3 * load + np.random.default_rng(0).normal(0, 3, len(time))
    data = {"train": write_table(directory / "log.csv", {"load": load, "power": power}), "target": "power", "window": 8}
    spec = {"data": data, "model": {"head": "regress", "units": 16}, "train": {"epochs": 30}}
    run = rnnbuild.fit(spec, directory / "run", quiet=True)
    (directory / "log.csv").unlink()
    return run


@pytest.mark.parametrize("export_format", INTEGER_FORMATS)
@pytest.mark.parametrize("run_format", [1, 2])
def test_training_range_does_not_saturate_without_the_training_data(idle_ending_run, run_format, export_format):
    run, levels = idle_ending_run, np.array([25, 60, 100, 140, 175])
    sample = load_format_1_sample(run) if run_format == 1 else load_sample(run.path / "sample.npz")
    assert np.abs(sample.scored.inputs.flatten() - 100).max() < 3
    actual, expected = run_quantized(run, sample, export_format, [np.full((8, 1), x, np.float32) for x in levels])
    np.testing.assert_allclose(actual, expected, atol=2)
    np.testing.assert_allclose(actual[:, 0], 3 * levels, atol=25)


def test_format_1_run_reads_its_training_data_again_or_states_the_assumed_range(caplog):
    load = np.random.default_rng(0).normal(size=3000)
    load[100] = 200  # Over 50 standard deviations.
    data = {"train": write_table("log.csv", {"load": load, "power": 2 * load}), "target": "power", "window": 4}
    spec = {"data": data, "model": {"head": "regress", "units": 4}, "train": {"epochs": 1}}
    run = rnnbuild.fit(spec, "run", quiet=True)
    arguments = load_format_1_sample(run), run.engine.head, run.spec, run.manifest.data_digest, True

    upgraded = upgrade_sample(*arguments)
    assert upgraded.feature_ranges[1, 0] == upgraded.inputs.flatten().max() == 200
    actual, expected = run_quantized(run, upgraded, "c", [load[98:102, None].astype(np.float32)])
    np.testing.assert_allclose(actual, expected, atol=0.1)

    synthetic_data.write_file("log.csv", "load,power\n1,2\n")
    assert "standard deviations" not in caplog.text
    assumed = upgrade_sample(*arguments)
    assert (assumed.feature_ranges, assumed.scored_split) == (None, "validation")
    assert "covers 16 standard deviations" in caplog.text


@pytest.mark.parametrize("run_directory", FORMAT_1_RUNS, ids=lambda path: path.name)
def test_format_1_run_exports_quantized(run_directory):
    require_programs("gcc")
    manifest = rnnbuild.load(shutil.copytree(run_directory, "run")).export(c=True, quantize=True)
    assert manifest["files"]["c"]["verified"]
    assert [manifest["scored_split"]] == list(json.loads(Path("run/metrics.json").read_text())["scores"])[:1]


def test_no_label_is_lost_with_two_held_out_recordings():
    rng, labels = np.random.default_rng(1), np.repeat(["still", "shake"], 10)
    signal = np.concatenate([make_recording(rng, label == "shake") for label in labels])[:, 0]
    columns = {"recording": np.arange(20).repeat(20), "x": signal, "label": labels.repeat(20)}
    data = {"train": write_table("log.csv", columns), "group": "recording", "target": "label"}
    run = rnnbuild.fit({"data": data, "model": {"units": 16}}, "run", quiet=True)
    manifest = run.export(c=True, quantize=True)
    assert (manifest["verified_on"], manifest["scored_on"]) == (20, 2)

    inputs = [make_recording(rng, index % 2) for index in range(60)]
    for sample in (load_sample(Path("run/sample.npz")), load_format_1_sample(run)):
        actual, _ = run_quantized(run, sample, "c", inputs)
        assert [manifest["labels"][index] for index in actual.argmax(axis=1)] == ["still", "shake"] * 30


@pytest.mark.parametrize(
    ("held_out", "split", "adjective"),
    [
        ({"validation": 0}, "train", "training"),
        ({"validation": "log.csv"}, "train", "training"),
        ({"validation": "log.csv", "test": 0.25}, "test", "held-out"),
        ({"validation": 0.25}, "validation", "held-out"),
    ],
)
def test_training_examples_are_not_called_held_out(held_out, split, adjective, command):
    recordings = np.arange(40).repeat(4)
    columns = {"recording": recordings, "x": recordings % 5, "y": recordings % 5 / 2}
    data = {"train": write_table("log.csv", columns), "group": "recording", "target": "y"} | held_out
    model = {"head": "regress", "units": 4, "bidirectional": True}
    run = rnnbuild.fit({"data": data, "model": model, "train": {"epochs": 1}}, "run", quiet=True)
    count = 40 if split == "train" else run.metrics["scores"][split]["examples"]
    output = command("export", "run", "--tflite")
    error = command("export", "run", "--c", "--max-steps", "2", fails=True)
    assert f"Scored on {count} {adjective} examples." in output
    assert ("held-out" in output) == ("held-out" in error) == (split != "train")
    assert json.loads(Path("run/export/export.json").read_text())["scored_split"] == split


@pytest.mark.parametrize("seed", range(8))
def test_covering_examples_have_every_extreme_label_and_group(seed, monkeypatch):
    monkeypatch.setattr(coverage, "CHUNK_VALUES", 1000)
    rng, count = np.random.default_rng(seed), 5000
    values = rng.standard_t(2, (count + 200, 3)).astype(np.float32)
    values[-100:] *= 1e6  # Rows of another split.
    inputs = Ragged(values, rng.permutation(count), rng.integers(1, 20, count))
    targets, groups = np.zeros((2, count), int)
    targets[rng.choice(count, 4, replace=False)] = [1, 2, 2, 3]
    groups[rng.choice(count, 2, replace=False)] = [1, 2]
    encoding = Encoding(features=[Column(name) for name in "xyz"], labels=list("abcd"))
    examples = Examples(inputs, targets, origins={"group": groups})

    indices = coverage.select_covering_indices(examples, encoding)
    expected_ranges = [inputs.flatten().min(axis=0), inputs.flatten().max(axis=0)]
    selected = inputs[indices].flatten()
    np.testing.assert_array_equal([selected.min(axis=0), selected.max(axis=0)], expected_ranges)
    np.testing.assert_array_equal(coverage.get_feature_ranges(inputs), expected_ranges)
    assert np.bincount(targets[indices])[1:].tolist() == [1, 2, 1]
    assert set(groups[indices]) == {0, 1, 2}
    assert len(set(indices)) == len(indices) < 300

    tags = np.zeros(len(values), int)
    tags[inputs.starts[7]] = 3
    tagged = replace(examples, targets=replace(inputs, values=tags))
    assert 3 in tagged[coverage.select_covering_indices(tagged, encoding)].targets.flatten()


def test_long_examples_stay_within_the_budget_but_cover_each_label():
    inputs = Ragged(np.random.default_rng(0).normal(size=(41_000, 2)), np.arange(1000), np.full(1000, 40_000))
    examples = Examples(inputs, np.arange(1000) % 5)
    encoding = Encoding(features=[Column("x"), Column("y")], labels=list("abcde"))
    assert sorted(examples.targets[coverage.select_covering_indices(examples, encoding)]) == [0, 1, 2, 3, 4]
