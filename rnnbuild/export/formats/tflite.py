"""A TFLite file of builtin operators that accepts any sequence length, and a script that runs it."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

from rnnbuild.compiler.backends.tflite.model import build_litert_model
from rnnbuild.data.examples import Examples
from rnnbuild.export.formats import tflite_runner
from rnnbuild.export.formats.base import ExportFormat, LoadedExport, Outputs, Stepper, describe_tensor
from rnnbuild.export.formats.tflite_bundling import bundle_runner
from rnnbuild.export.metadata import serialize_metadata
from rnnbuild.model.heads import Head


class TfliteFormat(ExportFormat):
    @property
    def paths(self) -> list[str]:
        return ["model.tflite", "run.py"]

    def write(self, directory: Path) -> None:
        model_path, script_path = (directory / path for path in self.paths)
        flatbuffer = build_litert_model(self.context.tflite_program).to_bytes()
        model_path.write_bytes(flatbuffer)
        checksum = {"bytes": len(flatbuffer), "sha256": hashlib.sha256(flatbuffer).hexdigest()}
        # TFLite's convention for associated files is a zip archive after the flatbuffer, which the runtime ignores.
        with zipfile.ZipFile(model_path, "a") as archive:
            metadata = serialize_metadata(self.context, flatbuffer=checksum)
            archive.writestr(zipfile.ZipInfo(tflite_runner.DESCRIPTION), metadata, zipfile.ZIP_DEFLATED)
        script_path.write_text(bundle_runner(), "utf-8")

    def load(self, directory: Path) -> LoadedExport:
        return open_tflite(directory / self.paths[0], self.head)


def open_tflite(path: Path, head: Head) -> LoadedExport:
    """Return the TFLite file at `path`, loaded by the code of the exported `run.py`."""
    model = tflite_runner.Model(path)
    can_tokenize = model.tokenizer and model.tokenizer.uses_pattern

    def run_one(example: Examples) -> Outputs:
        inputs = model.encode(example.texts[0]) if can_tokenize and example.texts else example.inputs.to_padded()[0]
        return model.invoke("serving_default", inputs)

    def run_step(step_input: Any, state: Any) -> tuple[Outputs, Any]:
        outputs = model.invoke("step", step_input, state)
        next_state = outputs.pop("state")[None]
        return outputs, next_state

    signatures = {
        name: {
            "inputs": _describe_tensors(runner.get_input_details()),
            "outputs": _describe_tensors(runner.get_output_details()),
        }
        for name, runner in model.signatures.items()
    }
    stepper = Stepper(lambda: None, run_step) if "step" in signatures else None
    return LoadedExport({"signatures": signatures}, run_one, stepper=stepper)


def _describe_tensors(details: dict[str, Any]) -> dict[str, Any]:
    return {name: describe_tensor(tensor["dtype"], tensor["shape_signature"]) for name, tensor in details.items()}
