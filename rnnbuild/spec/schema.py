"""The spec's JSON Schema, and descriptions of the values that it allows, for error messages and the manual."""

from functools import cache
from typing import Any

from rnnbuild.spec.spec import Spec
from rnnbuild.utils.options import Keys

Schema = dict[str, Any]


@cache
def get_json_schema() -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Spec.model_json_schema()


def get_alternatives(schema: Schema) -> list[Schema]:
    """Return the union members of `schema`, with references resolved."""
    if "$ref" in schema:
        return get_alternatives(get_json_schema()["$defs"][schema["$ref"].rpartition("/")[2]])
    choices = schema.get("anyOf") or schema.get("oneOf")
    return [alternative for choice in choices for alternative in get_alternatives(choice)] if choices else [schema]


def get_alternatives_at(keys: Keys) -> list[Schema]:
    alternatives = [get_json_schema()]
    for key in keys:
        if isinstance(key, int):
            children = [
                alternative.get("items") or alternative.get("prefixItems", [None])[0] for alternative in alternatives
            ]
        else:
            children = [
                alternative.get("properties", {}).get(key) or alternative.get("additionalProperties")
                for alternative in alternatives
            ]
        alternatives = [alternative for child in children if child for alternative in get_alternatives(child)]
    return alternatives


def get_choices(alternatives: list[Schema]) -> list[str]:
    return [
        choice
        for alternative in alternatives
        for choice in alternative.get("enum", [alternative["const"]] if "const" in alternative else [])
    ]


def describe_alternatives(alternatives: list[Schema]) -> str:
    phrases = [f"`{choice}`" for choice in get_choices(alternatives)]
    phrases += [
        _describe_type(alternative)
        for alternative in alternatives
        if not get_choices([alternative]) and alternative["type"] != "null"
    ]
    *others, last = dict.fromkeys(phrases)
    return f"{', '.join(others)} or {last}" if others else last


def _describe_type(alternative: Schema) -> str:
    match alternative["type"]:
        case "integer" | "number":
            bounds = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "to below"}
            limits = [
                f" {preposition} {alternative[bound]:.0f}"
                for bound, preposition in bounds.items()
                if bound in alternative
            ]
            return ("an integer" if alternative["type"] == "integer" else "a number") + "".join(limits)
        case "boolean":
            return "`true` or `false`"
        case "string":
            return alternative["title"] if "pattern" in alternative or "minLength" in alternative else "text"
        case "array":
            if "prefixItems" in alternative:
                return f"a list of {len(alternative['prefixItems'])} integers"
            return f"a list (each {describe_alternatives(get_alternatives(alternative['items']))})"
    return "a mapping"
