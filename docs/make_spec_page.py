"""Writes `spec.md` from the typed spec: `python docs/make_spec_page.py`."""

import json
from pathlib import Path

from rnnbuild.spec.heads import HEAD_OPTIONS
from rnnbuild.spec.schema import describe_alternatives, get_alternatives, get_json_schema

INTRODUCTION = """\
# The spec

<!-- Written by make_spec_page.py. Change the options' docstrings, not this file. -->

A spec is a YAML file, or a dict, with the sections `data`, `model`, `train`, `edge` and `tune`. Only `data.train` is
always required. A run's `spec.yaml` shows the value that every default resolved to.

- An unknown or repeated key, a wrong type, and an option that has no effect are errors. All are
  reported at once, with their lines.
- The option's type decides how a value is read: `no`, `on` and `010` stay text where text is
  expected, and `1e-3` is a number.
- `--set model.gates.peephole=true` overrides one option. A path set in this way is relative to the spec too.
- For completion in an editor, run `rnnbuild schema > spec.schema.json` and start the spec with
  `# yaml-language-server: $schema=spec.schema.json`.
- A spec is limited to 1 MiB and 100,000 values, with aliases expanded. A model is limited to 500 million weights.
"""
# Each heading's group of options, and the group whose options it has but does not repeat.
SECTIONS = {
    "## `data`": ("Data", None),
    "## `model`": ("ModelOptions", None),
    "### `model.gates`, for every cell": ("Gates", None),
    **{f"### `model.gates` of `{cell.lower()}`": (cell, "Gates") for cell in ("Rnn", "Gru", "Lstm")},
    "### `model.embedding` as a mapping": ("Vectors", None),
    **{f"### `model.head` of type `{name}`": (options.__name__, None) for name, options in HEAD_OPTIONS.items()},
    "## `train`": ("Train", None),
    "## `edge`": ("Edge", None),
    "## A range in [`tune`](tuning.md)": ("Range", None),
}


def render_page() -> str:
    groups, lines = get_json_schema()["$defs"], [INTRODUCTION]
    for heading, (name, inherited) in SECTIONS.items():
        lines += [
            heading,
            "",
            groups[name]["description"],
            "",
            "| Key | Values | Default | Meaning |",
            "|---|---|---|---|",
        ]
        for key, option in groups[name]["properties"].items():
            if key != "type" and not (inherited and key in groups[inherited]["properties"]):
                default = option.get("default")
                shown = "" if default in (None, {}, []) else f"`{json.dumps(default).strip(chr(34))}`"
                meaning = " ".join(option["description"].split())
                lines.append(f"| `{key}` | {describe_alternatives(get_alternatives(option))} | {shown} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("spec.md").write_text(render_page(), "utf-8")
