"""Any path or name works, and any text survives the YAML files that rnnbuild writes."""

import os
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rnnbuild
from rnnbuild.spec import files, load_spec
from rnnbuild.spec.document import format_document, format_value, parse
from tests.support import synthetic_data
from tests.support.projects import LOG, RECORDING_COUNT, write_project

TEXT = st.text(st.characters() | st.sampled_from("\x85\u2028\ufeff\xa0\udce9 \n\t#:'\"\\[{,~"), max_size=12)


@pytest.mark.parametrize("name", ["trial [1] *? a%20b #{x} 'q\" \\", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_every_command_works_under_a_name_with_special_characters(name, monkeypatch, command):
    parent = Path.cwd()
    write_project(name, model={"cell": "cell.py:simple"}, data={"train": "lo?.csv"})
    monkeypatch.chdir(name)
    spec_file = Path("spec.yaml").rename(f"{name}.yaml")
    run = rnnbuild.fit(spec_file, quiet=True, tensorboard="logs")
    assert [path.stat().st_size > 200 for path in Path("logs").iterdir()] == [True]
    exported = rnnbuild.load(spec_file).export(saved_model=True, tflite=True, micro=True, c=True)["files"]
    assert exported["saved_model"]["verified"] and exported["tflite"]["verified"]
    labels = [prediction["label"] for prediction in run.predict("log.csv")]
    for path in (run.path, run.path / "export/saved_model", run.path / "export/model.tflite"):
        predictor = rnnbuild.load(path.absolute())
        assert [prediction["label"] for prediction in predictor.predict("log.csv")] == labels
        assert predictor.evaluate()["examples"] == 4
    best = rnnbuild.tune(spec_file, trials=1, quiet=True)["best"]
    assert sorted(path.name for path in best.parent.iterdir()) == ["best.yaml", "search.db"]
    assert load_spec(best).model.cell == f"{Path('cell.py').absolute()}:simple"
    assert [path.name for path in parent.iterdir()] == [name]


def test_a_name_of_the_maximum_length_is_a_valid_run_directory():
    assert rnnbuild.fit(write_project(), "r" * 255, quiet=True).path.name == "r" * 255


@given(TEXT, TEXT)
@example("null", "range 0\x8510 V")
def test_any_text_survives_yaml(key, value):
    content = {"data": {key: [value], "other": value}}
    assert parse(format_document(content, Path("/", value)), "spec").content == content
    line = format_value(content)
    assert len(line.splitlines()) == 1 and parse(f"key: {line}  # comment", "spec").content == {"key": content}


def test_a_run_and_a_search_keep_a_column_name_with_a_unicode_line_break():
    column = "range 0\x8510 V"
    spec_file = write_project(data={"encoding": "latin-1", "features": [column]}, tune={"data.features": [[column]]})
    synthetic_data.write_file("log.csv", LOG.replace(",x,", f",{column},").encode("latin-1"))
    rnnbuild.fit(spec_file, "run", quiet=True)
    assert len(rnnbuild.load("run").predict("log.csv")) == RECORDING_COUNT
    results = rnnbuild.tune(spec_file, trials=2, quiet=True)
    assert [trial["note"] for trial in results["trials"]] == ["", ""]
    assert load_spec(results["best"]).data.features == [column]


def test_class_files_are_visible_files_below_a_class_directory_in_natural_order():
    expected = ["a/2.txt", "a/10.txt", "a/deep/1.txt", "b/1.txt"]
    for name in (*expected, "README", "a/.hidden", ".git/config", "a/.cache/1.txt", "b/Thumbs.db"):
        synthetic_data.write_file(f"data/{name}", "text")
    assert files.list_class_files(Path("data")) == [Path("data", name) for name in expected]
