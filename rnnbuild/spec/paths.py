"""Rewrites the paths in a spec: makes them absolute, and follows a project that has moved."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rnnbuild.graph.cells import CELLS
from rnnbuild.spec.data import SPLITS
from rnnbuild.spec.files import match_files
from rnnbuild.spec.spec import Spec
from rnnbuild.utils.options import Keys


def map_paths(spec: Spec, convert: Callable[[str, Keys], str]) -> Spec:
    """Return `spec` with each path replaced by `convert(path, keys)`, where `keys` lead to the path's option."""
    data: dict[str, Any] = {}
    for split in SPLITS:
        if paths := [convert(path, ("data", split)) for path in spec.data.get_paths(split)]:
            data[split] = paths[0] if len(paths) == 1 else paths
    model: dict[str, Any] = {}
    if spec.model.cell not in CELLS:
        cell_file, _, function_name = spec.model.cell.rpartition(":")
        model["cell"] = f"{convert(cell_file, ('model', 'cell'))}:{function_name}"
    if vectors := spec.model.vectors.vectors:
        vectors = convert(vectors, ("model", "embedding", "vectors"))
        model["embedding"] = spec.model.vectors.model_dump(exclude_unset=True) | {"vectors": vectors}
    return spec.override(data=data, model=model)


def make_absolute(path: str | Path, directory: Path | None = None) -> Path:
    """Return `path` resolved against `directory`, by default the working directory. Symbolic links are kept."""
    return Path(os.path.abspath(Path(directory or "", path)))  # noqa: PTH100


def rebase_path(path: str, old_directory: Path, new_directory: Path) -> str:
    """Return the path that is relative to `new_directory` as the absolute `path` is to `old_directory`."""
    try:
        return os.path.normpath(new_directory / os.path.relpath(path, old_directory))
    except ValueError:  # They are on different drives.
        return path


def relocate_path(path: str, old_directory: Path, new_directory: Path) -> str:
    """Return the rebased path if it matches a file, and otherwise `path`, which did not move with the directory."""
    if old_directory == new_directory or not os.path.isabs(path):  # noqa: PTH117
        return path
    rebased = rebase_path(path, old_directory, new_directory)
    return rebased if match_files(rebased) else path
