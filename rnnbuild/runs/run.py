"""An opened run directory."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnbuild.data.dataset import load_dataset
from rnnbuild.data.examples import Examples
from rnnbuild.errors import RnnbuildError
from rnnbuild.runs import storage
from rnnbuild.runs.checksums import compute_checksum, compute_spec_checksum
from rnnbuild.runs.consistency import is_sample_consistent, is_spec_consistent
from rnnbuild.runs.export_options import resolve_export_options
from rnnbuild.runs.metrics import load_metrics
from rnnbuild.runs.predictor import FilePath, Predictor
from rnnbuild.runs.relocation import get_portable_path, relocate_spec
from rnnbuild.spec import Spec
from rnnbuild.spec.document import read_document
from rnnbuild.spec.files import compute_files_digest
from rnnbuild.spec.paths import make_absolute
from rnnbuild.utils.forks import check_fork_safety
from rnnbuild.utils.keras_backend import check_keras_backend
from rnnbuild.utils.signals import handle_termination

if TYPE_CHECKING:
    from rnnbuild.inference.engine import Engine
    from rnnbuild.inference.keras_engine import KerasEngine
    from rnnbuild.layers import Network
    from rnnbuild.runs.model_file import StoredModel

_loading_lock = threading.Lock()


class Run(Predictor):
    """Predicts without TensorFlow, which only `model` and `export` import. The weights are read on first use."""

    def __init__(self, path: Path, keras_engine: KerasEngine | None = None) -> None:
        self.path = path
        self.manifest = storage.Manifest.from_directory(path)
        self._directory = path.absolute()
        self.spec, self._spec_checksum = self._read_file(storage.SPEC, _read_stored_spec)
        self._keras_engine = keras_engine
        self._program_engine: Engine | None = None
        self._is_model_exposed = False

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the model, which the unpickled copy reads again."""
        return vars(self) | {"_keras_engine": None, "_program_engine": None, "_is_model_exposed": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, path=get_portable_path(state["path"], state["_directory"]))

    @property
    def metrics(self) -> dict[str, Any]:
        """The scores and the history that training ended with."""
        return self._read_file(storage.METRICS, load_metrics)

    @property
    def model(self) -> Network:
        """The Keras model. The caller may change its weights, so all later predictions are computed by it."""
        network = self.load_keras_engine().network
        self._is_model_exposed = True
        return network

    @property
    def engine(self) -> Engine:
        check_fork_safety()
        if self._is_model_exposed:
            return self.load_keras_engine()
        if self._program_engine is None:
            with _loading_lock:
                self._program_engine = self._program_engine or self._create_program_engine()
        return self._program_engine

    def load_keras_engine(self) -> KerasEngine:
        """Return the engine of the Keras model, which is loaded on the first call."""
        check_fork_safety()
        if self._keras_engine is None:
            with _loading_lock:
                self._keras_engine = self._keras_engine or self._create_keras_engine()
        return self._keras_engine

    def locate_spec(self) -> Spec:
        """Return `spec` with the paths that its files have now, if the project has moved or been copied."""
        return relocate_spec(self.spec, self.manifest, make_absolute(self._directory))

    def load_held_out(self) -> tuple[str, Examples]:
        split = next((split for split in ("test", "validation") if getattr(self.spec.data, split)), None)
        if split is None:
            raise RnnbuildError("This run has no test or validation split. Name a file to evaluate on.")
        encoding = self.engine.head.encoding
        try:
            spec = self.locate_spec()
            if files := spec.data.get_paths(split):
                return split, self._read_examples(*files, with_targets=True)
            if compute_files_digest(spec.data.get_paths("train")) != self.manifest.data_digest:
                raise RnnbuildError(f"The training data has changed, so its {split} split cannot be reproduced.")
            return split, load_dataset(spec, encoding).splits[split]
        except RnnbuildError as error:
            raise RnnbuildError(f"{error} Name a file to evaluate on, or see {self.path / storage.METRICS}.") from None

    @handle_termination()
    def export(self, out: FilePath | None = None, *, name: str | None = None, **options: Any) -> dict[str, Any]:
        """Write and verify exports, by default a SavedModel under `export/` in the run. Return `export.json`.

        `name` is the prefix in C. `saved_model=True`, `tflite=True`, `micro=True` and `c=True` select the formats.
        The other `options`, such as `quantize=True`, override the spec's `edge` section.
        """
        check_fork_safety()
        formats, spec = resolve_export_options(self.spec, name, options)

        check_keras_backend()
        from rnnbuild.export.exporter import export_model
        from rnnbuild.export.formats.base import ExportContext
        from rnnbuild.layers.context import use_cpu
        from rnnbuild.runs.sample import load_sample, upgrade_sample

        sample = self._read_file(storage.SAMPLE, load_sample)
        engine = self.load_keras_engine()
        self._require_consistency(storage.SAMPLE, is_sample_consistent(sample, engine.network.config))
        self._verify_checksum(storage.SAMPLE, self._read_file(storage.SAMPLE, compute_checksum))
        output_directory = self._directory / storage.EXPORT if out is None else Path(out)
        with use_cpu():
            if self.manifest.format == 1:
                data_digest = self.manifest.data_digest
                sample = upgrade_sample(sample, engine.head, self.locate_spec(), data_digest, spec.edge.quantize)
            return export_model(ExportContext(engine.network, spec, sample, name or "model"), formats, output_directory)

    def _create_program_engine(self) -> Engine:
        from rnnbuild.inference.program_engine import ProgramEngine

        if self._keras_engine:
            network = self._keras_engine.network
            return ProgramEngine(network.config, network.get_named_weights())
        return ProgramEngine(*self._read_verified_model())

    def _create_keras_engine(self) -> KerasEngine:
        check_keras_backend()
        import keras

        from rnnbuild.inference.keras_engine import KerasEngine
        from rnnbuild.layers.context import use_cpu

        self._read_verified_model()  # Before Keras deserialises whatever class the file names.
        with use_cpu():
            network = self._read_file(storage.MODEL, lambda path: keras.saving.load_model(path, compile=False))
        return KerasEngine(network)

    def _read_verified_model(self) -> StoredModel:
        from rnnbuild.runs.model_file import read_model_file

        model = self._read_file(storage.MODEL, read_model_file)
        self._require_consistency(storage.SPEC, is_spec_consistent(self.spec, model.config))
        self._verify_checksum(storage.MODEL, self._read_file(storage.MODEL, compute_checksum))
        self._verify_checksum(storage.SPEC, self._spec_checksum)
        return model

    def _verify_checksum(self, name: str, checksum: str) -> None:
        if self.manifest.checksums and checksum != self.manifest.checksums.get(name):
            raise RnnbuildError(
                f"{self.path / name} does not match its checksum in {storage.MANIFEST}: it is corrupt, was edited, or "
                "is from another run. Restore the original file, or train again."
            )

    def _require_consistency(self, name: str, is_consistent: bool) -> None:
        if not is_consistent:
            raise RnnbuildError(
                f"{self.path / name} is inconsistent with {self.path / storage.MODEL}: one of them is from another "
                "run, or was changed. Restore the original file, or train again."
            )

    def _read_file[T](self, name: str, reader: Callable[[Path], T]) -> T:
        try:
            return reader(self._directory / name)
        except Exception as error:  # A corrupt file can raise any exception inside the library that reads it.
            message = str(error).strip()
            cause = message.splitlines()[-1][:200] if message else type(error).__name__
            raise RnnbuildError(f"{self.path / name} is missing or corrupt: {cause}") from error


def _read_stored_spec(path: Path) -> tuple[Spec, str]:
    """Return the spec and its checksum."""
    content = read_document(path).content
    spec = Spec.model_validate(content)
    if spec.edge.max_steps is None:  # It is written last, and a truncated file is often a valid spec.
        raise ValueError("it is truncated before `edge.max_steps`")
    return spec, compute_spec_checksum(content)
