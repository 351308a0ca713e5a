"""Finds the files of a run whose project was moved or copied.

A run stores absolute paths, which stay valid when only the run moves. Its manifest says where it was written.
"""

from pathlib import Path

from rnnbuild.runs.storage import Manifest
from rnnbuild.spec import Spec
from rnnbuild.spec.files import compute_files_digest, match_files
from rnnbuild.spec.paths import map_paths, rebase_path, relocate_path

MAX_RUN_DEPTH = 3  # Below its project's directory, for runs that do not record their location.


def relocate_spec(spec: Spec, manifest: Manifest, directory: Path) -> Spec:
    """Return `spec` with the current paths of its files. `directory` is the absolute path of the run."""
    origin = find_origin(spec, manifest, directory)
    return spec if origin == directory else map_paths(spec, lambda path, _: relocate_path(path, origin, directory))


def find_origin(spec: Spec, manifest: Manifest, directory: Path) -> Path:
    """Return the directory in which the run was written, or `directory` if its paths apply as they are stored."""
    stored_paths = spec.data.get_paths("train")
    if manifest.directory:
        origins = [Path(manifest.directory)]
        if not all(map(match_files, stored_paths)):
            return origins[0]
    else:
        suffixes = [Path(*directory.parts[-depth:]) for depth in range(1, MAX_RUN_DEPTH + 1)]
        origins = [
            parent / suffix for parent in Path(manifest.spec_file or stored_paths[0]).parents for suffix in suffixes
        ]
    for origin in origins:
        paths = [rebase_path(path, origin, directory) for path in stored_paths]
        # A run that was copied into another project must not use that project's files.
        if all(map(match_files, paths)) and (
            paths == stored_paths or compute_files_digest(paths) == manifest.data_digest
        ):
            return origin
    return directory


def get_portable_path(path: Path, absolute_path: Path) -> Path:
    """Return `path`, or `absolute_path` if `path` means something else in the current working directory."""
    return path if path.absolute() == absolute_path else absolute_path
