"""Parses columns of strings as numbers and booleans."""

from collections.abc import Mapping

import polars as pl

from rnnbuild.data.columns.frame import SEPARATOR, get_separator, reject_rows
from rnnbuild.data.conventions import Conventions

MISSING_VALUES = ["", "?", "-", "--", "na", "n/a", "#n/a", "nan", "-nan", "null", "none"]
MISSING_VALUES += ["inf", "-inf", "+inf", "infinity", "-infinity"]
TRUE_VALUES = ["1", "1.0", "1,0", "yes", "y", "true", "t"]
FALSE_VALUES = ["0", "0.0", "0,0", "no", "n", "false", "f"]
FLOAT32_LIMIT = 3e38
SAMPLE_VALUES = 2000
UNIT_ALTERNATIVES = r"| ?%| \p{L}| ?[\p{L}°][\p{L}°/²³]{1,4}"
MAX_UNIT_CATEGORIES = 20  # With this few distinct values, such as 5% and 10%, numbers with units are categories.
DIGIT_SPACING = "[ '\u2019\u00a0\u202f]"


def is_missing(values: pl.Series) -> pl.Series:
    """Return whether each string denotes a missing or non-finite number."""
    return values.str.to_lowercase().is_in(MISSING_VALUES)


def is_numeric_column(values: pl.Series) -> bool:
    """Return whether most values are numbers. Any other string among them is then an error, and not a category."""
    sample = _sample_values(values)
    if sample.cast(pl.Float64, strict=False).is_finite().fill_null(False).all():
        return True
    present = _normalize_numerals(sample.filter(~is_missing(sample)))
    units = UNIT_ALTERNATIVES if present.n_unique() > MAX_UNIT_CATEGORIES else ""
    is_number = present.str.contains(rf"^[-+]?[$€£¥]?[.,]?\d[\d.,]*([eE][-+]?\d+)?( ?€{units})?$")
    return 2 * is_number.sum() >= len(present)


def parse_numbers(
    frame: pl.DataFrame,
    columns: Mapping[str, str],
    decimal: str | None,
    dtype: type[pl.DataType] = pl.Float64,
    conventions: Conventions | None = None,
) -> pl.DataFrame:
    """Return `frame` with `columns` parsed. They map to their names for messages. A missing value becomes null.

    `conventions` supplies the decimal mark where the values prove none, and records the first mark that they prove.
    """
    if not columns:
        return frame
    conventions = conventions or Conventions()
    mark = decimal or _infer_decimal_mark([_sample_values(pl.concat(frame[column] for column in columns))])
    numbers, unparsed_rows = _cast_numbers(frame, columns, mark or ".", dtype)
    separator = get_separator(frame)
    may_group_by_points = not mark and _may_group_by_points(frame, columns, conventions)
    if not mark and (unparsed_rows or may_group_by_points):
        mark = _infer_decimal_mark([frame[column] for column in columns])
        # A file with another separator was saved in another way, so the stored mark says nothing about it.
        mark = mark or (conventions.decimal if separator == conventions.separator else None)
        if mark is None:
            _reject_ambiguous_marks(frame, columns, ".," if may_group_by_points else ",")
        elif mark == ",":
            numbers, unparsed_rows = _cast_numbers(frame, columns, mark, dtype)
    if mark and conventions.decimal is None:
        conventions.decimal, conventions.separator = mark, separator
    for column, rows in unparsed_rows.items():
        values = _parse_grouped_numbers(frame[rows], column, columns[column], mark or ".")
        numbers[column] = numbers[column].scatter(rows, pl.select(_cast_finite(pl.lit(values), dtype)).to_series())
    return frame.with_columns(numbers.values())


def parse_booleans(frame: pl.DataFrame, columns: Mapping[str, str]) -> pl.DataFrame:
    """Return `frame` with `columns` as 0 or 1. They map to their names for messages."""
    for column, name in columns.items():
        values = frame[column].str.to_lowercase()
        reason = f"column {name!r} contains {{value}}, which is not a boolean such as yes, no, 1 or 0."
        reject_rows(frame, ~values.is_in(TRUE_VALUES + FALSE_VALUES), column, reason)
        frame = frame.with_columns(values.is_in(TRUE_VALUES).cast(pl.Float64))
    return frame


