"""Infers which columns are the time, the group, the features and the target, where the spec does not say."""

import re
from itertools import takewhile

import polars as pl

from rnnbuild.data.columns.dates import is_datetime_column
from rnnbuild.data.columns.frame import FILE, LINE, get_user_columns
from rnnbuild.data.columns.identifiers import (
    determines_targets,
    find_correlated_column,
    find_series_keys,
    has_group_name,
    is_anonymous_integer,
    is_identifier,
    is_identifier_when_sorted,
    is_interleaved,
    is_serial_number,
)
from rnnbuild.data.columns.matching import find_columns
from rnnbuild.data.columns.numbers import is_numeric_column
from rnnbuild.data.columns.time_formats import TIME_FIELDS
from rnnbuild.data.columns.times import parse_timestamps
from rnnbuild.data.readers.table import select_columns
from rnnbuild.data.spec_queries import get_target_names, predicts_future_rows
from rnnbuild.data.splits import MIN_GROUPS
from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.spec import Spec
from rnnbuild.spec.data import get_name_key, to_list

TIME_NAMES = ("time", "timestamp", "time stamp", "datetime", "date")
TIME_WITH_UNIT = rf"({'|'.join(TIME_NAMES)}) ?[(\[]?([mµun]?s|secs?|seconds|millis|milliseconds)[)\]]?"
COUNTER_NAMES = ("id", "index", "no", "row", "column 1", "unnamed: 0", "step", "t", "n", "sample")
COUNTER_SAMPLE_ROWS = 1000
TIMESTAMP_SAMPLE_ROWS = 1_000_000
MIN_EPOCH_SECONDS = 1e8
TIMING_OPTIONS = ("max_gap", "check_interval")

# The value of an option that names columns.
Role = str | list[str] | None


def assign_roles(spec: Spec, tables: list[pl.DataFrame], warnings: list[str]) -> Spec:
    """Return the spec with its `time`, `group`, `features` and `target` named, from all the training tables."""
    if spec.format == "conll":
        return _assign_conll_roles(spec, tables[0])
    if spec.reads_text:
        return spec

    data, table, target_names = spec.data, _combine_tables(tables), get_target_names(spec)
    columns = get_user_columns(table)

    def exclude_roles(candidates: list[str], *roles: Role) -> list[str]:
        assigned = {column for role in roles for name in to_list(role) for column in find_columns(columns, name)}
        return [column for column in candidates if column not in assigned]

    time, group = data.time, data.group
    if time is None and spec.format != "ts":
        time = find_time_columns(table.select(exclude_roles(columns, data.features, group, target_names)))
    if time is None and (ignored := [name for name in TIMING_OPTIONS if getattr(data, name) is not None]):
        raise RnnbuildError(f"`data.{ignored[0]}` has no effect without a time column. Name one in `data.time`.")
    features, target = to_list(data.features), data.target
    times = _parse_repeated_times(table, time, spec)
    keys = _find_series_keys(table, exclude_roles(columns, time, group, target_names), times, group)
    if not features:
        candidates = [column for column in exclude_roles(columns, time, group) if _may_be_feature(table[column])]
        identifiers, group = _find_identifiers(table, exclude_roles(candidates, target_names), keys, spec)
        features = [column for column in candidates if column not in identifiers]
        if identifiers:
            warning = f"The identifiers {format_list(identifiers)} are not features, unless `data.features` lists them."
            warnings.append(warning if group == data.group else f"{warning} {group!r} is the group.")
        if keys and group != data.group:
            keys = _find_series_keys(table, keys, times, group)
    if interleaved := [name for name in keys if is_interleaved(table[name])]:
        raise RnnbuildError(
            f"{table[FILE][0]} has a row for each value of {interleaved[0]!r} at each time, so a window would mix "
            "several series. Name that column in `data.group`, or set `data.max_gap` to none to read every row as "
            "the next step."
        )
    if predicts_future_rows(spec):
        target = target or _find_numeric_targets(table, features)
        # The past of every target is a feature, spelled as in `target`.
        spellings = {get_name_key(name): name for name in to_list(target)}
        features = [spellings.get(get_name_key(name), name) for name in (*features, *to_list(target))]
        features = list(dict.fromkeys(features))
    elif not (features := to_list(data.features) or exclude_roles(features, target_names)):
        raise RnnbuildError(f"{table[FILE][0]} has no column left to use as input. Name them in `data.features`.")
    roles = {"features": features, "time": time, "group": group, "target": target}
    return spec.override(data={role: names for role, names in roles.items() if names})


