"""Parses time columns for the exported `run.py`, into which this module is copied. It needs only NumPy."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from rnnbuild.data.columns.time_formats import (
    COMPACT_TIME,
    DATE_PUNCTUATION,
    FIELD_SECONDS,
    ORDINAL_NUMBER,
    TIME_FIELDS,
    WEEKDAY_PREFIX,
    get_clock_period,
    match_time_fields,
)

TIME_OF_DAY = re.compile(
    r"(?:^|[ T_]+)(\d\d?)(?=:| ?[ap]\.?m)(?::(\d\d(?:\.\d+)?)(?::(\d\d(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt|[a-z]{2,3}t)?(?:([-+])(\d\d?):?(\d\d)?)?$",
    re.IGNORECASE,
)


def parse_times(columns: dict[str, list[str]], time_format: str | None, date_order: str | None) -> Any:
    """Return seconds, or a numeric column's own unit, as `rnnbuild predict` does. Raise ValueError otherwise."""
    numeric_columns = {}
    for name, values in columns.items():
        with suppress(ValueError):
            numeric_columns[name] = np.array(values, np.float64)
    if time_format:
        with suppress(ValueError):
            rows = zip(*columns.values(), strict=True)
            return np.array([_to_epoch_seconds(datetime.strptime(" ".join(row), time_format)) for row in rows])
    if text_columns := [values for name, values in columns.items() if name not in numeric_columns]:
        seconds = _parse_text_times([" ".join(row) for row in zip(*text_columns, strict=True)], date_order)
        return seconds + _combine_time_fields(_assign_time_fields(numeric_columns, "hour"))
    if len(numeric_columns) > 1:
        return _combine_time_fields(_assign_time_fields(numeric_columns, "year"))
    (values,) = columns.values()
    matches = [match for value in values if (match := re.fullmatch(COMPACT_TIME, value))]
    if len(matches) < len(values):
        return next(iter(numeric_columns.values()))
    fields = zip(TIME_FIELDS, zip(*(match.groups() for match in matches), strict=True), strict=True)
    return _combine_time_fields({name: np.array(digits, np.float64) for name, digits in fields if all(digits)})


def _to_epoch_seconds(time: datetime) -> float:
    """Return the seconds since 1970. A time with no zone is in UTC."""
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _parse_text_times(values: list[str], date_order: str | None) -> Any:
    """Return the seconds of ISO times, of times of day, or of dates in `date_order`."""
    with suppress(ValueError):
        return np.array([_to_epoch_seconds(datetime.fromisoformat(value)) for value in values])
    if all(TIME_OF_DAY.match(value) for value in values):
        seconds = np.array([_parse_time_of_day(value) for value in values])
        return np.unwrap(seconds, period=get_clock_period(seconds.max()))
    dates = [TIME_OF_DAY.sub("", value) for value in values]
    midnights = {date: _parse_date(date, date_order) for date in set(dates)}
    return np.array([midnights[date] + _parse_time_of_day(value) for date, value in zip(dates, values, strict=True)])


def _parse_date(date: str, date_order: str | None) -> float:
    """Return the seconds from 1970 to the start of a date or a quarter."""
    if quarter := re.fullmatch(r"(?i)(\d{4})?[-/ ]?Q([1-4])[-/ ]?(\d{4})?", date):
        return _to_epoch_seconds(datetime(int(quarter[1] or quarter[3] or 0), 3 * int(quarter[2]) - 2, 1))
    date = re.sub(ORDINAL_NUMBER, r"\1", re.sub(WEEKDAY_PREFIX, "", date), flags=re.IGNORECASE)
    date = re.sub(DATE_PUNCTUATION, " ", date).strip()
    order = date_order or "%Y %m %d"
    with suppress(ValueError):
        return _to_epoch_seconds(datetime.strptime(date, order))
    return _to_epoch_seconds(datetime.strptime(date, order.replace("%B", "%b")))


def _parse_time_of_day(value: str) -> float:
    """Return the seconds from the date's midnight in UTC, or 0 if `value` is only a date."""
    if not (match := TIME_OF_DAY.search(value)):
        return 0
    hours, minutes, seconds, meridiem, sign, zone_hours, zone_minutes = match.groups("0")
    hour = int(hours)
    if meridiem != "0":
        hour = hour % 12 + (12 if meridiem in "pP" else 0)
    zone = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
    return (hour * 60 + float(minutes) - zone) * 60 + float(seconds.replace(",", "."))


def _assign_time_fields(columns: dict[str, Any], first_field: str) -> dict[str, Any]:
    """Return the values of `columns` by time field."""
    return dict(zip(match_time_fields(columns, first_field), columns.values(), strict=False))


def _combine_time_fields(fields: dict[str, Any]) -> Any:
    """Return the seconds that the time fields add up to."""
    seconds = sum(fields.get(name, 0) * unit for name, unit in FIELD_SECONDS.items())
    if "year" not in fields and "month" not in fields:
        return seconds
    months = np.asarray((fields.get("year", 2000) - 1970) * 12 + fields.get("month", 1) - 1, np.int64)
    return seconds + months.astype("datetime64[M]").astype("datetime64[s]").astype(np.int64)
