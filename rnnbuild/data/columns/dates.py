"""Parses dates and times of day whose format the spec does not state."""

import re

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import reject_rows
from rnnbuild.data.columns.numbers import is_numeric_column
from rnnbuild.data.columns.time_formats import DATE_PUNCTUATION, ORDINAL_NUMBER, WEEKDAY_PREFIX, get_clock_period
from rnnbuild.data.conventions import Conventions, is_newest_first
from rnnbuild.spec.data import Data

# Dates are parsed with their punctuation replaced by spaces.
DATE_ORDERS = (
    "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%d %B %Y", "%B %d %Y", "%d %B %y",
    "%Y %B %d", "%Y %m", "%m %Y", "%B %Y", "%B %y",
)  # fmt: skip
MERIDIEM = r"[APap]\.?[Mm]\.?"
TIME_OF_DAY = (
    r"(?: +|[Tt_:]|(?-u:\b))(?:(?<meridiem_prefix>[上下]午) ?)?(?<hours>\d\d?)"
    r"(?::(?<minutes>\d\d(?:\.\d+)?)(?::(?<seconds>\d\d(?:[.,]\d+|:\d{3})?))?"
    rf" ?(?<meridiem>{MERIDIEM})?| ?(?<hour_meridiem>{MERIDIEM}))"
    r" ?(?i:z|utc|gmt|[a-z]{2,3}t)?(?:(?<sign>[-+])(?<zone_hours>\d\d?):?(?<zone_minutes>\d\d)?(?: [A-Z]{3,4})?)?"
    r"(?<year> \d{4})?$"
).replace(r"\d", "[0-9]")  # Digits of other scripts cannot be cast.
# Uncommon formats, and their replacements in a common one.
REWRITES = {
    r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)": "$1-$2-$3 $4:$5:$6",
    r"^(\d+[-./]\d+[-./]\d+)[ T_](\d\d?)[-.](\d\d)[-.](\d\d)": "$1 $2:$3:$4",
    r"^(\d+[-./]\d+[-./]\d+)[ T_](\d\d?)[-.](\d\d)$": "$1 $2:$3",
    r"^[Qq]([1-4])[-/ ]?(\d{4})$": "$2 Q$1",
    **{rf"^(\d{{4}})[-/ ]?[Qq]{quarter + 1}$": f"$1-{3 * quarter + 1:02}" for quarter in range(4)},
}
SAMPLE_VALUES = 20
MIN_YEAR = 1000  # A short year is never parsed as one of four digits.


def is_datetime_column(values: pl.Series) -> bool:
    """Return whether most of the first values are dates, or times of day."""
    sample = values.head(SAMPLE_VALUES)
    if not re.search(r"\d", "".join(sample)) or is_numeric_column(sample.str.replace_all(r"\.(\d+)\.", "-$1-")):
        return False
    dates, times_of_day = _split_date_and_time(sample)
    is_time_only = times_of_day.is_not_null() & (dates == "") & sample.str.contains(":")
    if 2 * is_time_only.sum() > len(sample):
        return True
    return any(2 * midnights.null_count() <= len(midnights) for midnights in _parse_in_all_orders(dates).values())


def parse_datetimes(frame: pl.DataFrame, column: str, name: str, data: Data, conventions: Conventions) -> pl.Series:
    """Return seconds, or null where a value is not a time. `name` is the column's, for messages.

    `conventions` supplies the date order where several fit, and records the first order that is the only one to fit.
    """
    dates, times_of_day = _split_date_and_time(frame[column])
    by_order = dict(sorted(_parse_in_all_orders(dates).items(), key=lambda item: item[1].null_count()))
    if not by_order:
        return _unwrap_times_of_day(pl.select(pl.when(dates == "").then(times_of_day)).to_series())
    complete = [order for order, midnights in by_order.items() if not midnights.has_nulls()] or [next(iter(by_order))]
    monotonic = [
        order for order in complete if by_order[order].is_sorted() or by_order[order].is_sorted(descending=True)
    ]
    orders = monotonic or complete
    if conventions.date_order in orders:
        orders = [conventions.date_order]
    best, *alternatives = (by_order[order] for order in orders)
    for alternative in alternatives:
        # Within one day the order makes no difference, unless a group's files are to be sorted.
        differs = alternative != best if data.group else alternative - alternative[0] != best - best[0]
        reason = f"in column {name!r}, {{value}} could be read as two dates. Set `data.time_format`."
        reject_rows(frame, (alternative != best) & differs.any(), column, reason)
    if not alternatives and not best.has_nulls():
        conventions.date_order = conventions.date_order or orders[0]
    return best + times_of_day.fill_null(0)


