"""Selects the directory of a new run, and the checkpoint from which it resumes after an interruption."""

import glob
import hashlib
import itertools
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from rnnbuild.errors import RnnbuildError
from rnnbuild.runs.run import Run
from rnnbuild.runs.storage import MANIFEST, MODEL, RUNS_DIRECTORY
from rnnbuild.spec.paths import rebase_path
from rnnbuild.training.checkpoints import Checkpoint
from rnnbuild.training.setup import TrainingSetup
from rnnbuild.utils.atomic_write import STAGING_PREFIX, is_directory_empty, stage_directory, sync_directory

MAX_NAME_BYTES = 200  # File systems allow 255, and suffixes are added.


def require_unused_path(out: Path) -> None:
    if os.path.lexists(out) and not is_directory_empty(out):
        raise RnnbuildError(f"{out} already exists, and a run never overwrites anything. Choose another directory.")


class Destination:
    def __init__(self, setup: TrainingSetup, spec_file: Path | None, out: Path | None, resume: bool) -> None:
        name = _shorten_name(spec_file.stem.lstrip(".")) if spec_file else "run"
        self.path = out or RUNS_DIRECTORY / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        self.checkpoint = _select_checkpoint(spec_file, out, setup.compute_fingerprint(), resume)
        self.resume_requested = resume
        self.is_resuming = resume and self.checkpoint.path.exists()
        self.existing_run = Run(out) if resume and out and (out / MANIFEST).exists() else None
        if self.existing_run:
            _require_resumable(self.existing_run, setup, self.is_resuming)
        elif out and not self.is_resuming:
            require_unused_path(out)
        # Resuming a finished run is not an error.
        self.is_trained = bool(self.existing_run and self.existing_run.manifest.ended != "interrupted")
        is_partly_published = (self.path / MODEL).exists() and any(self.path.glob(f"{STAGING_PREFIX}*"))
        self._can_overwrite = self.is_resuming and bool(self.existing_run or is_partly_published)

    def publish_run(self, write_files: Callable[[Path], None]) -> Path:
        """Write the run atomically and return its path, which gets a numeric suffix if `path` is now in use."""
        is_existing_directory = self.path.is_dir()  # It may be a mount point.
        with stage_directory(self.path if is_existing_directory else self.path.absolute().parent) as staged:
            write_files(staged)
            sync_directory(staged)
            files = sorted(staged.iterdir(), key=lambda file: file.name == MANIFEST)
            if not (is_existing_directory and (self._can_overwrite or self._claim_directory(files))):
                return self._rename_staged(staged)
            for file in files:
                file.replace(self.path / file.name)
            return self.path

    def _claim_directory(self, files: list[Path]) -> bool:
        """Return whether this process may move `files` into the existing directory."""
        if any((self.path / file.name).exists() for file in files):
            return False
        try:
            (self.path / MODEL).touch(exist_ok=False)  # Atomic: only one of several processes succeeds.
        except FileExistsError:
            return False
        return True

    def _rename_staged(self, staged: Path) -> Path:
        target = self.path if self.path.name else self.path.resolve()
        numbered_paths = (target.with_name(f"{target.name}-{number}") for number in itertools.count(2))
        while True:
            try:
                return staged.rename(target)
            except OSError:
                if not os.path.lexists(target):
                    raise
                target = next(numbered_paths)


def _select_checkpoint(spec_file: Path | None, out: Path | None, fingerprint: str, resume: bool) -> Checkpoint:
    """Return the checkpoint: a hidden file beside the run directory, or inside it if that already exists."""
    if out is None:
        # The name comes from a relative path, which stays the same when the project moves.
        relative_path = rebase_path(str(spec_file.resolve()), Path.cwd(), Path()) if spec_file else ""
        name = _hash_name(relative_path)
        directories = [RUNS_DIRECTORY]
        matching_paths = sorted(RUNS_DIRECTORY.glob(f".{'[0-9a-f]' * len(name)}.{fingerprint}.checkpoint"))
        if resume and matching_paths:
            expected_path = RUNS_DIRECTORY / f".{name}.{fingerprint}.checkpoint"
            return Checkpoint(expected_path if expected_path in matching_paths else matching_paths[0])
    else:
        name = _shorten_name(out.resolve().name)
        directories = [out, out.resolve().parent] if out.is_dir() else [out.resolve().parent]
    pattern = f".{glob.escape(name)}.{'?' * len(fingerprint)}.checkpoint"
    existing = {path.name: path for directory in directories for path in directory.glob(pattern)}
    file_name = f".{name}.{fingerprint}.checkpoint"
    if resume and existing and file_name not in existing:
        raise RnnbuildError(
            f"The spec, the data or rnnbuild's version has changed since {existing.popitem()[1]} was written, so it "
            "cannot be resumed. Undo the change, or delete that file to start again."
        )
    return Checkpoint(existing.get(file_name, directories[0] / file_name))


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:8]


def _shorten_name(name: str) -> str:
    return name if len(os.fsencode(name)) <= MAX_NAME_BYTES else f"{name[:40]}-{_hash_name(name)}"


def _has_same_setup(run: Run, setup: TrainingSetup) -> bool:
    if run.manifest.fingerprint:
        return run.manifest.fingerprint == setup.compute_fingerprint() and dict(run.spec.edge) == dict(setup.spec.edge)
    has_same_spec = run.locate_spec().dump_resolved() == setup.spec.dump_resolved()
    return has_same_spec and run.manifest.data_digest == setup.get_data_digest("train")


def _require_resumable(run: Run, setup: TrainingSetup, has_checkpoint: bool) -> None:
    if not _has_same_setup(run, setup):
        reason = "the spec, the data or rnnbuild's version has changed since"
    elif run.manifest.ended == "diverged":
        reason = "its loss stopped being finite, as it would again"
    elif run.manifest.ended == "interrupted" and not has_checkpoint:
        reason = "its hidden .checkpoint file is no longer in it or beside it"
    else:
        return
    raise RnnbuildError(f"{run.path} is already a run, and {reason}. Choose another directory.")
