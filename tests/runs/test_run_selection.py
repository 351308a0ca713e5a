"""A spec selects the newest run that matches it, also after its project has moved."""

import json
import shutil
from pathlib import Path

import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.spec import load_spec
from rnnbuild.training import checkpoints
from tests.support import synthetic_data
from tests.support.processes import fit_with_ctrl_c
from tests.support.projects import CUSTOM_CELL, FIXTURES, LOG, write_project

ORIGINAL = {"model": {"cell": "cell.py:simple", "bidirectional": True}, "data": {"test": "test.csv"}}


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    synthetic_data.write_file(directory / "test.csv", LOG)
    spec_file = write_project(directory, **ORIGINAL)
    rnnbuild.fit(spec_file, directory / "runs/first", settings=["train.seed=3"], quiet=True)
    return directory


@pytest.fixture
def project(trained_project):
    """A copy of the project in the working directory."""
    shutil.copytree(trained_project, ".", dirs_exist_ok=True)


def edit_spec(**sections):
    merged = {name: ORIGINAL.get(name, {}) | sections.get(name, {}) for name in ORIGINAL | sections}
    return write_project(**merged)


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"model": {"units": 8}}, "model.units"),
        ({"model": {"units": None}}, "model.units"),
        ({"model": {"bidirectional": False}}, "model.bidirectional"),
        ({"model": {"head": {"type": "classify", "pool": "max"}}}, "model.head.pool"),
        ({"data": {"test": "log.csv"}}, "data.test"),
        ({"train": {"seed": 5}, "edge": {"quantize": True}}, "train.seed"),
    ],
)
def test_an_edited_spec_is_an_error_that_names_the_key_and_the_run(project, sections, key, command, caplog):
    spec_file = edit_spec(**sections)
    for arguments in (["export"], ["evaluate"], ["predict", "--data", "log.csv"]):
        message = command(*arguments, spec_file, fails=True)
        assert f"`{key}`" in message and "runs/first" in message
    assert rnnbuild.load().path == Path("runs/first") and f"`{key}`" in caplog.text


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"train": {"seed": 3}},  # The value that --set gave.
        {"train": {"batch_size": 32, "schedule": "cosine"}},
        {"model": {"head": {"type": "classify"}}, "data": {"target": ["Label"], "train": "./log.csv"}},
        {"tune": {"model.units": [2, 3]}},
    ],
)
def test_an_edit_that_describes_the_same_run_selects_it(project, sections, caplog):
    spec_file = edit_spec(**sections)
    spec_file.write_text(f"# A comment.\n{spec_file.read_text()}")
    synthetic_data.write_file("cell.py", f"# A comment.\n{CUSTOM_CELL}")
    assert rnnbuild.load(spec_file).path == Path("runs/first")
    assert "runs/first, which was trained with --set train.seed=3" in caplog.text


def test_an_edited_cell_is_an_error_and_is_not_run(project):
    synthetic_data.write_file("cell.py", CUSTOM_CELL.replace("tanh(cell", "2 * tanh(cell") + "open('executed', 'w')\n")
    with pytest.raises(RnnbuildError, match=r"`model\.cell` is now an edited"):
        rnnbuild.load("spec.yaml")
    assert not Path("executed").exists()


def test_an_invalid_spec_reports_its_error(project):
    with pytest.raises(RnnbuildError, match=r"spec\.yaml:\d+: model\.units must be"):
        rnnbuild.load(edit_spec(model={"units": "many"}))


def test_an_edited_edge_section_applies_to_the_export(project):
    spec_file = edit_spec(edge={"quantize": True, "tolerance": 1})
    assert rnnbuild.load(spec_file).export(tflite=True)["files"]["tflite"]["quantized"]
    assert not rnnbuild.load("runs/first").spec.edge.quantize


def test_each_version_of_a_spec_selects_its_run_in_any_output_directory(project):
    rnnbuild.fit(edit_spec(model={"units": 2}), "small", quiet=True)
    assert rnnbuild.load("spec.yaml").path == Path("small")
    assert rnnbuild.load(edit_spec()).path == Path("runs/first")


def test_a_copied_project_reads_the_copied_files(project, monkeypatch):
    synthetic_data.write_file("test.csv", "".join(LOG.splitlines(keepends=True)[:51]))
    assert rnnbuild.load("spec.yaml").evaluate()["examples"] == 10
    name = Path.cwd().name
    monkeypatch.chdir("..")
    assert rnnbuild.load(Path(name, "spec.yaml")).evaluate()["examples"] == 10


def test_a_run_copied_into_another_project_reads_the_original_files(project):
    for name in ("log.csv", "test.csv"):
        synthetic_data.write_file(name, "".join(LOG.splitlines(keepends=True)[:51]))
    assert rnnbuild.load("runs/first").evaluate()["examples"] == 40
    assert rnnbuild.load(Path("runs/first").rename("elsewhere")).evaluate()["examples"] == 40


def test_a_moved_project_resumes_evaluates_and_continues_its_search(monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", 1e9)
    before = Path("before").absolute()
    write_project(before, model={"cell": "cell.py:simple"}, train={"epochs": 3, "patience": 9})
    monkeypatch.chdir(before)
    uninterrupted = rnnbuild.fit("spec.yaml", "uninterrupted", quiet=True)
    digest, scores = uninterrupted.model.compute_digest(), uninterrupted.evaluate()
    for out in (None, "named"):
        fit_with_ctrl_c(monkeypatch, 3, "spec.yaml", out, quiet=True)
    first_trials = rnnbuild.tune("spec.yaml", trials=1, quiet=True)["trials"]

    monkeypatch.chdir(before.rename(before.with_name("after")))
    for out in (None, "named"):
        assert rnnbuild.fit("spec.yaml", out, resume=True).model.compute_digest() == digest
        assert [line[:9] for line in capsys.readouterr().err.splitlines() if line.startswith("epoch")] == ["epoch 3/3"]
    assert rnnbuild.load("spec.yaml").evaluate() == rnnbuild.load("uninterrupted").evaluate() == scores
    for written_spec in ("uninterrupted/spec.yaml", "tuning/spec/best.yaml"):
        assert load_spec(written_spec).data.train == str(Path("log.csv").absolute())
    assert rnnbuild.tune("spec.yaml", trials=1, quiet=True)["trials"] == first_trials


def test_a_moved_format_1_run_finds_its_data_and_is_compared_with_its_spec(caplog):
    shutil.copytree(FIXTURES / "format_1/regression", "runs/old")
    synthetic_data.write_series(Path(), count=30, regress=True, lengths=(3, 20))
    content = {"data": {"train": "series.ts"}, "model": {"cell": "lstm", "units": 5, "head": "regress"}}
    run = rnnbuild.load(synthetic_data.write_file("regression.yaml", json.dumps(content)))
    assert "Using runs/old" in caplog.text
    assert run.evaluate()["metrics"] == pytest.approx(run.metrics["scores"]["validation"]["metrics"], rel=1e-3)
    content["model"]["units"] = 6
    with pytest.raises(RnnbuildError, match=r"`model\.units` is now 6"):
        rnnbuild.load(synthetic_data.write_file("regression.yaml", json.dumps(content)))
