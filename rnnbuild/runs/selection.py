"""Selects the run that a command names: a directory, the newest run that matches a spec, or the newest of all."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rnnbuild.errors import RnnbuildError, logger
from rnnbuild.runs.relocation import find_origin
from rnnbuild.runs.run import Run
from rnnbuild.runs.snapshots import find_changes
from rnnbuild.runs.storage import MANIFEST, MODEL, RUNS_DIRECTORY, Manifest
from rnnbuild.spec.paths import make_absolute, rebase_path, relocate_path

RUN_PATTERNS = ("[!.]*", "[!.]*/[!.]*")  # Where a spec's runs can be: ./runs and a typical --out.
MAX_LISTED_CHANGES = 5


def open_run(name: str | os.PathLike[str] | None) -> Run:
    """Return the run that `name`, a directory or a spec file, refers to. None selects the newest run."""
    if name is None:
        return _open_newest_run()
    path = Path(name)
    if path.is_dir():
        return Run(path)
    if path.name == MODEL:
        return Run(path.parent)
    if not path.exists():
        raise RnnbuildError(f"There is no run, spec or export {name}.")
    return _open_run_of_spec(path)


def _open_newest_run() -> Run:
    if not (manifests := _read_manifests(RUNS_DIRECTORY.glob(f"[!.]*/{MANIFEST}"))):
        raise RnnbuildError(
            f"There is no finished run under ./{RUNS_DIRECTORY}. Name a run directory, or run `rnnbuild fit` first."
        )
    run = Run(next(iter(manifests)))
    if run.manifest.spec_file and run.manifest.directory:
        spec_file = Path(relocate_path(run.manifest.spec_file, Path(run.manifest.directory), make_absolute(run.path)))
    else:
        spec_file = Path(run.manifest.spec_file or "")
    if spec_file.is_file():
        try:
            description = _describe_changes(find_changes(run, spec_file))
        except RnnbuildError:
            description = "it is no longer a valid spec"
        if description:
            logger.warning("Using %s. %s has changed since it was trained: %s.", run.path, spec_file, description)
    return run


def _open_run_of_spec(spec_file: Path) -> Run:
    roots = {root.resolve(): root for root in (spec_file.parent, Path())}.values()
    files = (file for root in roots for pattern in RUN_PATTERNS for file in root.glob(f"{pattern}/{MANIFEST}"))
    mismatches = []
    for path, manifest in _read_manifests(files).items():
        if not _is_trained_from(path, manifest, spec_file):
            continue
        run = Run(path)
        changes = find_changes(run, spec_file)
        # The edge section only affects exports, so an edit to it needs no training.
        edge = {key.removeprefix("edge."): value for key, value in changes.items() if key.startswith("edge.")}
        if len(edge) < len(changes):
            mismatches.append((path, {key: value for key, value in changes.items() if not key.startswith("edge.")}))
            continue
        if edge.get("max_steps", 0) is None:  # Its default depends on the data, which is not read here.
            edge["max_steps"] = (run.spec.data.max_length or run.spec.data.window) or run.spec.edge.max_steps
        run.spec = run.spec.override(edge=edge)
        _report_selection(run, spec_file)
        return run
    if mismatches:
        path, changes = mismatches[0]
        raise RnnbuildError(
            f"{spec_file} has changed since its newest run, {path}, was trained: {_describe_changes(changes)}. "
            f"Run `rnnbuild fit {spec_file}` again, or name a run directory to use it as it is."
        )
    raise RnnbuildError(
        f"There is no finished run of {spec_file} under ./{RUNS_DIRECTORY}, or within two levels of the spec or of "
        "the working directory. Name a run directory, or run `rnnbuild fit` first."
    )


def _read_manifests(files: Iterable[Path]) -> dict[Path, Manifest]:
    """Return the manifests of the runs that did not diverge, by run directory, newest first."""
    manifests = {}
    for file in {file.resolve(): file for file in files}.values():
        try:
            manifests[file.parent] = Manifest.from_directory(file.parent)
        except RnnbuildError as error:
            # Elsewhere, a file of that name can belong to another program.
            if file.parent.parent.name == RUNS_DIRECTORY.name or file.with_name(MODEL).exists():
                logger.warning("%s That run is skipped.", error)
    newest_first = sorted(manifests.items(), key=lambda item: -item[1].finished)
    return {path: manifest for path, manifest in newest_first if manifest.ended != "diverged"}


def _is_trained_from(path: Path, manifest: Manifest, spec_file: Path) -> bool:
    expected, directory = spec_file.resolve(), make_absolute(path)
    if manifest.spec_file is None or Path(manifest.spec_file).name != expected.name:
        return False
    if Path(manifest.spec_file) == expected:
        return True
    origin = Path(manifest.directory) if manifest.directory else find_origin(Run(path).spec, manifest, directory)
    return Path(rebase_path(manifest.spec_file, origin, directory)).resolve() == expected


def _report_selection(run: Run, spec_file: Path) -> None:
    if (snapshot := run.manifest.snapshot) is None:
        logger.warning(
            "Using %s. It has format 1, which keeps no copy of %s, so a removed option or an edited cell would go "
            "unnoticed.",
            run.path,
            spec_file,
        )
    elif snapshot.settings:
        logger.warning("Using %s, which was trained with --set %s.", run.path, " --set ".join(snapshot.settings))
    else:
        logger.info("Using %s.", run.path)


def _describe_changes(changes: dict[str, Any]) -> str:
    descriptions = [f"`{key}` is now {'unset' if value is None else value!s:.200}" for key, value in changes.items()]
    return "; ".join(descriptions[:MAX_LISTED_CHANGES])
