"""The `data` section."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from rnnbuild.utils.arrays import MAX_STEPS
from rnnbuild.utils.options import Count, Options, Rate, ValidationIssue

DURATION_UNITS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400}
DURATION = r"^(\d+\.?\d*) ?(ms|s|min|h|d)?$"
SPLITS = ("train", "validation", "test")

Format = Literal["table", "ts", "conll", "text", "labelled", "folders"]


def _reject_number(text: str) -> str:
    if not text or re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?%?", text):
        raise ValueError
    return text


def _reject_fraction(value: Any) -> Any:
    if "." in str(value):
        raise ValueError
    return value


Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
FilePath = Annotated[str, Field(title="a path", json_schema_extra={"minLength": 1}), AfterValidator(_reject_number)]
Files = FilePath | Annotated[list[FilePath], Field(min_length=1)]
Names = Annotated[list[str], Field(min_length=1)]


class RowRange(Options):
    rows: tuple[Count, Count]
    """The first and last row, counted from 1."""

    def find_issues(self) -> Iterator[ValidationIssue]:
        if self.rows[0] > self.rows[1]:
            yield ValidationIssue(("rows",), f"must be the first row and then the last, but got {list(self.rows)}")


class Groups(Options):
    groups: Names
    """Values of the `group` column, or names of files."""


HeldOut = Annotated[
    Rate | Annotated[Count, BeforeValidator(_reject_fraction)] | RowRange | Groups | Files | None,
    Field(union_mode="left_to_right"),
]


class Data(Options):
    """The data files and how to read them. Paths are relative to the spec."""

    train: Files
    """A path, a glob or a list of them. `.gz` files are read in place."""
    validation: HeldOut = 0.1
    """The data that selects the best epoch: files, a fraction of `train`, a number of rows from its end,
    `{rows: [first, last]}` or `{groups: [...]}`. With 0, the last epoch is kept."""
    test: HeldOut = None
    """The data for the final score, in the same forms as `validation`."""
    format: Format | None = None
    """By default, from the file's extension and the head."""
    encoding: str = "utf-8"
    """The files' text encoding. A byte order mark is ignored."""
    separator: (
        Annotated[str, Field(pattern=r"^([\t -~]|\\t|tab|space)$", title="one character, `tab` or `space`")] | None
    ) = None
    """The column separator. By default it is detected among comma, semicolon, tab, bar and space."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default it is inferred from the numbers."""
    columns: Names | None = None
    """The names of the columns of a file that has no header."""
    text: str | None = None
    """The text column of a table, or the token column of a `conll` file."""
    features: str | Names | None = None
    """The input columns of a series. By default all but time, group, row counters and, unless
    forecasting, the target. A column of words is a category."""
    target: str | Names | None = None
    """The column to predict, or a list of them. For `classify`, a list names binary label columns. By default
    the last column or `upos` in `conll`, and every column of numbers in a forecast."""
    labels: dict[str, str | None] | None = None
    """Renames or merges labels, or drops them with `null`. In a key, `*` matches any text."""
    tokens: Literal["words", "chars", "spaces", "wordpiece"] = "words"
    """How text is tokenized. With `words`, each Han character and punctuation mark is a token."""
    lowercase: bool | None = None
    """Ignore letter case. By default yes, except in a language model."""
    vocabulary: Annotated[int, Field(ge=4)] | None = None
    """The maximum vocabulary size, including special tokens. By default 30,000, or 4,000 word pieces."""
    min_count: Count | None = None
    """Tokens seen fewer times than this in training are unknown. By default 2 to classify or regress
    2,000 texts or more, and otherwise 1."""
    spelling: bool | None = None
    """Add features for each word's prefix, suffix and shape, which help with rare and unknown words.
    By default on to tag, and to classify or regress 2,000 texts or more unless `vocabulary` is set."""
    max_length: Steps | None = None
    """Truncate each text to this many tokens. Exports do the same."""
    group: str | None = None
    """The column that names a row's subject or recording. A group is never divided between splits.
    Without it, each file of a series is a group."""
    time: str | Names | None = None
    """The time column, or its components from the year down. Rows are sorted by it, and no window spans a gap."""
    time_format: str | None = None
    """The format of times, such as `%d/%m/%Y`. Required only if it is ambiguous."""
    max_gap: (
        Literal["auto", "none"] | Annotated[str, Field(pattern=DURATION, title="a duration such as `90 min`")] | None
    ) = None
    """The longest pause that does not split a series. By default `auto`: three intervals, or more if they are
    irregular, and a forecast reads across nights, weekends and holidays. With `none`, each row is the next step."""
    check_interval: bool | None = None
    """Reject held-out and new files that are sampled at another interval than the training data. By default on."""
    window: Steps | None = None
    """The number of steps in each example from a long series or corpus. Without it, a group is one example;
    forecasts and language models have a default."""
    stride: Steps | None = None
    """Steps from one window to the next. By default half a window; 1 in a forecast; a window when tagging."""
    missing: Literal["error", "previous", "drop"] = "error"
    """How a missing value is handled: raise an error, repeat the previous value for up to 5 rows, or drop the row."""

    def find_issues(self) -> Iterator[ValidationIssue]:
        try:
            "".encode(self.encoding)
        except LookupError, ValueError:
            yield ValidationIssue(("encoding",), f"must be an encoding such as latin-1, but got {self.encoding!r}")
        for name in ("columns", "features", "target", "time"):
            names = to_list(getattr(self, name))
            if len({get_name_key(column) for column in names}) < len(names):
                yield ValidationIssue((name,), f"names a column twice: {names}")
        if isinstance(self.validation, float) and isinstance(self.test, float) and self.validation + self.test >= 1:
            yield ValidationIssue(
                ("test",), f"({self.test}) and validation ({self.validation}) leave nothing to train on"
            )
        if self.time is None:
            yield from self.reject_ignored_options("without `time`", "time_format")

    @property
    def targets(self) -> list[str]:
        return to_list(self.target)

    def get_paths(self, split: str) -> list[str]:
        """Return the paths of `split`. The list is empty if the split is taken from the training files."""
        value = getattr(self, split)
        return to_list(value) if isinstance(value, str | list) else []


def parse_duration(duration: str) -> float:
    """Return a duration such as `90 min` in seconds. A number with no unit is returned as it is."""
    match = re.match(DURATION, duration)
    assert match
    return float(match[1]) * DURATION_UNITS[match[2] or "s"]


def get_name_key(name: str) -> str:
    """Return the key by which names match, regardless of letter case, spaces, underscores and invisible characters."""
    visible = name if name.isascii() else "".join(char for char in name if unicodedata.category(char) != "Cf")
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", visible)).strip().casefold()


def to_list(value: str | list[str] | None) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else value
