"""Checking, predicting and evaluating import neither TensorFlow nor Keras."""

import json

import pytest

import rnnbuild
from tests.support.assertions import run_in_subprocess
from tests.support.projects import FIXTURES, RECORDING_COUNT, write_project

RUN_COMMAND = """
    from rnnbuild.cli import main

    try:
        main()
    except SystemExit as error:
        assert not error.code
    print(sorted({"keras", "llvmlite", "tensorflow"} & sys.modules.keys()))
"""


def run_without_heavy_imports(*arguments, stdin=None):
    """Return the lines that a command prints. Fail if it imports TensorFlow, Keras or the JIT compiler."""
    *lines, imported = run_in_subprocess(RUN_COMMAND, *arguments, without=(), stdin=stdin).splitlines()
    assert imported == "[]"
    return lines


def test_check_predict_and_evaluate_import_no_tensorflow():
    run = rnnbuild.fit(write_project(), "run", quiet=True)
    assert any(line.startswith("recurrent_1") for line in run_without_heavy_imports("check", "spec.yaml"))
    predictions = [json.loads(line) for line in run_without_heavy_imports("predict", "run", "--data", "log.csv")]
    assert len(predictions) == RECORDING_COUNT
    for actual, expected in zip(predictions, run.predict("log.csv"), strict=True):
        assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    (report,) = run_without_heavy_imports("evaluate", "run", "--json")
    assert json.loads(report)["metrics"] == run.metrics["scores"]["validation"]["metrics"]


@pytest.mark.parametrize("name", ["tagger", "text", "language"])
def test_predict_accepts_only_blank_lines_without_compiling(name):
    assert len(run_without_heavy_imports("predict", FIXTURES / "format_2" / name, stdin="\n\n")) == 2


def test_python_functions_work_where_tensorflow_cannot_be_imported():
    code = """
        import json
        from pathlib import Path

        import rnnbuild

        for path in sys.argv[1:]:
            inputs = json.loads(Path(f"{path}.json").read_text("utf-8"))["inputs"]
            assert len(rnnbuild.load(path).predict(inputs)) == len(inputs)
        run = rnnbuild.load(sys.argv[-1])
        Path("new.txt").write_text("the cat sat on the mat .\\n" * 9)
        assert run.evaluate("new.txt")["metrics"]["perplexity"] > 1
        assert run.score("the cat")[0]["log_probability"] < 0
        print(run.sample("the", length=5, seed=0))
    """
    names = "format_1/own_cell", "format_2/regression.tflite", "format_2/tagger", "format_2/language"
    paths = [FIXTURES / name for name in names]
    assert run_in_subprocess(code, *paths, without=("keras", "tensorflow")).startswith("the")
