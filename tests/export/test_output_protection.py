"""Edited outputs are not overwritten, and corrupt files are detected."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.spec import load_spec
from tests.support.assertions import read_directory
from tests.support.projects import FIXTURES, write_project


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    run = rnnbuild.fit(write_project(directory), directory / "run", quiet=True)
    run.export(saved_model=True, tflite=True, c=True)
    return run.path


@pytest.fixture
def run_path(trained_run):
    return shutil.copytree(trained_run, Path("run"))


def append_text(path, text):
    path.write_bytes(path.read_bytes() + text.encode())


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("c/model.h", "c"), ("run.py", "tflite"), ("saved_model/1/saved_model.pb", "saved_model")],
)
def test_edited_export_is_not_overwritten(run_path, name, format_name):
    append_text(run_path / "export" / name, "\n")
    before, run = read_directory(run_path), rnnbuild.load(run_path)
    with pytest.raises(RnnbuildError, match=f"{name} was modified"):
        run.export(**{format_name: True})
    assert read_directory(run_path) == before


def test_edit_blocks_only_the_edited_format_until_the_file_is_removed(run_path):
    header, run = run_path / "export/c/model.h", rnnbuild.load(run_path)
    append_text(header, "/* user edit */\n")
    run.export(tflite=True)
    with pytest.raises(RnnbuildError, match="was modified"):
        run.export(c=True)
    header.unlink()
    run.export(c=True)
    assert header.exists() and not list(run_path.glob("export/backup*"))


def test_files_of_an_export_without_checksums_are_backed_up_if_they_differ(run_path, caplog):
    manifest_file = run_path / "export/export.json"
    manifest = json.loads(manifest_file.read_text("utf-8"))
    del manifest["file_sha256"]
    manifest_file.write_text(json.dumps(manifest))
    append_text(run_path / "export/c/model.h", "/* user edit */\n")
    rnnbuild.load(run_path).export(c=True)
    (backup,) = (path for path in run_path.glob("export/backup-1/**/*") if path.is_file())
    assert backup.name == "model.h" and backup.read_text().endswith("/* user edit */\n") and "backup-1" in caplog.text


def test_best_yaml_is_replaced_only_if_it_is_unedited_and_of_the_same_spec():
    first, second = write_project("a"), write_project("b", model={"units": 2})
    best = rnnbuild.tune(first, trials=1, quiet=True)["best"]
    with pytest.raises(RnnbuildError, match="another spec"):
        rnnbuild.tune(second, trials=1)
    rnnbuild.tune(write_project("a", model={"units": 3}), trials=1, quiet=True)
    assert load_spec(best).model.units == 3
    append_text(best, "edge: {quantize: true}\n")
    with pytest.raises(RnnbuildError, match="was modified"):
        rnnbuild.tune(first, trials=1)
    assert load_spec(best).edge.quantize

    best.write_text(without_checksum := "# Written by rnnbuild tune.\ndata: {train: log.csv}\n")
    rnnbuild.tune(first, trials=1, quiet=True)
    assert best.with_name("best-backup-1.yaml").read_text() == without_checksum != best.read_text()


@pytest.mark.parametrize("run_format", [1, 2])
def test_one_flipped_bit_in_the_weights_is_detected(run_path, run_format):
    path = run_path if run_format == 2 else shutil.copytree(FIXTURES / "format_1/regression", Path("old"))
    weights = rnnbuild.load(path).model.trainable_weights[0].numpy().tobytes()
    flip_bit(path / "model.keras", (path / "model.keras").read_bytes().index(weights))
    with pytest.raises(RnnbuildError, match=r"model\.keras is missing or corrupt"):
        rnnbuild.load(path).export(tflite=True)


def test_valid_model_file_with_a_wrong_checksum_is_detected(run_path):
    with zipfile.ZipFile(run_path / "model.keras", "a") as archive:
        archive.writestr("extra", "")
    with pytest.raises(RnnbuildError, match=r"model\.keras does not match its checksum"):
        rnnbuild.load(run_path).evaluate()


def test_changed_spec_option_is_detected_but_changed_line_endings_are_accepted(run_path):
    spec_file = run_path / "spec.yaml"
    spec_file.write_bytes(spec_file.read_bytes().replace(b"\n", b"\r\n"))
    assert rnnbuild.load(run_path).evaluate()["examples"] == 4
    spec_file.write_bytes(spec_file.read_bytes().replace(b"group: recording", b"group: x"))
    with pytest.raises(RnnbuildError, match=r"spec\.yaml does not match its checksum"):
        rnnbuild.load(run_path).evaluate()


def test_manifest_with_a_wrong_type_is_reported_as_corrupt(run_path):
    manifest_file = run_path / "run.json"
    manifest_file.write_text(json.dumps(json.loads(manifest_file.read_text()) | {"finished": "soon"}))
    with pytest.raises(RnnbuildError, match=r"run\.json is corrupt.*finished"):
        rnnbuild.load(run_path)


@pytest.mark.parametrize("pattern", ["saved_model.pb", "variables/variables.data-*"])
def test_one_flipped_bit_in_a_saved_model_is_detected(run_path, pattern):
    (path,) = run_path.glob(f"export/saved_model/1/{pattern}")
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(RnnbuildError, match=f"{path.name} is missing or corrupt"):
        rnnbuild.load(run_path / "export/saved_model")
