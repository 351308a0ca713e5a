"""Runs and exports of every format version still load. `fixtures/generate.py` writes the fixtures."""

import json
import operator
import shutil
import zipfile
from functools import reduce
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.runs.storage import FORMAT_VERSION
from tests.support.projects import FIXTURES

SERIES_RUN = FIXTURES / "format_1/own_cell"


def assert_matches_record(actual, expected):
    """`actual` may have keys that predictions did not have when `expected` was recorded."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_matches_record(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_matches_record(actual_item, expected_item)
    else:
        assert actual == (expected if isinstance(expected, str) else pytest.approx(expected, rel=2e-5, abs=1e-5))


def edit_model_config(path, edit_config):
    """Replace the config in the `model.keras` at `path` with the result of calling `edit_config` on it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["config.json"] = json.dumps(edit_config(json.loads(members["config.json"])))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_fixtures_include_the_current_format():
    assert list(FIXTURES.glob(f"format_{FORMAT_VERSION}/*/run.json"))


def get_fixture_id(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("path", sorted(file.parent for file in FIXTURES.glob("*/*/run.json")), ids=get_fixture_id)
def test_a_stored_run_predicts_and_exports(path):
    run, expected = rnnbuild.load(path), json.loads(Path(f"{path}.json").read_text("utf-8"))
    assert_matches_record(run.predict(expected["inputs"]), expected["answers"])
    assert run.model.compute_digest() == expected["weights_sha256"] and run.metrics["scores"]
    assert run.export("export", tflite=True)["files"]["tflite"]["verified"]
    assert_matches_record(rnnbuild.load("export").predict(expected["inputs"]), expected["answers"])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.tflite")), ids=get_fixture_id)
def test_a_stored_tflite_file_predicts(path):
    expected = json.loads(Path(f"{path}.json").read_text("utf-8"))
    assert_matches_record(rnnbuild.load(path).predict(expected["inputs"]), expected["answers"])


@pytest.mark.parametrize("name", ["run.json", "spec.yaml", "model.keras", "sample.npz"])
@pytest.mark.parametrize("corruption", ["deleted", "empty", "truncated", "garbled"])
def test_a_corrupt_run_names_the_file(name, corruption, command):
    path = shutil.copytree(SERIES_RUN, Path("run")) / name
    content = path.read_bytes()
    third = len(content) // 3
    garbled = content[:third] + np.random.default_rng(0).bytes(third) + content[2 * third :]
    path.unlink()
    if corruption != "deleted":
        path.write_bytes({"empty": b"", "truncated": content[:third], "garbled": garbled}[corruption])
    assert name in command("export", "run", "--tflite", fails=True)
    assert not Path("run/export").exists()
    if name != "sample.npz":  # Only exports read it.
        assert name in command("predict", "run", "--data", "new.csv", fails=True)


@pytest.mark.parametrize("name", ["spec.yaml", "model.keras", "sample.npz"])
def test_a_file_from_another_run_is_reported(name, command):
    runs = sorted(path.parent for path in FIXTURES.glob("format_1/*/run.json"))
    for original, other in permutations(runs, 2):
        shutil.copytree(original, "run", dirs_exist_ok=True)
        shutil.copy(other / name, "run")
        printed = command("export", "run", "--tflite", fails=True)
        assert name in printed and "from another run" in printed, (original, other)


def test_a_newer_format_requires_an_upgrade(command):
    (shutil.copytree(SERIES_RUN, Path("run")) / "run.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    assert "Upgrade" in command("evaluate", "run", fails=True)


@pytest.mark.parametrize(
    "config",
    [
        {"module": "planted", "class_name": "Model", "config": {}, "registered_name": None},
        {"module": "builtins", "class_name": "function", "config": "planted.run", "registered_name": "function"},
        {"module": "keras.layers", "class_name": "Dense", "config": {"units": 1}, "registered_name": None},
    ],
)
def test_a_model_file_cannot_execute_python(config, command, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("planted.py").write_text("open('executed', 'w')")
    edit_model_config(shutil.copytree(SERIES_RUN, Path("run")) / "model.keras", lambda _: config)
    assert "corrupt" in command("export", "run", fails=True)
    assert not Path("executed").exists()


def test_weights_that_do_not_match_the_config_are_rejected():
    def add_dense_unit(config):
        config["config"]["blueprint"]["model"]["head"]["dense"] = [5]
        return config

    edit_model_config(shutil.copytree(SERIES_RUN, Path("run")) / "model.keras", add_dense_unit)
    with pytest.raises(RnnbuildError, match=r"dense_1 has the shapes \[\(3, 4\), \(4,\)\], but needs \[\(3, 5\)"):
        rnnbuild.load("run").predict([])


@pytest.mark.parametrize(
    ("name", "parents"),
    [("run.json", []), ("run.json", ["snapshot"]), ("metrics.json", []), ("metrics.json", ["scores", "validation"])],
)
def test_an_unknown_key_in_a_json_file_is_rejected(name, parents):
    path = shutil.copytree(FIXTURES / "format_2/text", Path("run")) / name
    content = json.loads(path.read_text("utf-8"))
    if name == "run.json":
        content["snapshot"] = {"content": {}, "settings": [], "cell_digest": None}
    reduce(operator.getitem, parents, content)["extra"] = 1
    path.write_text(json.dumps(content))
    with pytest.raises(RnnbuildError, match=rf"{name} is .*unknown key '{'.'.join([*parents, 'extra'])}'"):
        _ = rnnbuild.load("run").metrics


@pytest.mark.parametrize("parents", [["config"], ["config", "blueprint"]])
def test_an_unknown_key_in_the_model_config_is_rejected(parents):
    def add_key(config):
        reduce(operator.getitem, parents, config)["extra"] = 1
        return config

    edit_model_config(shutil.copytree(SERIES_RUN, Path("run")) / "model.keras", add_key)
    with pytest.raises(RnnbuildError, match=r"model\.keras is .*unknown key.*'extra'"):
        rnnbuild.load("run").predict([])


@pytest.mark.parametrize("is_metadata", [False, True])
def test_an_unknown_key_in_the_sample_is_rejected(is_metadata):
    path = shutil.copytree(SERIES_RUN, Path("run")) / "sample.npz"
    with np.load(path) as file:
        arrays = dict(file)
    if is_metadata:
        arrays["words"] = np.array(json.dumps(json.loads(arrays["words"].item()) | {"extra": 1}))
    else:
        arrays["extra"] = np.zeros(1)
    np.savez(path, **arrays)
    with pytest.raises(RnnbuildError, match=r"sample\.npz is .*unknown key 'extra'"):
        rnnbuild.load("run").export()
