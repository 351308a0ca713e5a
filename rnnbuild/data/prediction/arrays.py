"""Converts arrays and nested lists, whose columns are the model's features in order, to examples."""

from typing import Any

import numpy as np
import polars as pl

from rnnbuild.data.columns.model_inputs import describe_changed_constants, describe_unseen_categories, encode_column
from rnnbuild.data.encoding import UNKNOWN_CATEGORY, Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.series.windows import split_into_windows
from rnnbuild.data.spec_queries import predicts_future_rows
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.utils.arrays import Array


def encode_arrays(arrays: dict[int, Any], spec: Spec, encoding: Encoding, warnings: list[str]) -> Examples:
    """Return the examples of `arrays`, which are keyed by their input numbers."""
    sequences = [_parse_array(array, input_number, encoding, warnings) for input_number, array in arrays.items()]
    inputs = Ragged.from_sequences(sequences, np.float32)
    warnings += describe_changed_constants(inputs.values, encoding)
    if predicts_future_rows(spec) or inputs.lengths.max() <= (spec.data.window or np.inf):
        return Examples(inputs)
    windows = split_into_windows(inputs, spec, keep_short=True)
    array_indices = np.searchsorted(inputs.starts, windows.starts, side="right") - 1
    first_rows = windows.starts - inputs.starts[array_indices] + 1
    rows = np.stack([first_rows, first_rows + windows.lengths - 1], axis=1)
    return Examples(windows, origins={"rows": rows, "series": np.array(list(arrays))[array_indices]})


def _parse_array(series: Any, input_number: int, encoding: Encoding, warnings: list[str]) -> Array:
    """Return the model's input for rows of features, in which a category is its name or its index."""
    columns = encoding.features
    table = series if isinstance(series, np.ndarray) and series.dtype.kind != "U" else np.array(series, dtype=object)
    table = table[:, None] if table.ndim == 1 and len(columns) == 1 else table
    if table.ndim != 2 or table.shape[1] != len(columns) or not len(table):
        raise RnnbuildError(
            f"Series {input_number} must have a row for each step and the columns "
            f"{[column.name for column in columns]}, but has the shape {table.shape}."
        )
    try:
        if table.dtype == object:
            pairs = zip(table.T, columns, strict=True)
            table = np.stack([_encode_category_names(values, column, warnings) for values, column in pairs], axis=1)
        if any(column.offset for column in columns):
            table = table.astype(np.float64) - [column.offset for column in columns]
        table = table.astype(np.float32)
    except ValueError, TypeError, pl.exceptions.PolarsError:
        raise RnnbuildError(f"Series {input_number} contains a value that is not a number.") from None
    for step, index in np.argwhere(~np.isfinite(table)):
        raise RnnbuildError(f"Series {input_number} has no finite value at step {step + 1} of {columns[index].name!r}.")
    for index, column in enumerate(columns):
        if column.categories and not np.isin(table[:, index], range(UNKNOWN_CATEGORY, column.width)).all():
            raise RnnbuildError(
                f"In series {input_number}, column {column.name!r} must contain the names of categories as strings, "
                f"or their indices from {UNKNOWN_CATEGORY} to {column.width - 1}."
            )
    return table


def _encode_category_names(values: Array, column: Column, warnings: list[str]) -> Array:
    """Return the category indices of `values` if they are names. Otherwise return `values`."""
    if not (column.categories and isinstance(values[0], str)):
        return values
    names = pl.Series(values.tolist())
    warnings += describe_unseen_categories(names, column)
    return encode_column(names, column)
