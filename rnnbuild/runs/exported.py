"""An opened TFLite file or SavedModel."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnbuild.data.examples import Examples
from rnnbuild.errors import RnnbuildError
from rnnbuild.runs.predictor import FilePath, Predictor
from rnnbuild.runs.relocation import get_portable_path
from rnnbuild.runs.run import Run
from rnnbuild.runs.storage import MANIFEST
from rnnbuild.utils.atomic_write import EXPORT_MANIFEST, read_json
from rnnbuild.utils.forks import check_fork_safety

if TYPE_CHECKING:
    from rnnbuild.export.exported_model import ExportEngine

EXPORT_PATHS = ("", "1", "saved_model/1", "model.tflite")  # Relative to the path that the user names.


def find_export(name: FilePath | None) -> Path | None:
    """Return the path of the export that `name` refers to, or None if there is none.

    In an export directory, that is the SavedModel or else the TFLite file of the most recently exported model.
    """
    if name is None or (Path(name) / MANIFEST).exists():
        return None
    directory = Path(name)
    outdated = set()
    with suppress(OSError, ValueError, KeyError, TypeError):  # The files open without their manifest.
        outdated = set(read_json(directory / EXPORT_MANIFEST)["outdated"])
    for path in (directory / candidate for candidate in EXPORT_PATHS if candidate not in outdated):
        if (path / "saved_model.pb").is_file() or (path.suffix == ".tflite" and path.is_file()):
            return path
    if (directory / EXPORT_MANIFEST).exists():
        raise RnnbuildError(
            f"{directory} has no SavedModel or model.tflite of the model that was exported last. "
            "Name the run, or export it with --tflite."
        )
    return None


class Exported(Predictor):
    """Predicts with the export's runtime."""

    def __init__(self, path: Path) -> None:
        engine = _open_export(path)
        self.path = path
        self.spec = engine.spec
        self._absolute_path = path.absolute()
        self._engine: ExportEngine | None = engine
        self._weights_digest = engine.weights_digest

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the engine, which the unpickled copy opens again."""
        return vars(self) | {"_engine": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, path=get_portable_path(state["path"], state["_absolute_path"]))

    @property
    def engine(self) -> ExportEngine:
        check_fork_safety()
        if self._engine is None:  # Not while unpickling, where an error would be lost, or kill a pool's worker.
            engine = _open_export(self._absolute_path)
            if engine.weights_digest != self._weights_digest:
                raise RnnbuildError(f"{self.path} was replaced by an export of other weights after it was loaded.")
            self._engine = engine
        return self._engine

    def load_held_out(self) -> tuple[str, Examples]:
        for parent in self._absolute_path.parents:
            if (parent / MANIFEST).is_file() and (run := Run(parent)).model.compute_digest() == self._weights_digest:
                return run.load_held_out()
        raise RnnbuildError(
            f"{self.path} is not in a run with the same weights, and contains no data. Name a file with --data."
        )


def _open_export(path: Path) -> ExportEngine:
    from rnnbuild.export.exported_model import ExportEngine

    return ExportEngine(path)