def find_time_columns(table: pl.DataFrame) -> Role:
    """Return the column, or the columns, that contain each row's time. Return None if there are none."""
    numeric = {get_name_key(column): column for column in table.columns if is_numeric_column(table[column])}
    if datetime_columns := [column for column in table.columns if is_datetime_column(table[column])]:
        return _choose_datetime_columns(table, datetime_columns, numeric)
    if "year" in numeric and "month" in numeric:
        return [numeric[field] for field in takewhile(numeric.__contains__, TIME_FIELDS)]
    if "year" in numeric and table[numeric["year"]].is_unique().all():
        return numeric["year"]
    candidates = [numeric[name] for name in TIME_NAMES if name in numeric]
    candidates += [column for key, column in numeric.items() if re.fullmatch(TIME_WITH_UNIT, key)]
    for column in candidates:
        # Only `time`, with or without a unit, can also name a duration.
        if get_name_key(column) in TIME_NAMES[1:] or _contains_timestamps(table[column]):
            return column
    return None


def is_row_counter(values: pl.Series) -> bool:
    """Return whether a column increases by one in every row. One with a counter's name may skip or restart."""
    numbers = values.head(COUNTER_SAMPLE_ROWS).cast(pl.Float64, strict=False)
    increment_fraction = (numbers.diff() == 1).sum() / (len(numbers) - 1) if len(numbers) > 2 else 0
    if get_name_key(values.name) in COUNTER_NAMES:
        return increment_fraction > 0.8
    return increment_fraction == 1 and numbers[0] in (0, 1)


def _assign_conll_roles(spec: Spec, table: pl.DataFrame) -> Spec:
    """Return the spec with its token and tag columns named."""
    columns = get_user_columns(table)
    if len(columns) == 1:
        raise RnnbuildError(f"{table[FILE][0]} has only one column, but needs a token and a tag on each line.")
    default_token = "form" if "form" in columns else columns[0]
    default_tag = "upos" if "upos" in columns else columns[-1]
    token = spec.data.text or default_token
    tag = spec.data.targets[0] if spec.data.target else default_tag
    if get_name_key(token) == get_name_key(tag):
        raise RnnbuildError(f"Column {tag!r} would be both the token and the tag. Set `data.text` and `data.target`.")
    return spec.override(data={"text": token, "target": tag})


