"""Loads a spec, and reports all of its issues at once."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rnnbuild.errors import RnnbuildError
from rnnbuild.graph.cells import CELLS
from rnnbuild.spec import schema
from rnnbuild.spec.data import SPLITS
from rnnbuild.spec.diagnostics import MAX_REPORTED_ISSUES, explain_unknown_key, get_option_keys, validate_content
from rnnbuild.spec.document import Document, SourceLocation, read_document
from rnnbuild.spec.files import match_files
from rnnbuild.spec.paths import make_absolute, map_paths, relocate_path
from rnnbuild.spec.searchable import changes_task
from rnnbuild.spec.spec import Spec
from rnnbuild.spec.tune import Range
from rnnbuild.utils.options import Keys, ValidationIssue, prefix_issues

# These decide which other options apply, so the others cannot be cross-checked while one of them is invalid.
SELECTOR_OPTIONS = {("model", "head"), ("model", "cell"), ("data", "format"), ("data", "text")}

type SpecSource = str | os.PathLike[str] | Mapping[str, Any] | Spec


def load_spec(source: SpecSource, overrides: Iterable[str] = (), directory: Path | None = None) -> Spec:
    """Return the validated spec, with every path absolute. Each of `overrides` is `dotted.key=value`.

    A file's paths are relative to the file, and a mapping's to `directory`, by default the working directory.
    """
    if isinstance(source, Spec):
        source = source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        document, directory = Document.from_mapping(source), directory or Path.cwd()
    else:
        document, directory = read_document(Path(source)), Path(source).absolute().parent
    if not isinstance(document.content, dict):
        raise RnnbuildError(f"{document.name} is not a spec, which is a mapping of `data`, `model` and `train`.")
    for override in overrides:
        document.override(override)

    spec, issues = validate_content(document.content)
    if spec:
        spec = resolve_paths(spec, document, directory)
        invalid_options = {get_option_keys(issue.keys) for issue in issues}
        if not invalid_options & SELECTOR_OPTIONS:
            issues += [issue for issue in spec.find_all_issues() if get_option_keys(issue.keys) not in invalid_options]
        issues += [*_find_missing_files(spec), *_find_search_space_issues(spec)]
    first_issues = {issue.keys: issue for issue in reversed(issues)}
    issues = [*first_issues.values(), *document.duplicate_key_issues[:MAX_REPORTED_ISSUES]]
    if issues or not spec:
        issues.sort(key=lambda issue: document.locate_key(issue.keys))
        raise RnnbuildError("\n".join(_format_issue(document.locate_key(issue.keys), issue) for issue in issues))
    return spec


def resolve_paths(spec: Spec, source: Document, directory: Path) -> Spec:
    """Return `spec` with every path absolute. `source` is its document, which is in `directory`."""
    directory = make_absolute(directory)

    def resolve_path(path: str, keys: Keys) -> str:
        if source.origin and source.locate_key(keys).source == source.name:  # A path from --set is not relocated.
            path = relocate_path(path, source.origin, directory)
        return str(make_absolute(os.path.expanduser(path), directory))  # noqa: PTH111

    return map_paths(spec, resolve_path)


def _format_issue(location: SourceLocation, issue: ValidationIssue) -> str:
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in issue.keys).lstrip(".")
    prefix = f"{location.source}:{location.line}" if location.line else location.source
    period = "" if issue.reason.endswith((".", "?")) else "."
    return f"{prefix}: {name} {issue.reason}{period}"


def _find_search_space_issues(spec: Spec) -> Iterator[ValidationIssue]:
    for dotted_key, choices in (spec.tune or {}).items():
        keys: Keys = tuple(dotted_key.split("."))
        issue_keys = ("tune", dotted_key)
        value_types = {alternative.get("type") for alternative in schema.get_alternatives_at(keys)}
        if not value_types:
            depth = next(end for end in range(len(keys), 0, -1) if schema.get_alternatives_at(keys[: end - 1]))
            yield ValidationIssue(issue_keys, explain_unknown_key(keys[:depth]))
        elif changes_task(spec, dotted_key, choices):
            yield ValidationIssue(issue_keys, "cannot be searched, since trials must be compared on the same task")
        elif isinstance(choices, Range) and not value_types & {"integer", "number"}:
            yield ValidationIssue(issue_keys, "is not a number, so it requires a list of choices")
        elif isinstance(choices, Range):
            yield from prefix_issues("tune", prefix_issues(dotted_key, choices.find_issues()))


def _find_missing_files(spec: Spec) -> Iterator[ValidationIssue]:
    paths: list[tuple[Keys, str]] = [(("data", split), path) for split in SPLITS for path in spec.data.get_paths(split)]
    if spec.model.cell not in CELLS:
        paths.append((("model", "cell"), spec.model.cell.rpartition(":")[0]))
    if vectors_path := spec.model.vectors.vectors:
        paths.append((("model", "embedding", "vectors"), vectors_path))
    return (ValidationIssue(keys, f"names no file: {path}") for keys, path in paths if not match_files(path))
