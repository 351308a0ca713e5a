"""Records a spec file when training starts, and later finds the options in which it has changed."""

import ast
import copy
import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rnnbuild.errors import logger
from rnnbuild.graph.cells import CELLS
from rnnbuild.runs.run import Run
from rnnbuild.runs.storage import SpecSnapshot
from rnnbuild.spec import Spec, load_spec
from rnnbuild.spec.data import get_name_key, to_list
from rnnbuild.spec.document import Document, read_document
from rnnbuild.spec.loader import resolve_paths

COLUMN_KEYS = ("data.features", "data.target", "data.time", "data.group", "data.text")


@dataclass
class SpecFile:
    path: Path
    snapshot: SpecSnapshot


def read_spec_file(path: Path, settings: list[str], spec: Spec) -> SpecFile:
    """Return a snapshot of `path`. `spec` is the result of loading it with `settings`."""
    return SpecFile(path.resolve(), SpecSnapshot(read_document(path).content, settings, compute_cell_digest(spec)))


def compute_cell_digest(spec: Spec) -> str | None:
    """Return a digest of a custom cell's file without its comments, or None if the file does not define the cell.

    The file is parsed, and not run.
    """
    if spec.model.cell in CELLS:
        return None
    file_name, _, function_name = spec.model.cell.rpartition(":")
    try:
        source = Path(file_name).read_bytes()
    except OSError:
        return None
    if function_name.encode() not in source:
        return None
    with suppress(SyntaxError, ValueError):
        source = ast.unparse(ast.parse(source)).encode()
    return hashlib.sha256(source).hexdigest()


def find_changes(run: Run, spec_file: Path) -> dict[str, Any]:
    """Return the options that were edited in `spec_file` since `run` started and that differ from the run's.

    The keys are dotted, and the values are the file's. None stands for an option that is no longer set.
    """
    document, snapshot = read_document(spec_file), run.manifest.snapshot
    changes = {} if snapshot and snapshot.content == document.content else _compare_options(run, document, spec_file)
    if snapshot and snapshot.cell_digest and "model.cell" not in changes:
        spec = _parse_spec(document, spec_file, snapshot.settings, apply_settings=True) or run.locate_spec()
        if (digest := compute_cell_digest(spec)) is None:
            logger.warning("%s no longer exists, so the run's cell was not compared with it.", spec.model.cell)
        elif digest != snapshot.cell_digest:
            changes["model.cell"] = f"an edited {spec.model.cell}"
    return changes


def _compare_options(run: Run, document: Document, spec_file: Path) -> dict[str, Any]:
    snapshot = run.manifest.snapshot
    settings = snapshot.settings if snapshot else []
    # If the file is not a valid spec, `load_spec` raises the error that explains why.
    current = _flatten_options(_parse_spec(document, spec_file, settings) or load_spec(spec_file, settings))
    trained = _flatten_options(run.locate_spec())
    if snapshot and (original_spec := _parse_spec(replace(document, content=snapshot.content), spec_file, settings)):
        original = _flatten_options(original_spec)
        edited_keys = [key for key in current | original if current.get(key) != original.get(key)]
    else:
        # Format 1 has no snapshot, so an option that the file leaves to the data cannot be compared.
        edited_keys = [key for key, value in current.items() if value is not None]
        if "validation" not in (document.content.get("data") or {}):
            edited_keys.remove("data.validation")  # With little data, its default becomes 0.
    return {key: current.get(key) for key in edited_keys if current.get(key) != trained.get(key)}


def _parse_spec(document: Document, spec_file: Path, settings: list[str], apply_settings: bool = False) -> Spec | None:
    """Return the spec without checking its files. By default `settings` apply only if it is invalid without them."""
    if not isinstance(document.content, dict):
        return None
    for overrides in [settings] if apply_settings else [[], settings]:
        overridden = copy.deepcopy(document)
        for setting in overrides:
            overridden.override(setting)
        with suppress(ValidationError):
            return resolve_paths(Spec.model_validate(overridden.content), overridden, spec_file.absolute().parent)
    return None


def _flatten_options(spec: Spec) -> dict[str, Any]:
    """Return each option's value by its dotted key, with equivalent forms of a value made equal."""
    model = spec.model
    sections = {"data": spec.data, "model": model, "train": spec.train, "edge": spec.edge}
    nested_sections = {"model.gates": model.gates, "model.head": model.head, "model.embedding": model.vectors}
    options = {
        f"{prefix}.{name}": value
        for prefix, section in (sections | nested_sections).items()
        for name, value in section.model_dump().items()
        if f"{prefix}.{name}" not in nested_sections
    }
    return options | {key: [*map(get_name_key, to_list(options[key]))] for key in COLUMN_KEYS if options[key]}
