"""A spec as dictionaries, lists and strings, with the source location of each key.

Every scalar is kept as text, and the option's type decides what it means. So `no` and `010` stay
text where text is expected, and `1e-3` is a number.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.options import Keys, ValidationIssue

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # Counted with aliases expanded.
MAX_NESTING = 16
ORIGIN_COMMENT = "# If this file has moved, its paths are first tried relative to where it was written: "
# By the character at which the parser failed.
SYNTAX_HINTS = {"\t": " Indent with spaces, not tabs.", "*": " Quote a value that starts with `*`."}


class SourceLocation(NamedTuple):
    source: str  # A file name, or `--set`.
    line: int  # 0 if there is none.


@dataclass
class Document:
    name: str
    content: Any = None
    lines: dict[Keys, int] = field(default_factory=dict)
    overridden: set[Keys] = field(default_factory=set)
    duplicate_key_issues: list[ValidationIssue] = field(default_factory=list)
    origin: Path | None = None  # The directory in which rnnbuild wrote the file.
    _value_count: int = 0

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> Self:
        document = cls("spec")
        document.content = document._convert_value(options, depth=0)
        return document

    def locate_key(self, keys: Keys) -> SourceLocation:
        """Return the location of a key, or of its nearest ancestor if it is absent."""
        for end in range(len(keys), 0, -1):
            if keys[:end] in self.lines:
                return SourceLocation(self.name, self.lines[keys[:end]])
            if keys[:end] in self.overridden:
                return SourceLocation("--set", 0)
        return SourceLocation(self.name, min(self.lines.values(), default=0))

    def override(self, assignment: str) -> None:
        """Apply one `dotted.key=value`."""
        dotted_key, equals, text = assignment.partition("=")
        if not (equals and dotted_key.strip()):
            raise RnnbuildError(f"--set requires KEY=VALUE, such as train.epochs=5, but got {assignment!r}.")
        keys = tuple(dotted_key.strip().split("."))
        self._count_value(len(keys))
        section = self.content
        for depth, key in enumerate(keys[:-1], 1):
            if key not in section:
                self.overridden.add(keys[:depth])
            if not isinstance(current := section.get(key), dict):
                short_form = {"head": "type", "embedding": "size"}.get(key)
                section[key] = {short_form: current} if short_form and current else {}
                if key == "head":
                    section[key].setdefault("type", "classify")
            section = section[key]
        # Only a value that starts like YAML is parsed as YAML, so that `,` and `%d/%m` need no quotes.
        is_yaml = text.strip().lower() in ("", "null", "~") or text.lstrip()[0] in "[{'\""
        section[keys[-1]] = parse(text, f"--set {dotted_key}").content if is_yaml else text.strip()
        self.lines = {line_keys: line for line_keys, line in self.lines.items() if line_keys[: len(keys)] != keys}
        self.overridden.add(keys)

    def _count_value(self, depth: int) -> None:
        self._value_count += 1
        if self._value_count > MAX_VALUES or depth > MAX_NESTING:
            raise RnnbuildError(f"{self.name} has over {MAX_VALUES:,} values or {MAX_NESTING} levels of nesting.")

    def _convert_value(self, value: Any, depth: int) -> Any:
        self._count_value(depth)
        if isinstance(value, Mapping):
            return {str(key): self._convert_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._convert_value(item, depth + 1) for item in value]
        return None if value is None else str(value)

    def _convert_node(self, node: yaml.Node, keys: Keys) -> Any:
        self._count_value(len(keys))
        if isinstance(node, yaml.SequenceNode):
            self.lines |= {(*keys, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._convert_node(item, (*keys, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise RnnbuildError(f"{self.name}:{line}: a key must be a string.")
            child_keys = (*keys, key.value)
            if key.value in mapping:
                self.duplicate_key_issues.append(
                    ValidationIssue(child_keys, f"appears twice, on lines {self.lines[child_keys]} and {line}")
                )
            self.lines[child_keys] = line
            mapping[key.value] = self._convert_node(value, child_keys)
        return mapping


def read_document(path: Path) -> Document:
    if not path.is_file():
        raise RnnbuildError(f"There is no spec {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise RnnbuildError(f"{path} is over 1 MiB, too large for a spec. For data, run `rnnbuild init`.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise RnnbuildError(f"{path} is not in UTF-8. Save it with that encoding.") from None
    document = parse(text, str(path))
    for line in text.split("\n"):
        if line.startswith(ORIGIN_COMMENT):
            document.origin = Path(str(parse(line.removeprefix(ORIGIN_COMMENT), str(path)).content))
    return document


def parse(text: str, name: str) -> Document:
    document = Document(name)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        characters = [
            text[position.index : position.index + 1]
            for position in (error.problem_mark, error.context_mark)
            if position
        ]
        hint = next((SYNTAX_HINTS[character] for character in characters if character in SYNTAX_HINTS), "")
        raise RnnbuildError(f"{name}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}.{hint}") from None
    except RecursionError:
        raise RnnbuildError(f"{name} has over {MAX_NESTING} levels of nesting.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two are from escapes such as \U7FFFFFFF.
        raise RnnbuildError(f"{name}: not valid YAML: {error}") from None
    document.content = None if root is None else document._convert_node(root, ())
    return document


def format_document(content: Mapping[str, Any], directory: Path) -> str:
    """Return the YAML text of a spec that has absolute paths and will be saved in `directory`."""
    return f"{ORIGIN_COMMENT}{format_value(str(directory))}\n{_dump_yaml(content, flow_style=False)}"


def format_value(value: Any) -> str:
    """Return `value` as one line of YAML, from which every string is read back unchanged."""
    return _dump_yaml([value], flow_style=True).removesuffix("\n")[1:-1]


def _dump_yaml(content: Any, flow_style: bool) -> str:
    return yaml.dump(
        content, Dumper=_Dumper, default_flow_style=flow_style, allow_unicode=True, width=sys.maxsize, sort_keys=False
    )


class _Dumper(yaml.SafeDumper):
    def choose_scalar_style(self) -> str:
        """Only double quotes allow escapes. In other styles PyYAML writes U+0085 as it is, and reads it as a space."""
        return super().choose_scalar_style() if self.event.value.isprintable() else '"'  # type: ignore[union-attr]

    def ignore_aliases(self, data: Any) -> bool:
        return True
