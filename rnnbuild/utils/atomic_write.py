"""Writes files and directories atomically, so that a reader never sees a partial one."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rnnbuild.errors import RnnbuildError

STAGING_PREFIX = ".unfinished-"
EXPORT_MANIFEST = "export.json"
UNSAFE_CHARACTERS = r"[][*?\\\ud800-\udfff]"


@contextmanager
def stage_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, to fill and then rename. It is removed on exit if it remains."""
    directory = parent / f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        directory.mkdir(parents=True)
        yield directory
    except OSError as error:
        raise RnnbuildError(f"Cannot write in {parent.absolute()}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On exit it atomically replaces `path`."""
    with stage_directory(path.parent) as staging_directory:
        yield staging_directory / path.name
        sync_directory(staging_directory)
        (staging_directory / path.name).replace(path)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The OS releases the lock of a killed process."""
    from filelock import FileLock  # Imported here, since read-only commands would spend 15 ms on it.

    lock_file = directory / f"{STAGING_PREFIX}lock"
    with FileLock(lock_file):
        try:
            yield
        finally:
            # On Windows, filelock removes the file. Elsewhere, a waiting process detects the removal and retries.
            if os.name != "nt":
                lock_file.unlink(missing_ok=True)


def move_tree(source: Path, target: Path, last: str) -> None:
    """Move `source` over `target`. Directories are merged, so other files in `target` are preserved.

    The file named `last` is deleted first and moved last, so that a partly updated directory never looks complete.
    """
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
        return
    if (source / last).exists():
        (target / last).unlink(missing_ok=True)
    for child in sorted(source.iterdir(), key=lambda path: path.name == last):
        move_tree(child, target / child.name, last)


def sync_directory(directory: Path) -> None:
    """Flush all files under `directory` to disk. Otherwise a rename followed by a power loss can leave empty files."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("ab") as file:
            os.fsync(file)


def is_directory_empty(directory: Path) -> bool:
    """Return whether `directory` exists and contains only the leftovers of interrupted commands."""
    if not directory.is_dir():
        return False
    return all(path.name.startswith(STAGING_PREFIX) or path.suffix == ".checkpoint" for path in directory.iterdir())


@contextmanager
def alias_directory(directory: Path) -> Iterator[Path]:
    """Yield a path to an existing `directory` for native libraries, which read paths as globs and require UTF-8."""
    if not re.search(UNSAFE_CHARACTERS, directory.absolute().as_posix()):
        yield directory.absolute()
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        alias = Path(temporary_directory, "alias")
        alias.symlink_to(directory.absolute(), target_is_directory=True)
        yield alias


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(root: Path, path: Path) -> dict[str, str]:
    """Return the SHA-256 of the file `path`, or of each file under that directory, by its path relative to `root`."""
    files = filter(Path.is_file, [path, *sorted(path.rglob("*"))])
    return {file.relative_to(root).as_posix(): compute_sha256(file) for file in files}


def write_json(path: Path, content: Any) -> None:
    """Write `content` as UTF-8 JSON. Surrogates, from paths that are not UTF-8, are written as JSON escapes."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))
