"""Recognises columns that identify a subject or a recording. As features they would let a model memorise the labels."""

import re

import numpy as np
import polars as pl

from rnnbuild.data.columns.numbers import is_numeric_column
from rnnbuild.data.series.ordering import MIN_RECORDING_ROWS
from rnnbuild.spec.data import get_name_key

SUBJECT_NAMES = (
    "subject", "user", "person", "participant", "volunteer", "patient", "recording", "rec", "session", "trial",
    "uuid", "serial", "serial number", "file", "filename", "file name",
)  # fmt: skip
# These can also name a measurement or a small category.
EQUIPMENT_NAMES = ("series", "sequence", "group", "device", "sensor", "station", "store", "unit", "run", "machine")
MIN_WORD_IDENTIFIERS = 5
MIN_ANONYMOUS_IDENTIFIERS = 8  # Distinct values, in a column whose name does not suggest an identifier.
MAX_SAMPLED_ROWS = 1000
# A column with such a name numbers the rows of one timestamp, and not series.
SUBDIVISION_NAME = (
    r"(h|hr|hour|min|minute|(milli|micro|m)?sec(ond)?|[mµun]s|milli|micro|period|slot|frame|tick|seq|step|sample|"
    r"index|counter)s?( of .*)?"
)
CALENDAR_NAME = r"(day|weekday|week|month|mnth|year)( of .*)?"
MIN_UNIQUE_FRACTION = 0.98
MIN_PERSISTENT_FRACTION = 0.6
MIN_CORRELATION_Z = 3.5  # In standard errors of the Fisher transformation.


def has_identifier_name(name: str) -> bool:
    """Return whether `name` is like `id`, `user_id`, `deviceId` or `subject`."""
    words = get_name_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", name)).replace("-", " ")
    noun = re.sub(r" ?(id|no|nr|num|number|name|index)$", "", words)
    return (
        words == "id"
        or words.endswith(" id")
        or words in SUBJECT_NAMES
        or noun in SUBJECT_NAMES
        or (noun != words and noun in EQUIPMENT_NAMES)
    )


def has_group_name(name: str) -> bool:
    """Return whether `name` is that of an identifier, or of equipment such as `sensor`."""
    return has_identifier_name(name) or get_name_key(name) in EQUIPMENT_NAMES


def is_identifier(values: pl.Series, targets: pl.Series | None, has_group: bool) -> bool:
    """Return whether a column of text values is an identifier.

    `targets` is the first target column, unless future rows are predicted. With `has_group`, the data is often
    sorted by a category, so contiguous values are weaker evidence.
    """
    is_numeric = is_numeric_column(values)
    if is_numeric and not _contains_integers(values):
        return False
    if has_identifier_name(values.name):
        return True
    if is_numeric and not has_group_name(values.name) and not _starts_with_blocks(values):
        return False  # The usual case, decided without a pass over all rows.
    block_starts = values.ne_missing(values.shift()).arg_true()
    block_values = values.gather(block_starts)
    value_count = block_values.n_unique()
    is_contiguous = value_count == len(block_starts) and 2 * value_count <= len(values)
    if has_group_name(values.name) and value_count > 1:
        is_cyclic = 2 * value_count <= len(values) and bool((values == values.shift(value_count)).all())
        has_structure = (is_contiguous or is_cyclic) and not has_group
        return has_structure or (value_count >= MIN_WORD_IDENTIFIERS and (is_contiguous or not is_numeric))
    if not is_numeric:
        is_numbered = block_values.str.contains(r"\d").all()
        min_count_with_group = MIN_ANONYMOUS_IDENTIFIERS * (1 if is_numbered else 3)
        return is_contiguous and value_count >= (min_count_with_group if has_group else MIN_WORD_IDENTIFIERS)
    if not is_contiguous or value_count < MIN_ANONYMOUS_IDENTIFIERS or targets is None:
        return False
    return _is_index_of_targets(block_values, block_starts, targets)


def is_anonymous_integer(values: pl.Series) -> bool:
    """Return whether only the layout of the values suggests an identifier, as it also does for a setpoint."""
    return not has_group_name(values.name) and is_numeric_column(values)


def is_serial_number(values: pl.Series) -> bool:
    """Return whether the distinct values count up by one, in order of first appearance."""
    return bool((values.unique(maintain_order=True).cast(pl.Float64, strict=False).diff() == 1).all())


