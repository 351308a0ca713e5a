"""Finds the files that a spec names."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rnnbuild.errors import RnnbuildError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
NAMING_SUFFIXES = (".parquet", *JSON_SUFFIXES)  # Formats that always contain column names.
TABLE_SUFFIXES = (".csv", ".tsv", *NAMING_SUFFIXES)
SYSTEM_FILES = ("Thumbs.db", "desktop.ini")


def match_files(pattern: str) -> list[Path]:
    """Return the matches of a glob. Existing directories are literal, so their names may contain brackets."""
    path = Path(pattern)
    if os.path.exists(path):  # noqa: PTH110 - Unlike the method, it does not fail on a name that is too long.
        return [path]
    base = next(filter(os.path.exists, path.parents))
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return sorted((base / name for name in names), key=get_natural_sort_key)


def expand_patterns(patterns: Iterable[str]) -> list[Path]:
    unique_paths: dict[Path, None] = {}
    for pattern in patterns:
        if not (paths := match_files(pattern)):
            raise RnnbuildError(f"There is no file {pattern}.")
        unique_paths |= dict.fromkeys(paths)
    return list(unique_paths)


def get_natural_sort_key(path: Path) -> list[str]:
    """Return a key that sorts `day2` before `day10`."""
    return [component.zfill(20) if component.isdigit() else component for component in re.split(r"(\d+)", str(path))]


def get_suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def list_class_files(directory: Path) -> list[Path]:
    """Return the visible files of a directory that has one subdirectory for each class."""
    if not directory.is_dir():
        return []
    class_directories = (entry for entry in _list_visible_entries(directory) if entry.is_dir())
    return sorted((file for entry in class_directories for file in _find_files(entry.path)), key=get_natural_sort_key)


def _find_files(directory: str) -> Iterator[Path]:
    for entry in _list_visible_entries(directory):
        if entry.is_dir(follow_symlinks=False):
            yield from _find_files(entry.path)
        elif entry.is_file():
            yield Path(entry.path)


def _list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in SYSTEM_FILES]


def format_path(path: str | Path) -> str:
    """Return `path` as valid Unicode, which Polars requires. Bytes that are not UTF-8 become escapes such as \\xe9."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def compute_files_digest(patterns: list[str]) -> str:
    digest = hashlib.sha256()
    for path in expand_patterns(patterns):
        for file in list_class_files(path) if path.is_dir() else [path]:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