def _cast_numbers(
    frame: pl.DataFrame, columns: Mapping[str, str], mark: str, dtype: type[pl.DataType]
) -> tuple[dict[str, pl.Series], dict[str, pl.Series]]:
    """Return the numbers that a cast can parse; and, for each column that has other values, their row indices."""
    strings = pl.col(list(columns))
    if mark == ",":  # A point must then make the cast fail.
        strings = strings.str.replace(".", "point", literal=True).str.replace(",", ".", literal=True)
    query = frame.lazy().select(_cast_finite(strings.cast(pl.Float64, strict=False), dtype))
    numbers = {values.name: values.rechunk() for values in query.collect(engine="streaming")}
    unparsed_rows = {}
    for column in (name for name, values in numbers.items() if values.has_nulls()):
        rows = numbers[column].is_null().arg_true()
        unparsed = frame[column].gather(rows)
        is_too_large = unparsed.cast(pl.Float64, strict=False).abs().fill_null(0) >= FLOAT32_LIMIT
        if len(rows := rows.filter(~is_missing(unparsed) & ~is_too_large)):
            unparsed_rows[column] = rows
    return numbers, unparsed_rows


def _parse_grouped_numbers(frame: pl.DataFrame, column: str, name: str, mark: str) -> pl.Series:
    """Return the numbers in `column`, which may have thousands separators. Raise RnnbuildError for other values."""
    thousands = "." if mark == "," else ","
    strings = _normalize_numerals(frame[column])
    ungrouped = strings.str.replace_all(thousands, "", literal=True)
    strings = ungrouped.zip_with(strings.str.contains(_get_grouped_pattern(thousands, mark)), strings)
    values = strings.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    reason = f"column {name!r} contains {{value}}, not a plain number with the decimal mark {mark!r}."
    reject_rows(frame, values.is_null() | strings.str.contains(thousands, literal=True), column, reason)
    return values


def _cast_finite(values: pl.Expr, dtype: type[pl.DataType]) -> pl.Expr:
    """Return `values` as `dtype`, with null for those that are not finite in float32."""
    return pl.when(values.abs() < FLOAT32_LIMIT).then(values).cast(dtype)


def _sample_values(values: pl.Series) -> pl.Series:
    return values.gather_every(len(values) // SAMPLE_VALUES + 1)


def _normalize_numerals(values: pl.Series) -> pl.Series:
    """Return `values` without spacing between digit groups, and with the ASCII minus sign."""
    return values.str.replace_all(rf"(\d){DIGIT_SPACING}(\d{{3}})", "${1}${2}").str.replace("\u2212", "-")


def _get_grouped_pattern(thousands: str, decimal: str) -> str:
    """Return the pattern of a number that has at least one `thousands` separator."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal}]\d*)?$"


def _may_group_by_points(frame: pl.DataFrame, columns: Mapping[str, str], conventions: Conventions) -> bool:
    """Return whether the points in `columns` may be thousands separators.

    `1.200` is often 1200 between semicolons, or in a column with `950`. Any `0.918` or `1.5` disproves that.
    """
    if SEPARATOR not in frame.columns:
        return False
    with_points = {column: frame[column].filter(frame[column].str.contains(".", literal=True)) for column in columns}
    with_points = {column: values for column, values in with_points.items() if len(values)}
    grouped_pattern = _get_grouped_pattern(".", ",")
    if not (with_points and all(values.str.contains(grouped_pattern).all() for values in with_points.values())):
        return False
    if get_separator(frame) == ";" or conventions.decimal == ",":
        return True
    return any(
        frame[column].str.contains(r"^\d{3}$").any() and frame[column].str.contains(r"^1\.").any()
        for column in with_points
    )


def _infer_decimal_mark(columns: list[pl.Series]) -> str | None:
    """Return the mark that more values prove to be the decimal one, or None. `1,234` proves nothing."""

    def count_proofs(mark: str, other_mark: str) -> int:
        fraction_pattern = rf"^[-+]?[\d{other_mark}]*[{mark}]\d+([eE][-+]?\d+)?$"
        grouped_pattern = _get_grouped_pattern(mark, other_mark)
        return sum(
            int((values.str.contains(fraction_pattern) & ~values.str.contains(grouped_pattern)).sum())
            for values in map(_normalize_numerals, columns)
        )

    comma_count, point_count = count_proofs(",", "."), count_proofs(".", ",")
    if comma_count > point_count:
        return ","
    return "." if point_count else None


def _reject_ambiguous_marks(frame: pl.DataFrame, columns: Mapping[str, str], marks: str) -> None:
    """Raise RnnbuildError if one of `marks` could be either a decimal mark or a thousands separator."""
    for column, name in columns.items():
        is_ambiguous = frame[column].str.contains(rf"^[-+]?\d+[{marks}]\d{{3}}$")
        reason = f"in column {name!r}, {{value}} can be read two ways. Set `data.decimal`."
        reject_rows(frame, is_ambiguous, column, reason)
