"""A delimited file's rows as a table: the names of its columns, and which rows are not data."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

import polars as pl

from rnnbuild.data.columns.frame import LINE, SEPARATOR, add_warning, escape_column_name, strip_text
from rnnbuild.data.readers.csv_dialect import SAMPLE_CHARACTERS, SEPARATORS, Dialect, find_dialect
from rnnbuild.data.readers.csv_rows import RowBlock, split_rows
from rnnbuild.data.readers.file_io import read_text
from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.spec.data import Data, get_name_key, to_list
from rnnbuild.utils.memory import require_memory

NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
MAX_COLUMNS = 10_000
BYTES_PER_ROW, BYTES_PER_FIELD = 40, 18  # At the peak of loading a dataset.
SURPLUS = " surplus"


class MissingHeaderError(RnnbuildError):
    def __init__(self, location: str, width: int) -> None:
        super().__init__(f"{location}: the first row contains numbers, not names. Name the columns in `data.columns`.")
        self.width = width


def read_delimited(path: Path, data: Data) -> pl.DataFrame:
    return parse_delimited(read_text(path, data.encoding), path, data)


def parse_delimited(text: str, path: Path, data: Data) -> pl.DataFrame:
    roles = (data.text, data.features, data.target, data.group, data.time)
    role_names = [name for option in roles for name in to_list(option)]
    # Without a header, sentences would be mistaken for space-separated columns.
    separators = to_list(data.separator) or [
        separator for separator in SEPARATORS if separator != " " or not (data.columns and data.text)
    ]
    if (dialect := find_dialect(text, separators, [] if data.columns else role_names)) is None:
        return pl.DataFrame()
    _require_table_memory(text, dialect.separator, path)
    blocks = split_rows(text, dialect.separator, dialect.first_line, path)
    del text
    if (first_block := next(blocks, None)) is None or first_block.texts.is_empty():
        return pl.DataFrame()
    header = _read_header(first_block, data, role_names, f"{path}:{dialect.first_line}")

    tables, warnings = [], []
    if dialect.title_rows:
        warnings.append(
            f"{path}:{dialect.first_line}: the table starts here, and the lines above it are treated as a title."
        )
    for rows in chain([first_block], blocks):
        tables.append(_drop_header_rows(_split_fields(rows, list(header), dialect, path), header, dialect.first_line))
        warnings += islice(_warn_about_merged_rows(tables[-1].drop(LINE), rows, dialect, path), 1)
    # A column at a time, which frees its blocks.
    frame = pl.DataFrame(
        [pl.concat([table.drop_in_place(name) for table in tables], rechunk=True) for name in tables[0].columns]
    )
    frame = _drop_blank_columns(frame, header, data, dialect, path)
    frame = frame.with_columns(pl.lit(dialect.separator, pl.Categorical).alias(SEPARATOR))
    return add_warning(frame, " ".join(warnings[:2]))


def _require_table_memory(text: str, separator: str, path: Path) -> None:
    """Polars aborts the process when an allocation fails, so the need is estimated first, from the file's start."""
    sample = text[:SAMPLE_CHARACTERS]
    scale, line_count = len(text) / len(sample), sample.count("\n")
    field_count = len(sample.split()) if separator == " " else line_count + sample.count(separator)
    require_memory(
        scale * (BYTES_PER_ROW * line_count + BYTES_PER_FIELD * field_count),
        f"{path}, which has {len(text) / 2**20:,.0f} MiB and about {scale * line_count:,.0f} rows,",
        "Use fewer rows or columns, or a machine with more memory.",
    )


def _drop_blank_columns(
    frame: pl.DataFrame, header: dict[str, str], data: Data, dialect: Dialect, path: Path
) -> pl.DataFrame:
    """Return `frame` without the empty columns of trailing separators. Rare values after the text are its overflow."""
    unnamed = {name: frame[name] != "" for name, value in header.items() if not value}
    *others, last = header
    after_text = data.text and others and get_name_key(others[-1]) == get_name_key(data.text)
    if after_text and last in unnamed and 0 < 2 * unnamed[last].sum() < len(frame):
        raise _create_field_count_error(
            f"{path}:{frame[LINE].filter(unnamed[last])[0]}", len(header), len(others), dialect
        )
    return frame.drop(name for name, has_value in unnamed.items() if not has_value.any())