def find_correlated_column(values: pl.Series, features: pl.DataFrame, targets: pl.Series) -> str | None:
    """Return a column of `features` whose mean follows the integers `values`, as none would follow an identifier."""
    numbers = values.cast(pl.Float64, strict=False)
    if features.is_empty() or (is_serial_number(values) and _has_trend(values, targets)):
        return None  # Subjects that are numbered class by class correlate with any feature that shows the class.
    features = features.select(pl.all().str.replace(",", ".", literal=True).cast(pl.Float64, strict=False))
    means = features.with_columns(numbers).group_by(values.name).mean()
    correlations = means.select(pl.corr(values.name, name).alias(name) for name in features.columns).row(0, named=True)
    threshold = np.tanh(MIN_CORRELATION_Z / np.sqrt(max(len(means) - 3, 1)))
    return next((name for name, value in correlations.items() if abs(value or 0) > threshold), None)


def find_series_keys(table: pl.DataFrame, times: pl.Series, recordings: pl.Series) -> list[str]:
    """Return the columns that distinguish parallel series: each value occurs once at a time, and again at the next.

    `recordings` identifies the rows that are already known to be separate.
    """
    timestamps = pl.DataFrame({"recording": recordings, "tick": times.rank("dense")})
    if timestamps.n_unique() > 0.9 * len(timestamps):
        return []

    def is_series_key(values: pl.Series) -> bool:
        is_numeric = is_numeric_column(values)
        if is_numeric and (not _contains_integers(values) or re.fullmatch(SUBDIVISION_NAME, get_name_key(values.name))):
            return False
        rows = timestamps.with_columns(value=values)
        if any(subset.n_unique() < MIN_UNIQUE_FRACTION * len(subset) for subset in (rows.head(MAX_SAMPLED_ROWS), rows)):
            return False
        tick_deltas = rows.sort("tick").select(pl.col("tick").diff().over("recording", "value")).to_series()
        return bool((tick_deltas == 1).sum() >= MIN_PERSISTENT_FRACTION * len(rows))

    return [values.name for values in table if is_series_key(values)]


def is_interleaved(values: pl.Series) -> bool:
    """Return whether the runs of equal values are too short, on average, to be recordings."""
    return bool(MIN_RECORDING_ROWS * values.ne_missing(values.shift()).sum() > len(values))


def is_identifier_when_sorted(values: pl.Series, targets: pl.Series, has_group: bool) -> bool:
    """Return `is_identifier` of the rows sorted by `values`, for series whose rows are interleaved."""
    order = values.arg_sort()
    return is_identifier(values.gather(order), targets.gather(order), has_group)


def determines_targets(values: pl.Series, targets: pl.Series) -> bool:
    """Return whether a column has many recurring values, each with one target that no trend or calendar explains."""
    if re.fullmatch(f"{SUBDIVISION_NAME}|{CALENDAR_NAME}", get_name_key(values.name)):
        return False
    rows = pl.DataFrame({"value": values, "target": targets})
    if any(subset.n_unique() > subset["value"].n_unique() for subset in (rows.head(MAX_SAMPLED_ROWS), rows)):
        return False
    if not max(MIN_ANONYMOUS_IDENTIFIERS, targets.n_unique() + 1) <= values.n_unique() <= len(values) / 2:
        return False
    return not (is_numeric_column(values) and _has_trend(values, targets))


def _has_trend(values: pl.Series, targets: pl.Series) -> bool:
    """Return whether each target's rows have one or two ranges of the integers `values`."""
    first_rows = values.arg_unique()
    by_value = targets.gather(first_rows).gather(values.gather(first_rows).cast(pl.Float64, strict=False).arg_sort())
    return len(by_value.rle()) <= 2 * by_value.n_unique()


def _contains_integers(values: pl.Series) -> bool:
    return bool(values.head(MAX_SAMPLED_ROWS).str.contains(r"^\d+(\.0)?$").all())


def _starts_with_blocks(values: pl.Series) -> bool:
    """Return whether, in the first rows, each distinct value is one run of several rows."""
    head = values.head(MAX_SAMPLED_ROWS)
    return head.n_unique() == len(head.rle()) <= len(head) / 2


def _is_index_of_targets(block_values: pl.Series, block_starts: pl.Series, targets: pl.Series) -> bool:
    """Return whether each integer has one target, and is a serial number or has no trend that a model could learn."""
    if not targets.ne_missing(targets.shift()).arg_true().is_in(block_starts.implode()).all():
        return False
    numbers = block_values.cast(pl.Float64, strict=False).to_numpy()
    return bool((np.diff(np.sort(numbers)) == 1).all()) or not _has_trend(block_values, targets.gather(block_starts))
