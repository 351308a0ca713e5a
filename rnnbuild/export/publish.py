"""Moves a staged export into its destination, where it replaces only unmodified files of a previous export."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from rnnbuild.errors import RnnbuildError, logger
from rnnbuild.utils.atomic_write import (
    EXPORT_MANIFEST,
    compute_checksums,
    compute_sha256,
    lock_directory,
    move_tree,
    read_json,
    replace_file,
    sync_directory,
    write_json,
)
from rnnbuild.utils.signals import defer_interrupts

CHECKSUMS_KEY = "file_sha256"
PENDING_CHECKSUMS_KEY = "pending_file_sha256"

type Manifest = dict[str, Any]
type Checksums = dict[str, str]  # The SHA-256 of each file, by its path relative to the destination.


def require_replaceable(destination: Path, paths: list[str]) -> None:
    """Raise if `publish_export` would reject `paths`, so that an export fails before it does any work."""
    with lock_directory(destination):
        _check_destination(destination, paths)


def publish_export(staging_directory: Path, destination: Path, paths: list[str], manifest: Manifest) -> Manifest:
    """Move `paths` into `destination`. Return `manifest`, merged with that of the previous exports there."""
    checksums: Checksums = {}
    for path in paths:
        checksums |= compute_checksums(staging_directory, staging_directory / path)
    with lock_directory(destination):
        previous = _check_destination(destination, paths)
        merged = _merge_manifests(previous, manifest, destination, paths)
        merged[CHECKSUMS_KEY] = previous[CHECKSUMS_KEY] | checksums
        write_json(staging_directory / EXPORT_MANIFEST, merged)
        sync_directory(staging_directory)
        with defer_interrupts():
            _back_up_unrecorded_files(destination, previous[CHECKSUMS_KEY], checksums)
            # If the process is killed while it moves files, a new file must not be mistaken for an edited old one.
            if previous["written"]:
                with replace_file(destination / EXPORT_MANIFEST) as file:
                    write_json(file, previous | {PENDING_CHECKSUMS_KEY: checksums})
            for path in (*paths, EXPORT_MANIFEST):
                (destination / path).parent.mkdir(exist_ok=True)
                move_tree(staging_directory / path, destination / path, last="saved_model.pb")
    return merged


def _merge_manifests(previous: Manifest, current: Manifest, destination: Path, paths: list[str]) -> Manifest:
    """Return `current` with the records of previous exports. Files of other weights are listed as outdated."""
    weights_sha256 = current["weights_sha256"]
    weights_by_path = {path: digest for path, digest in previous["written"].items() if (destination / path).exists()}
    weights_by_path |= dict.fromkeys(paths, weights_sha256)
    previous_files = previous["files"] if previous.get("weights_sha256") == weights_sha256 else {}
    return current | {
        "files": previous_files | current["files"],
        "written": weights_by_path,
        "outdated": [path for path, digest in weights_by_path.items() if digest != weights_sha256],
    }


def _back_up_unrecorded_files(destination: Path, recorded: Checksums, incoming: Checksums) -> None:
    """Copy the files that will change and have no recorded checksum, since they may have been edited."""
    unrecorded_names = [name for name in incoming if name not in recorded and (destination / name).is_file()]
    changed_names = [name for name in unrecorded_names if compute_sha256(destination / name) != incoming[name]]
    if not changed_names:
        return
    candidates = (destination / f"backup-{index}" for index in itertools.count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    for name in changed_names:
        (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(destination / name, backup_directory / name)
    logger.warning("The replaced files had no recorded checksums, so they were copied to %s.", backup_directory)


def _check_destination(destination: Path, paths: list[str]) -> Manifest:
    """Return the manifest in `destination`, or an empty one. Raise if one of `paths` may not be replaced."""
    try:
        manifest = read_json(destination / EXPORT_MANIFEST)
        manifest["files"] = dict(manifest["files"])
        manifest[CHECKSUMS_KEY] = _resolve_checksums(destination, manifest)
        exported_paths = [EXPORT_MANIFEST, *manifest["written"].keys()]
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        manifest, exported_paths = {"written": {}, CHECKSUMS_KEY: {}}, []
    for path in (*paths, EXPORT_MANIFEST):
        _require_absent_or_exported(destination / path, is_exported=path in exported_paths)
    _require_unmodified(destination, paths, manifest[CHECKSUMS_KEY])
    return manifest


def _resolve_checksums(destination: Path, manifest: Manifest) -> Checksums:
    """Return the recorded checksums, updated for the files that a killed export had already moved.

    The pending checksums are removed from `manifest`.
    """
    checksums = dict(manifest.get(CHECKSUMS_KEY, {}))
    for name, checksum in manifest.pop(PENDING_CHECKSUMS_KEY, {}).items():
        if (destination / name).is_file() and compute_sha256(destination / name) == checksum:
            checksums[name] = checksum
    return checksums


def _require_absent_or_exported(path: Path, is_exported: bool) -> None:
    """Raise if writing `path` would replace a file or directory that no export created."""
    existing = path.parent if path.parent.is_file() else path
    has_expected_type = existing.is_file() == bool(path.suffix)  # Only the directories of an export have no suffix.
    if existing.exists() and not (is_exported and existing == path and has_expected_type):
        raise RnnbuildError(
            f"{existing} exists and is not from an earlier export. Choose another directory with --out."
        )


def _require_unmodified(destination: Path, paths: list[str], checksums: Checksums) -> None:
    for name, checksum in checksums.items():
        is_replaced = any(Path(name).is_relative_to(path) for path in paths) and (destination / name).is_file()
        if is_replaced and compute_sha256(destination / name) != checksum:
            raise RnnbuildError(
                f"{destination / name} was modified after it was exported, and would be overwritten. "
                "Move or delete it, or choose another directory with --out."
            )