def _read_header(rows: RowBlock, data: Data, role_names: list[str], location: str) -> dict[str, str]:
    """Return each column's name, mapped to its text in a header row."""
    first_row = [value.strip() for value in rows.texts[0].split(rows.separator)]
    if len(first_row) > MAX_COLUMNS:
        raise RnnbuildError(
            f"{location}: this row has {len(first_row):,} fields, and the limit is {MAX_COLUMNS:,} columns."
        )
    keys, inputs = (set(map(get_name_key, names)) for names in (first_row, to_list(data.text or data.features)))
    uses_explicit_names = data.columns and not (
        keys <= set(map(get_name_key, data.columns)) or (inputs and inputs <= keys)
    )
    names = (
        _get_explicit_names(first_row, data, location)
        if uses_explicit_names
        else _get_header_names(first_row, role_names, location)
    )
    names = [*map(escape_column_name, names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RnnbuildError(f"{location}: the header names {format_list(repeated)} more than once.")
    return dict(zip(names, names if uses_explicit_names else first_row, strict=True))


def _split_fields(rows: RowBlock, names: list[str], dialect: Dialect, path: Path) -> pl.DataFrame:
    table = rows.to_frame([*names, SURPLUS]).with_columns(strip_text(pl.col(names))).collect(engine="streaming")
    if (surplus := table.drop_in_place(SURPLUS)).count():
        for index in (surplus.str.strip_chars(f" \t{rows.separator}") != "").arg_true():
            field_count = len(names) + 1 + surplus[index].count(rows.separator)
            raise _create_field_count_error(f"{path}:{rows.lines[index]}", field_count, len(names), dialect)
    return table


def _create_field_count_error(location: str, field_count: int, column_count: int, dialect: Dialect) -> RnnbuildError:
    return RnnbuildError(
        f"{location}: this row has {field_count} fields, but the table has {column_count} columns. "
        f"A field that contains {dialect.separator!r} must be quoted."
    )


def _warn_about_merged_rows(values: pl.DataFrame, rows: RowBlock, dialect: Dialect, path: Path) -> Iterator[str]:
    """Yield a warning for each multiline field whose lines resemble rows."""
    if rows.multiline_indices:
        firsts, lasts = (set(values.to_series(side)) for side in (0, -1))
        for index in rows.multiline_indices:
            ends = [line.split(dialect.separator) for line in rows.texts[index].split("\n")]
            breaks = [(a[-1] in lasts and len(a) > 1) or (b[0] in firsts and len(b) > 1) for a, b in pairwise(ends)]
            if all(breaks) or values.width == 1:
                yield f"{path}:{rows.lines[index]}: quotes make one field of {len(ends)} lines that look like rows."


def _get_explicit_names(first_row: list[str], data: Data, location: str) -> list[str]:
    names = data.columns or []
    width = len(first_row) - (first_row[-1] == "" and len(first_row) > len(names))
    if width == len(names) - len(data.targets):
        names = [name for name in names if name not in data.targets]  # A file without labels.
    if width != len(names):
        raise RnnbuildError(f"{location}: this row has {width} fields, but `data.columns` names {len(names)}.")
    return names


def _get_header_names(first_row: list[str], role_names: list[str], location: str) -> list[str]:
    if all(re.fullmatch(NUMBER, value) for value in first_row if value) and not set(first_row) & set(role_names):
        raise MissingHeaderError(location, len(first_row))
    return [name or f"column_{index}" for index, name in enumerate(first_row, 1)]


def _drop_header_rows(table: pl.DataFrame, header: dict[str, str], first_line: int) -> pl.DataFrame:
    """Return the data rows. Concatenated files repeat their header, but in a single column that could be a value."""
    header_indices = pl.int_range(len(table), eager=True) if len(header) > 1 else (table[LINE] == first_line).arg_true()
    for name, value in header.items():
        values = table[name] if len(header_indices) == len(table) else table[name].gather(header_indices)
        header_indices = header_indices.filter(values.str.contains(rf"(?i)^{pl.escape_regex(value)}$"))
    return (
        table.filter(~pl.col(LINE).is_in(table[LINE].gather(header_indices).implode()))
        if len(header_indices)
        else table
    )
