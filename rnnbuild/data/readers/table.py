"""CSV, TSV, Parquet and JSON Lines. Every value is read as a string, and typed later."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import FILE, LINE, SOURCE_ROW, escape_column_name, get_user_columns, strip_text
from rnnbuild.data.columns.matching import find_columns
from rnnbuild.data.readers.csv_table import read_delimited
from rnnbuild.data.readers.file_io import read_bytes, read_numbered_lines
from rnnbuild.errors import RnnbuildError, format_list, suggest_name
from rnnbuild.spec.data import Data
from rnnbuild.spec.files import JSON_SUFFIXES, get_suffix


def read_table(path: Path, data: Data) -> pl.DataFrame:
    reader = {".parquet": _read_parquet} | dict.fromkeys(JSON_SUFFIXES, _read_json_lines)
    frame = reader.get(get_suffix(path), read_delimited)(path, data)
    return drop_empty_rows(frame, data) if get_user_columns(frame) else pl.DataFrame()


def drop_empty_rows(frame: pl.DataFrame, data: Data) -> pl.DataFrame:
    """Return the rows that have a value, and empty `frame` if any has none. A text keeps its row number."""
    if data.text:
        numbers = pl.int_range(1, pl.len() + 1)
        frame = frame.with_columns((numbers.over(FILE) if FILE in frame.columns else numbers).alias(SOURCE_ROW))
    has_value = frame.select(pl.any_horizontal(pl.col(pl.String) != "")).to_series()
    if has_value.all():
        return frame
    return pl.DataFrame([frame.drop_in_place(name).filter(has_value) for name in frame.columns])


def resolve_column(columns: Sequence[str], name: str, source: str) -> str:
    """Return the column that matches `name`."""
    if len(matches := find_columns(columns, name)) > 1:
        raise RnnbuildError(f"{source}: {name!r} could be any of the columns {format_list(matches)}.")
    if not matches:
        raise RnnbuildError(f"{source} has no column {name!r}. {suggest_name(name, columns)}")
    return matches[0]


def select_columns(frame: pl.DataFrame, columns: Mapping[str, str]) -> pl.DataFrame:
    """Return a table with a column for each key of `columns`: the one that matches the key's value."""
    present = set(frame.columns)
    source_names = (
        name if name in present else resolve_column(get_user_columns(frame), name, frame[FILE][0])
        for name in columns.values()
    )
    return pl.DataFrame({new: frame[name] for new, name in zip(columns, source_names, strict=True)})


def _read_parquet(path: Path, data: Data) -> pl.DataFrame:
    try:
        frame = pl.read_parquet(read_bytes(path))
    except pl.exceptions.PolarsError as error:
        raise RnnbuildError(f"{path} is not a Parquet file: {error}") from None
    scalar_columns = {
        escape_column_name(column.name.strip()): column
        for column in frame
        if not column.dtype.is_nested() and column.dtype != pl.Binary
    }
    return convert_to_text(pl.DataFrame(scalar_columns), data).with_columns(
        pl.Series(LINE, np.arange(1, len(frame) + 1))
    )


def convert_to_text(frame: pl.DataFrame, data: Data) -> pl.DataFrame:
    """Return typed columns as the text that a delimited file with the spec's decimal mark would have."""
    frame = frame.with_columns(pl.col(pl.Duration).dt.total_nanoseconds() / 1e9)
    fractional = pl.selectors.float() | pl.selectors.decimal()
    try:
        if data.decimal == ",":
            frame = frame.with_columns(fractional.cast(pl.String).str.replace(".", ",", literal=True))
        return frame.select(strip_text(pl.all()))
    except pl.exceptions.PolarsError:
        raise RnnbuildError(
            f"A column must contain numbers, text or times, but the types are {frame.dtypes}."
        ) from None


def _read_json_lines(path: Path, data: Data) -> pl.DataFrame:
    def format_fraction(number: str) -> str:
        return number.replace(".", data.decimal or ".")

    rows = []
    for number, line in read_numbered_lines(path, data.encoding):
        if line.strip():
            try:
                row = json.loads(line, parse_int=str, parse_float=format_fraction, parse_constant=str)
                values = {
                    escape_column_name(name.strip()): value if isinstance(value, str | None) else json.dumps(value)
                    for name, value in row.items()
                }
                "".join(filter(None, [*values, *values.values()])).encode()
            except UnicodeEncodeError:
                raise RnnbuildError(
                    f"{path}:{number}: this line has an unpaired surrogate, as in a truncated emoji."
                ) from None
            except ValueError, AttributeError, RecursionError:
                raise RnnbuildError(f"{path}:{number}: this line is not a JSON object.") from None
            rows.append({LINE: number} | values)
    names = {name: pl.String for row in rows for name in row}
    return pl.DataFrame(rows, names | {LINE: pl.Int64}).with_columns(strip_text(pl.col(pl.String)))
