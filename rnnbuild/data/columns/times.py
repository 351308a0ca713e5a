"""Parses a table's time columns as timestamps that can be sorted and subtracted."""

import re

import polars as pl

from rnnbuild.data.columns.dates import is_datetime_column, parse_datetimes
from rnnbuild.data.columns.frame import reject_rows
from rnnbuild.data.columns.numbers import is_numeric_column, parse_numbers
from rnnbuild.data.columns.time_formats import COMPACT_TIME, FIELD_SECONDS, TIME_FIELDS, match_time_fields
from rnnbuild.data.conventions import Conventions
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data

ISO_DATE = r"\d{4}-\d\d-\d\d"
ANCHORED_COMPACT_TIME = rf"(?-u)^{COMPACT_TIME}$"


def parse_timestamps(
    frame: pl.DataFrame, columns: dict[str, str], data: Data, conventions: Conventions | None = None
) -> pl.Series:
    """Return seconds, or a numeric column's own unit. `columns` maps each to its name for messages."""
    conventions = conventions or Conventions()
    main_column = next(iter(columns))
    datetime_columns = [column for column in columns if is_datetime_column(frame[column])]
    if data.time_format or datetime_columns:
        # A date and a time of day may be two columns.
        text_columns = {
            column: name
            for column, name in columns.items()
            if data.time_format or column in datetime_columns or not is_numeric_column(frame[column])
        }
        main_column = next(iter(text_columns))
        frame = _join_columns(frame, text_columns)
        seconds = _parse_text_times(frame, main_column, columns[main_column], data, conventions)
        if numeric_columns := {column: name for column, name in columns.items() if column not in text_columns}:
            seconds += _combine_fields(_parse_fields(frame, numeric_columns, data, "hour"))
    elif len(columns) > 1:
        seconds = _combine_fields(_parse_fields(frame, columns, data, "year"))
    elif _is_compact_time_column(frame[main_column]):
        groups = frame[main_column].str.extract_groups(ANCHORED_COMPACT_TIME).struct.unnest().cast(pl.Float64)
        fields = zip(TIME_FIELDS, groups, strict=True)
        seconds = _combine_fields({field: values for field, values in fields if not values.has_nulls()})
    elif is_numeric_column(frame[main_column]):
        seconds = parse_numbers(frame, columns, data.decimal, conventions=conventions)[main_column]
    else:
        seconds = pl.Series([None] * len(frame), dtype=pl.Float64)
    reason = f"column {columns[main_column]!r} contains {{value}}, which is not a time. See `data.time_format`."
    reject_rows(frame, seconds.is_null(), main_column, reason)
    return seconds


def _is_compact_time_column(values: pl.Series) -> bool:
    """Return whether all values are like `20240131`. The first is tested alone, since it usually decides."""
    return all(subset.str.contains(ANCHORED_COMPACT_TIME).all() for subset in (values.head(1), values))


def _join_columns(frame: pl.DataFrame, columns: dict[str, str]) -> pl.DataFrame:
    """Return `frame` with the first of `columns` replaced by all of them, joined with spaces."""
    first_column, *other_columns = columns
    if not other_columns:
        return frame
    for column in other_columns:
        reason = f"column {columns[column]!r}, which is part of the time, is empty."
        reject_rows(frame, frame[column] == "", column, reason)
    return frame.with_columns(pl.concat_str(list(columns), separator=" ").alias(first_column))


def _parse_text_times(frame: pl.DataFrame, column: str, name: str, data: Data, conventions: Conventions) -> pl.Series:
    """Return seconds, or null where a value is not a time, by `data.time_format` or else by an inferred format."""
    if data.time_format:
        seconds = _parse_with_format(frame[column], data.time_format)
        # The date columns of a DataFrame or a Parquet file arrive in ISO form, whatever the training files used.
        if seconds.count() or not re.match(ISO_DATE, frame[column][0]):
            return seconds
    return parse_datetimes(frame, column, name, data, conventions)


def _parse_with_format(values: pl.Series, time_format: str) -> pl.Series:
    """Return seconds since 1970. `time_format` is Python's: Polars differs in fractions and in requiring minutes."""
    if "%H" in time_format and "%M" not in time_format:
        values, time_format = values + " 00", time_format + " %M"
    try:
        return values.str.to_datetime(time_format.replace(".%f", "%.f"), strict=False).dt.epoch("us") / 1e6
    except pl.exceptions.PolarsError as error:
        raise RnnbuildError(f"`data.time_format` {time_format!r} cannot be used: {error}") from None


def _parse_fields(frame: pl.DataFrame, columns: dict[str, str], data: Data, first_field: str) -> dict[str, pl.Series]:
    """Return the numbers of each of `columns`, by the time field that `match_time_fields` assigns to it."""
    numbers = parse_numbers(frame, columns, data.decimal)
    fields = match_time_fields(columns.values(), first_field)
    for (column, name), field in zip(columns.items(), fields, strict=False):
        if field in ("month", "day") and "month" in fields:
            is_invalid = ~numbers[column].is_between(1, 12 if field == "month" else 31)
            reject_rows(frame, is_invalid, column, f"column {name!r} is read as the {field}, but contains {{value}}.")
    return {field: numbers[column] for field, column in zip(fields, columns, strict=False)}


def _combine_fields(fields: dict[str, pl.Series]) -> pl.Series:
    """Return the seconds that the time fields add up to."""
    seconds = next(iter(fields.values())) * 0
    if "year" in fields or "month" in fields:
        year, month = fields.get("year", seconds + 2000), fields.get("month", seconds + 1)
        seconds += pl.select(pl.date(pl.lit(year.clip(1, 9999)), pl.lit(month), 1).dt.epoch("s")).to_series()
    for field, unit in FIELD_SECONDS.items():
        seconds += fields.get(field, 0) * unit
    return seconds
