"""The value of a 16-bit sensor count. Only the user knows it, so the C has no default."""

import math
from collections.abc import Sequence

import numpy as np

from rnnbuild.compiler.backends.c.interface import Count
from rnnbuild.compiler.ir import ColumnInfo
from rnnbuild.data.encoding import Column
from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.spec.data import get_name_key
from rnnbuild.spec.edge import Edge
from rnnbuild.utils.arrays import Array

type Features = Sequence[Column | ColumnInfo]

COUNT_RANGE = np.iinfo(np.int16)
MAX_ROUNDING_ERROR = 0.1  # The RMS error of rows as counts, in training standard deviations.
CATEGORY_COUNT = Count(0.0, 1.0)  # The count of a category is its index.


def get_stated_counts(features: Features, edge: Edge) -> list[Count] | None:
    """Return each feature's count according to `edge`, or None if it has no `input_scale`."""
    if edge.input_scale is None:
        return None
    names = [feature.name for feature in features if feature.categories is None]
    if not names:
        raise RnnbuildError("`edge.input_scale` has no effect on a model with no numeric features.")
    sizes = _map_to_columns("input_scale", edge.input_scale, names)
    zeros = _map_to_columns("input_offset", edge.input_offset or 0.0, names)
    if missing := [name for name in names if name not in sizes]:
        raise RnnbuildError(f"`edge.input_scale` has no value for {format_list(missing)}.")
    counts = {name: Count(zeros.get(name, 0.0), sizes[name]) for name in names}
    return [counts.get(feature.name, CATEGORY_COUNT) for feature in features]


def make_test_counts(features: Features, rows: Array) -> list[Count]:
    """Return the finest counts that cover `rows`. They verify the arithmetic where no scale is specified."""
    counts = []
    for feature, values in zip(features, rows.astype(np.float64).T, strict=True):
        half_range = max(np.ptp(values) / 2, feature.scale)
        size = 2.0 ** math.ceil(math.log2(half_range / COUNT_RANGE.max))
        midpoint = feature.offset + float(values.min() + values.max()) / 2
        counts.append(Count(midpoint, size) if feature.categories is None else CATEGORY_COUNT)
    return counts


def convert_to_counts(rows: Array, features: Features, counts: list[Count]) -> Array:
    """Return the nearest counts to `rows`, from which each column's offset has been subtracted."""
    zeros, sizes = get_zeros_and_sizes(features, counts)
    return np.clip(np.rint((rows - zeros) / sizes), COUNT_RANGE.min, COUNT_RANGE.max).astype(np.int16)


def get_zeros_and_sizes(features: Features, counts: list[Count]) -> tuple[Array, Array]:
    """Return both as arrays, with each column's offset subtracted from its zero."""
    zeros, sizes = np.array(counts).T
    return zeros - [feature.offset for feature in features], sizes


def require_representable(rows: Array, features: Features, counts: list[Count]) -> None:
    """Raise if a sensor with these `counts` could not have produced `rows`."""
    zeros, sizes = get_zeros_and_sizes(features, counts)
    rounded = zeros + convert_to_counts(rows, features, counts) * sizes
    errors = np.sqrt(np.mean(np.square(rounded - rows), axis=0))
    for feature, count, values, error in zip(features, counts, rows.astype(np.float64).T, errors, strict=True):
        if not error <= MAX_ROUNDING_ERROR * feature.scale:
            raise RnnbuildError(
                f"Column {feature.name!r} ranges from {feature.offset + values.min():.9g} to "
                f"{feature.offset + values.max():.9g}, which 16-bit counts cannot represent with `edge.input_scale` "
                f"{count.size:g} and `edge.input_offset` {count.zero:g}. The scale is the value of one count."
            )


def _map_to_columns(key: str, value: float | dict[str, float], names: list[str]) -> dict[str, float]:
    """Return the option `edge.<key>` by exact column name. A single number applies to all `names`."""
    if not isinstance(value, dict):
        return dict.fromkeys(names, value)
    by_key = {get_name_key(name): name for name in names} | {name: name for name in names}
    if unknown := [name for name in value if name not in by_key and get_name_key(name) not in by_key]:
        raise RnnbuildError(
            f"`edge.{key}` names {format_list(unknown)}, but the numeric features are {format_list(names)}."
        )
    return {by_key.get(name) or by_key[get_name_key(name)]: number for name, number in value.items()}
