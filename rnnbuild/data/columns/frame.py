"""The columns that rnnbuild adds to a table. No header starts with a space, so their names cannot collide."""

import numpy as np
import polars as pl

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.arrays import Array

FILE = " file"
LINE = " line"
ROW = " row"  # Numbers a file's data rows, or its cases, from 1.
SOURCE_ROW = " source row"  # In a table of texts, as ROW but with empty rows counted.
INSERTED = " inserted"  # Marks a row that was interpolated.
CASE = " case"  # Identifies the rows of one sentence or recording, where the format has those.
TEXT = " text"
GROUP = " group"
TIME = " time"
SEQUENCE = " sequence"  # Identifies consecutive rows: an example, or a range that windows lie in.
SEPARATOR = " separator"
WARNING = " note"  # A reader's warning about the file.

# The column names of formats that have no header.
TEXT_NAME = "text"
LABEL_NAME = "label"


def get_target_column(name: str) -> str:
    """Return the internal column name of the target `name`, which may also be a feature."""
    return f" target {name}"


def escape_column_name(name: str) -> str:
    """Return a name that Polars does not parse as a pattern. Matching of names ignores the added underscore."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return f"{name}_" if is_pattern else name


def strip_text(values: pl.Expr) -> pl.Expr:
    """Return `values` as strings without surrounding whitespace. Null becomes the empty string."""
    return values.cast(pl.String).fill_null("").str.strip_chars()


def get_user_columns(frame: pl.DataFrame) -> list[str]:
    """Return the names of the columns that came from the file."""
    return [name for name in frame.columns if not name.startswith(" ")]


def get_run_ids(values: pl.Series) -> Array:
    """Return, for each value, the index of its run of equal values."""
    return values.rle_id().to_numpy().astype(np.int64)


def get_separator(frame: pl.DataFrame) -> str | None:
    """Return the field separator of the frame's first file, or None if that is not a delimited file."""
    return frame[SEPARATOR][0] if SEPARATOR in frame.columns else None


def add_warning(frame: pl.DataFrame, warning: str) -> pl.DataFrame:
    """Return `frame` with `warning` appended to the warnings about its file."""
    earlier_warnings = frame[WARNING].head(1) if WARNING in frame.columns else ()
    message = " ".join([*earlier_warnings, warning]).strip()
    message = message.encode(errors="backslashreplace").decode()  # A path can contain surrogates.
    return frame.with_columns(pl.lit(message, pl.Categorical).alias(WARNING))


def reject_rows(frame: pl.DataFrame, is_invalid: pl.Series | pl.Expr, column: str, reason: str) -> None:
    """Raise RnnbuildError at the first invalid row, if any. `{value}` in `reason` becomes its value in `column`."""
    if isinstance(is_invalid, pl.Series) and not is_invalid.any():
        return  # Filtering costs time for each column, and a wide table is checked once for each.
    if len(rows := frame.filter(is_invalid)):
        value = repr(rows[column][0])[:80]
        suffix = f" ({len(rows) - 1:,} more rows have this error.)" if len(rows) > 1 else ""
        raise RnnbuildError(f"{rows[FILE][0]}:{rows[LINE][0]}: {reason.replace('{value}', value)}{suffix}")
