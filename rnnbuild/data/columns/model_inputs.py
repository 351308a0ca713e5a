"""Converts typed columns to the model's float32 inputs, and reports values that the model cannot use."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from rnnbuild.data.columns.matching import CategoryMatcher
from rnnbuild.data.encoding import UNKNOWN_CATEGORY, Column, Encoding
from rnnbuild.errors import format_list
from rnnbuild.utils.arrays import Array


def encode_column(values: pl.Series, column: Column) -> Array:
    """Return `values` in float32: category indices, or numbers less the column's offset."""
    if column.categories is not None:
        matcher = CategoryMatcher(column.categories)
        indices = {value: index for value in values.unique() if (index := matcher.find_index(value)) is not None}
        values = values.replace_strict(indices, default=UNKNOWN_CATEGORY, return_dtype=pl.Int32)
    elif column.offset:
        values = values.cast(pl.Float64) - column.offset
    return values.cast(pl.Float32).to_numpy()


def encode_features(records: pl.DataFrame, encoding: Encoding) -> Array:
    """Return [records, features]: the model's input for each record."""
    return np.stack([encode_column(records[column.name], column) for column in encoding.features], axis=1)


def describe_unseen_categories(values: pl.Series, column: Column) -> Iterator[str]:
    """Yield a warning if some of `values` are not categories of `column`."""
    matcher = CategoryMatcher(column.categories or [])
    if unseen := sorted(value for value in values.unique() if matcher.find_index(value) is None):
        yield f"Training never saw {format_list(unseen, 5)} in column {column.name!r}, so it is read as no category."


def describe_changed_constants(inputs: Array, encoding: Encoding) -> Iterator[str]:
    """Yield a warning for each column that was constant in training, and has other values in `inputs`."""
    for index, column in enumerate(encoding.features):
        if not column.constant or column.categories:
            continue
        is_changed = inputs[:, index] != np.float32(column.mean)
        if is_changed.any():
            yield (
                f"Column {column.name!r} was always {column.mean:g} in training, so the model ignores it, "
                f"but here it has other values, such as {inputs[is_changed.argmax(), index]:g}."
            )
