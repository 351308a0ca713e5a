"""A new export format needs only its class and one entry in the registry."""

import pickle
from pathlib import Path

import pytest

from rnnbuild import RnnbuildError
from rnnbuild.compiler.interpreter import run_program
from rnnbuild.export.exporter import export_model
from rnnbuild.export.formats.base import ExportFormat, LoadedExport
from rnnbuild.export.registry import EXPORT_FORMATS, FormatEntry
from tests.support.assertions import run_in_subprocess
from tests.support.export_jobs import get_catalog_context


class PickleFormat(ExportFormat):
    """Stores the program itself, and runs it in the NumPy interpreter."""

    output_error = 0.0

    @property
    def paths(self):
        return ["program.pickle"]

    def write(self, directory):
        (directory / self.paths[0]).write_bytes(pickle.dumps(self.context.program))

    def load(self, directory):
        program = pickle.loads((directory / self.paths[0]).read_bytes())

        def run_one(example):
            outputs = run_program(program, example.inputs.to_padded(), example.inputs.lengths).outputs
            return {program.output.name: outputs[0] + self.output_error}

        return LoadedExport({}, run_one)


@pytest.fixture(autouse=True)
def register_format(monkeypatch):
    monkeypatch.setitem(EXPORT_FORMATS, "pickle", FormatEntry(f"{__name__}:PickleFormat", "A pickled program."))


def test_registered_format_is_written_verified_and_published():
    manifest = export_model(get_catalog_context("gru"), ["pickle"], Path("out"))
    assert manifest["files"]["pickle"]["verified"]
    assert manifest["files"]["pickle"]["bytes"] == Path("out/program.pickle").stat().st_size


def test_registered_format_with_wrong_outputs_is_not_published(monkeypatch):
    monkeypatch.setattr(PickleFormat, "output_error", 0.01)
    with pytest.raises(RnnbuildError, match=r"program\.pickle differs from the trained model by 0\.01"):
        export_model(get_catalog_context("gru"), ["pickle"], Path("out"))
    assert not Path("out/program.pickle").exists()


def test_registry_is_imported_without_tensorflow():
    code = "from rnnbuild.export.registry import EXPORT_FORMATS; print(*EXPORT_FORMATS)"
    assert run_in_subprocess(code, without=["tensorflow", "keras"]).split() == ["saved_model", "tflite", "micro", "c"]
