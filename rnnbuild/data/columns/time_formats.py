"""The time syntax that the Polars parser and the exported `run.py` share. It is copied into the latter."""

from collections.abc import Collection

FIELD_SECONDS = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
TIME_FIELDS = ("year", "month", *FIELD_SECONDS)

# These patterns are valid in both `re` and Polars. The first has a group for each of `TIME_FIELDS`.
COMPACT_TIME = r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?([01]\d|2[0-3])?([0-5]\d)?([0-5]\d)?"
WEEKDAY_PREFIX = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*"
ORDINAL_NUMBER = r"(\d)(st|nd|rd|th)\b"
DATE_PUNCTUATION = r"[-/., 年月日]+"


def match_time_fields(column_names: Collection[str], first_field: str) -> tuple[str, ...]:
    """Return the time field that each column is named after, or else the fields from `first_field` down."""
    fields_by_prefix = {name[:3]: name for name in TIME_FIELDS}
    prefixes = [name.lower()[:3] for name in column_names]
    if all(prefix in fields_by_prefix for prefix in prefixes):
        return tuple(fields_by_prefix[prefix] for prefix in prefixes)
    return TIME_FIELDS[TIME_FIELDS.index(first_field) :]


def get_clock_period(max_seconds: float) -> int:
    """Return the seconds after which times with no date wrap. If the first field nears 60, it is the minutes."""
    return FIELD_SECONDS["hour"] * (60 if max_seconds > 2 * FIELD_SECONDS["day"] else 24)
