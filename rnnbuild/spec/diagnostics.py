"""Converts pydantic's validation errors to issues that name the option, its allowed values and the likely fix."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rnnbuild.errors import suggest_name
from rnnbuild.spec import schema
from rnnbuild.spec.spec import Spec
from rnnbuild.utils.options import Keys, ValidationIssue

MAX_REPORTED_ISSUES = 100
SECTIONS: tuple[Keys, ...] = (("data",), ("model",), ("train",), ("edge",), ("model", "gates"), ("model", "head"))
HELD_OUT_KEYS = (("data", "validation"), ("data", "test"))


@dataclass(frozen=True)
class _Diagnostic:
    keys: Keys
    reason: str
    is_unknown_key: bool = False
    is_missing_key: bool = False


def validate_content(content: dict[str, Any]) -> tuple[Spec | None, list[ValidationIssue]]:
    """Return the spec, or None, and its issues. Invalid options are removed from `content` to validate the rest."""
    issues: list[ValidationIssue] = []
    while True:
        try:
            return Spec.model_validate(content), issues
        except ValidationError as error:
            diagnostics = [_diagnose_error(details, content) for details in error.errors()[:MAX_REPORTED_ISSUES]]
        if issues and not any(_get_value(content, diagnostic.keys[:2]) for diagnostic in diagnostics):
            return None, issues
        diagnostics = _select_deepest(diagnostics)
        # A missing key beside an unknown one is usually that key misspelt.
        misspelt_sections = {diagnostic.keys[:-1] for diagnostic in diagnostics if diagnostic.is_unknown_key}
        issues += [
            ValidationIssue(diagnostic.keys, diagnostic.reason)
            for diagnostic in diagnostics
            if not (diagnostic.is_missing_key and diagnostic.keys[:-1] in misspelt_sections)
        ]
        removed = [_remove_option(content, get_option_keys(diagnostic.keys)) for diagnostic in diagnostics]
        if not any(removed) or len(issues) >= MAX_REPORTED_ISSUES:
            return None, issues


def get_option_keys(keys: Keys) -> Keys:
    """Return the keys of the option that contains the value at `keys`."""
    return keys[:3] if keys[:2] in SECTIONS and keys[2:3] != ("type",) else keys[:2]


def explain_unknown_key(keys: Keys) -> str:
    """Return why the last of `keys` is not accepted in its section."""
    name, siblings = str(keys[-1]), _get_option_owners(keys[:-1])
    if name in siblings:
        if keys[:2] in HELD_OUT_KEYS:
            return "cannot be combined with another way to select rows"
        kind = "cell" if keys[1] == "gates" else "head"
        return f"has no effect with this {kind}: it is an option of {' and '.join(siblings[name])}"
    for section in SECTIONS:
        if name in _get_option_owners(section):
            return f"is not an option here. It belongs under `{'.'.join(map(str, section))}`"
    return f"is not an option. {suggest_name(name, siblings)}"


def _get_option_owners(section: Keys) -> dict[str, list[str]]:
    """Return each option of `section`, with the names of the cells or heads that have it."""
    owners: dict[str, list[str]] = {}
    for alternative in schema.get_alternatives_at(section):
        properties = alternative.get("properties", {})
        for name in properties:
            owner = properties["type"]["const"] if "type" in properties else alternative["title"].lower()
            owners.setdefault(name, []).append(owner)
    return owners


def _diagnose_error(error: ErrorDetails, content: dict[str, Any]) -> _Diagnostic:
    keys: Keys = ()
    for key in error["loc"]:  # It also contains pydantic's names for the union members that it tried.
        if _has_key(_get_value(content, keys), key):
            keys += (key,)
    value = _get_value(content, keys)
    if error["type"] == "extra_forbidden":
        is_unknown = str(keys[-1]) not in _get_option_owners(keys[:-1])
        return _Diagnostic(keys, explain_unknown_key(keys), is_unknown_key=is_unknown)
    if isinstance(value, dict) and error["type"] in ("union_tag_invalid", "union_tag_not_found"):
        keys, value = (*keys, "type"), value.get("type")
    elif isinstance(value, dict) and error["type"] == "missing":
        if keys in HELD_OUT_KEYS:
            return _Diagnostic(keys, "must be a mapping with one key, `rows` or `groups`")
        return _Diagnostic((*keys, error["loc"][-1]), "is required", is_missing_key=True)
    alternatives = schema.get_alternatives_at(keys)
    matches = get_close_matches(value.lower(), schema.get_choices(alternatives), 1) if isinstance(value, str) else []
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    actual = "nothing" if value is None else repr(value)[:80]
    return _Diagnostic(keys, f"must be {schema.describe_alternatives(alternatives)}, but got {actual}.{hint}")


def _select_deepest(diagnostics: list[_Diagnostic]) -> list[_Diagnostic]:
    """Return the diagnostics with no other below them: the union member that matched deepest is the intended one."""
    ancestors = {diagnostic.keys[:depth] for diagnostic in diagnostics for depth in range(len(diagnostic.keys))}
    return [diagnostic for diagnostic in diagnostics if diagnostic.keys not in ancestors]


def _remove_option(content: dict[str, Any], keys: Keys) -> bool:
    """Return whether `content` had a value at `keys`."""
    section = _get_value(content, keys[:-1])
    if not isinstance(section, dict) or keys[-1] not in section:
        return False
    del section[keys[-1]]
    return True


def _get_value(content: Any, keys: Keys) -> Any:
    for key in keys:
        content = content[key] if _has_key(content, key) else None
    return content


def _has_key(content: Any, key: str | int) -> bool:
    if isinstance(content, list):
        return isinstance(key, int) and key < len(content)
    return isinstance(content, dict) and key in content