def _split_date_and_time(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return each value's date, with spaces for its punctuation; and its seconds since midnight, or null."""
    rewritten = pl.first()
    if values.head(SAMPLE_VALUES).str.contains("|".join(REWRITES)).any():
        for pattern, replacement in REWRITES.items():
            rewritten = rewritten.str.replace(pattern, replacement)
    parsed = (
        values.to_frame()
        .lazy()
        .select(rewritten.alias("date"))
        .select(pl.first().str.replace(TIME_OF_DAY, "$year"), pl.first().str.extract_groups(TIME_OF_DAY).alias("time"))
        .unnest("time")
        .select("date", _build_seconds_expression())
        .collect(engine="streaming")
    )
    runs = parsed["date"].rle().struct.unnest()  # A log has few distinct dates.
    dates = runs["value"].str.replace(WEEKDAY_PREFIX, "").str.replace(ORDINAL_NUMBER, "$1")
    dates = dates.str.replace_all(DATE_PUNCTUATION, " ").str.strip_chars()
    return dates.gather(parsed["date"].rle_id()), parsed.to_series(1).rechunk()


def _build_seconds_expression() -> pl.Expr:
    """Return an expression for the seconds since the date's midnight in UTC, from the groups of `TIME_OF_DAY`."""

    def parse_group(name: str) -> pl.Expr:
        return pl.col(name).str.replace("[,:]", ".").cast(pl.Float64)

    meridiem = pl.coalesce("meridiem", "hour_meridiem", "meridiem_prefix")
    hours = parse_group("hours")
    hours = pl.when(meridiem.is_null()).then(hours).otherwise(hours % 12 + 12 * meridiem.str.contains("[Pp下]"))
    zone_sign = 1 - 2 * (pl.col("sign") == "-")
    zone_minutes = (parse_group("zone_hours") * 60 + parse_group("zone_minutes").fill_null(0)) * zone_sign
    minutes = hours * 60 + parse_group("minutes").fill_null(0) - zone_minutes.fill_null(0)
    return minutes * 60 + parse_group("seconds").fill_null(0)


def _parse_in_all_orders(dates: pl.Series) -> dict[str, pl.Series]:
    """Return the dates as seconds since 1970, for each of `DATE_ORDERS` that parses the first one."""
    attempts = (pl.first().str.to_date(order, strict=False).alias(order) for order in DATE_ORDERS)
    first_years = dates.head(1).to_frame().select(attempts).select(pl.all().dt.year())
    by_order = {}
    for order, year in first_years.row(0, named=True).items():
        if year and year >= MIN_YEAR:
            days = dates.str.to_date(order, strict=False)
            days = _resolve_centuries(days) if "%y" in order else days
            by_order[order] = pl.select(pl.when(days.dt.year() >= MIN_YEAR).then(days.dt.epoch("s"))).to_series()
    # A space in a format also matches none, so `2001 01` would fit "%d %m %y" too.
    exact = {order: midnights for order, midnights in by_order.items() if order.count(" ") == dates[0].count(" ")}
    return exact or by_order


def _resolve_centuries(days: pl.Series) -> pl.Series:
    """Return dates with two-digit years in the centuries that minimise their range, so that 69 precedes 70."""
    years = days.dt.year().drop_nulls().unique().sort().to_numpy()
    if len(years) < 2 or np.diff(years).max() <= 100 - np.ptp(years):
        return days
    is_late = days.dt.year() > years[np.diff(years).argmax()]
    return days.dt.offset_by("-100y").zip_with(is_late, days)


def _unwrap_times_of_day(seconds: pl.Series) -> pl.Series:
    """Return times that have no date, made continuous where they wrap at midnight or at the hour."""
    valid_seconds = seconds.drop_nulls().to_numpy()
    period = get_clock_period(valid_seconds.max(initial=0))
    direction = -1 if is_newest_first(np.unwrap(valid_seconds, period=period)) else 1
    wrap_counts = (direction * seconds.diff() < -period / 2).fill_null(False).cum_sum().cast(pl.Int64)
    return seconds + wrap_counts * direction * period
