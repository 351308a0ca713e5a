"""Converts pandas and Polars DataFrames to the table that a file reader returns, so that both take one path."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from rnnbuild.data import readers
from rnnbuild.data.columns.frame import FILE, LINE
from rnnbuild.data.columns.matching import find_columns
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples
from rnnbuild.data.prediction.tables import encode_tables
from rnnbuild.data.readers.table import convert_to_text, drop_empty_rows, resolve_column
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.spec.data import Data, to_list

SOURCE_PREFIX = "Series "  # With a DataFrame's number, this stands for a file name.


def reset_named_index(series: Any) -> Any:
    """Return a pandas DataFrame with its named index levels, often the time and the group, as columns."""
    if not (hasattr(series, "columns") and hasattr(series, "reset_index")):
        return series
    levels = [name for name in series.index.names if isinstance(name, str) and name not in series.columns]
    return series.reset_index(levels) if levels else series


def get_column_names(series: Any) -> list[str]:
    """Return the column names that are strings. An array has none."""
    return [name for name in getattr(series, "columns", ()) if isinstance(name, str)]


def encode_dataframes(
    frames: dict[int, Any], column_names: list[str], spec: Spec, encoding: Encoding, warnings: list[str]
) -> Examples:
    """Return the examples of `frames`, which all have `column_names` and are keyed by their input numbers.

    A DataFrame with no time column is assumed to be in order, and one with no group column to be one series.
    """
    absent_roles = {
        role: None
        for role in ("time", "group")
        if not all(find_columns(column_names, name) for name in to_list(getattr(spec.data, role)))
    }
    spec = spec.override(data=absent_roles | {"format": "table"})
    first_source = f"{SOURCE_PREFIX}{next(iter(frames))}"
    tables = [_build_table(frames, column_names, spec.data, first_source)]
    examples = encode_tables(tables, first_source, spec, encoding, warnings, keep_short=True, with_file_origin=True)

    origins = dict(examples.origins)
    sources = pl.Series(origins.pop("file"), dtype=pl.String)
    origins["series"] = sources.str.strip_prefix(SOURCE_PREFIX).cast(pl.Int64).to_numpy()
    if (groups := origins.pop("group", None)) is not None and spec.data.group:
        group_names = pl.Series(groups, dtype=pl.String).str.replace(rf"^{SOURCE_PREFIX}\d+: ", "")
        origins = {"group": group_names.to_numpy()} | origins
    return replace(examples, origins=origins)


def _build_table(frames: dict[int, Any], column_names: list[str], data: Data, first_source: str) -> pl.DataFrame:
    """Return one table of strings, in which each DataFrame is a file."""
    used_names = (*to_list(data.features), *to_list(data.time), *to_list(data.group))
    columns = list(dict.fromkeys(resolve_column(column_names, name, first_source) for name in used_names))
    selected = [_convert_to_polars(frame, columns) for frame in frames.values()]
    sources = pl.Series(FILE, [f"{SOURCE_PREFIX}{input_number}" for input_number in frames], pl.Categorical)
    row_counts = [len(frame) for frame in selected]
    if 0 in row_counts:
        raise RnnbuildError(f"{sources[row_counts.index(0)]} has no rows.")

    by_schema = (pl.concat(batch) for _, batch in groupby(selected, lambda frame: frame.dtypes))
    table = pl.concat(convert_to_text(frame, data) for frame in by_schema)
    table = table.with_columns(sources.gather(np.repeat(np.arange(len(sources)), row_counts)))
    table = drop_empty_rows(table.with_columns((pl.int_range(pl.len()).over(FILE) + 1).alias(LINE)), data)
    if data.group:  # The prefix keeps equal groups of two inputs apart.
        group = resolve_column(column_names, data.group, first_source)
        prefixed = pl.when(pl.col(group) != "").then(pl.format("{}: {}", FILE, group)).otherwise(pl.lit(""))
        table = table.with_columns(prefixed.alias(group))
    return readers.add_source_columns(table, first_source)


def _convert_to_polars(frame: Any, columns: list[str]) -> pl.DataFrame:
    """Return `columns` of `frame`. They are converted singly, since `pl.from_pandas` requires pyarrow."""
    if isinstance(frame, pl.DataFrame):
        return frame[columns]
    converted = {}
    for name in columns:
        if (values := np.asarray(frame[name])).ndim != 1:
            raise RnnbuildError(f"A DataFrame has several columns named {name!r}.")
        if values.dtype.kind in "Mm":
            values = values.astype(f"{values.dtype.kind}8[us]")
        elif values.dtype.kind not in "biuf":
            values = np.where(frame[name].isna(), "", values.astype(str))
        converted[name] = pl.Series(values, nan_to_null=True)
    return pl.DataFrame(converted)