def _combine_tables(tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Return all rows under the first spelling of each column, so that no role depends on which file comes first."""
    names: list[str] = []
    renamed_tables = []
    for table in tables:
        columns = get_user_columns(table)
        other_spellings = sorted(set(names) - set(columns))
        selected = {(find_columns(other_spellings, column) or [column])[0]: table[column] for column in columns}
        names = list(dict.fromkeys([*names, *selected]))
        renamed_tables.append(pl.DataFrame({FILE: table[FILE]} | selected))
    combined = pl.concat(renamed_tables, how="diagonal")
    # A column of comments that some files lack is ignored. A numeric one is an error when those files are parsed.
    partial = [name for name in names if combined[name].has_nulls()]
    combined = combined.with_columns(pl.col(partial).fill_null(""))
    return combined.drop(
        name for name in partial if name not in tables[0].columns and not is_numeric_column(combined[name])
    )


def _find_numeric_targets(table: pl.DataFrame, features: list[str]) -> list[str]:
    """Return the numeric `features`. Raise RnnbuildError if there are none."""
    if targets := [name for name in features if is_numeric_column(select_columns(table, {"": name})[""])]:
        return targets
    raise RnnbuildError(
        f"{table[FILE][0]} has no numeric column to forecast, apart from times, counters and identifiers. "
        f"Name one of {format_list(get_user_columns(table))} in `data.target`."
    )


def _has_labelled_windows(spec: Spec) -> bool:
    """Return whether the examples are windows of a table, and their targets lie within them."""
    return spec.format == "table" and bool(spec.data.window) and not predicts_future_rows(spec)


def _parse_repeated_times(table: pl.DataFrame, time: Role, spec: Spec) -> pl.Series | None:
    """Return the times if many repeat and labelled windows would read them in order. Otherwise return None.

    Where future rows are predicted, `split_sequences` rejects repeated times.
    """
    if not time or not _has_labelled_windows(spec) or spec.data.max_gap == "none":
        return None
    names = {f"time {name}": name for name in to_list(time)}
    try:
        time_table = select_columns(table, names)
        if time_table.n_unique() > 0.9 * len(table):
            return None
        return parse_timestamps(time_table.with_columns(table[FILE], pl.lit(0).alias(LINE)), names, spec.data)
    except RnnbuildError:  # The files may have different conventions. An invalid time is reported with its line later.
        return None


def _find_series_keys(table: pl.DataFrame, columns: list[str], times: pl.Series | None, group: str | None) -> list[str]:
    """Return those of `columns` that distinguish parallel series within one file and `group`."""
    if times is None:
        return []
    recordings = select_columns(table, {"file": FILE} | ({"group": group} if group else {})).hash_rows()
    return find_series_keys(table.select(columns), times, recordings)


def _find_identifiers(
    table: pl.DataFrame, columns: list[str], keys: list[str], spec: Spec
) -> tuple[list[str], str | None]:
    """Return the identifiers among `columns`, and the group. `keys` distinguish series that have the same times."""
    group = spec.data.group
    if spec.format == "ts":
        return [], group
    matches = [] if predicts_future_rows(spec) else find_columns(table.columns, get_target_names(spec)[0])
    targets = table[matches[0]] if matches else None
    identifiers = [name for name in columns if is_identifier(table[name], targets, bool(group))]
    if targets is None:
        return identifiers, group or _choose_group(table, identifiers, spec)
    identifiers = [
        name
        for name in columns
        if name in identifiers or (name in keys and is_identifier_when_sorted(table[name], targets, bool(group)))
    ]
    features = [name for name in columns if name not in identifiers]
    # An integer that is constant in each recording can also be a parameter, such as a setpoint or a height.
    correlated_features = {
        name: find_correlated_column(table[name], table.select(features), targets)
        for name in identifiers
        if is_anonymous_integer(table[name])
    }

    def get_group_rank(name: str) -> int:
        """Return 0 for a certain identifier, 1 for a serial number and 2 for any other integer."""
        if name not in correlated_features:
            return 0
        return 1 if is_serial_number(table[name]) else 2

    candidates = sorted((name for name in identifiers if not correlated_features.get(name)), key=get_group_rank)
    group = group or _choose_group(table, candidates, spec)
    for name, feature in correlated_features.items():
        if name != group and _is_held_out_with_group(table, name, group):
            if feature or not is_serial_number(table[name]):
                identifiers.remove(name)
        elif feature:
            raise RnnbuildError(
                f"Column {name!r} has one target for each value, as an identifier does, but {feature!r} correlates "
                "with it. If it is an identifier, name it in `data.group`. If it is an input, list it in "
                "`data.features`."
            )
    if not group and not keys and _has_labelled_windows(spec):
        _reject_interleaved_identifiers(table, features, targets)
    return identifiers, group


def _is_held_out_with_group(table: pl.DataFrame, name: str, group: str | None) -> bool:
    """Return whether each value of column `name` lies in one group, so that a split by group cannot leak it."""
    if not group:
        return False
    pairs = select_columns(table, {"value": name, "group": group}).unique()
    return pairs["group"].n_unique() >= MIN_GROUPS and pairs["value"].is_unique().all()


def _reject_interleaved_identifiers(table: pl.DataFrame, features: list[str], targets: pl.Series) -> None:
    """Raise RnnbuildError if one of `features` may identify series whose rows are interleaved."""
    for values in table.select(features):
        if (
            determines_targets(values, targets)
            and is_interleaved(values)
            and is_identifier_when_sorted(values, targets, has_group=False)
        ):
            raise RnnbuildError(
                f"Column {values.name!r} has one target for each of its {values.n_unique():,} values. If it identifies "
                "series, name it in `data.group`. If it is an input, list it in `data.features`."
            )


def _choose_group(table: pl.DataFrame, identifiers: list[str], spec: Spec) -> str | None:
    """Return the identifier that divides the rows into series: for windows the subject, otherwise the recording.

    One with an unfamiliar name may be a period of one series, such as a month. It is not used to split a forecast,
    or to redefine what one example is.
    """
    if spec.format != "table":
        return None
    min_rows, has_windows = spec.data.window or 2, _has_labelled_windows(spec)
    counts = {name: table[name].n_unique() for name in identifiers if has_group_name(name) or has_windows}
    usable = [
        name for name, count in counts.items() if 1 < count <= len(table) / min_rows and (table[name] != "").all()
    ]
    choose_by_count = min if has_windows else max
    return choose_by_count(usable, key=counts.__getitem__, default=None)


def _choose_datetime_columns(table: pl.DataFrame, candidates: list[str], numeric: dict[str, str]) -> str | list[str]:
    """Return the best of `candidates`. If it is only a date, add the columns that have the time of day."""

    def get_rank(column: str) -> tuple[bool, bool]:
        """Return a key that puts a date with a familiar name first, and a quarter last."""
        first_value = table[column][0]
        is_time_of_day = ":" in first_value[:3]
        return get_name_key(column) not in TIME_NAMES or is_time_of_day, "Q" in first_value

    best, *others = sorted(candidates, key=get_rank)
    if ":" in table[best][0]:
        return best
    for column in others:
        if table[column].head(20).str.contains(r"^\d\d?:\d\d").all():
            return [best, column]
    fields = [numeric[field] for field in takewhile(numeric.__contains__, ("hour", "minute", "second"))]
    divides_days = fields and 2 * table[best].n_unique() <= len(table) and table[fields[0]].str.len_bytes().le(2).all()
    return [best, *fields] if divides_days else best


def _contains_timestamps(strings: pl.Series) -> bool:
    """Return whether a column named `time` contains timestamps, and not durations such as lap times."""
    values = strings.head(TIMESTAMP_SAMPLE_ROWS).str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
    deltas = values.diff()
    rise_count, fall_count = (deltas > 0).sum(), (deltas < 0).sum()
    if max(rise_count, fall_count) > 3 * min(rise_count, fall_count) or len(values) < 3:
        return True
    # Shuffled or interleaved rows: a Unix timestamp, or a grid on which each value is about as frequent.
    if values.min() > MIN_EPOCH_SECONDS:  # type: ignore[operator]
        return True
    counts = values.sort().rle().struct.unnest()
    grid_steps = counts["value"].diff().drop_nulls()
    if grid_steps.is_empty():
        return False
    grid_fraction = ((grid_steps / grid_steps.median() - 1).abs() < 0.25).mean()
    return bool(grid_fraction > 0.9 and (counts["len"] == counts["len"].max()).mean() > 0.5)  # type: ignore[operator]


def _may_be_feature(values: pl.Series) -> bool:
    """Return whether a column is neither a row counter, nor empty, nor a pandas index."""
    return not (is_row_counter(values) or (values == "").all() or values.name.startswith("__index_level_"))
