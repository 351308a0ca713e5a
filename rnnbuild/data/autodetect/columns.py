"""Infers the role of each column of a table, and from those the head."""

import re
from pathlib import Path

import polars as pl

from rnnbuild.data import readers
from rnnbuild.data.autodetect.spec_builder import SpecBuilder
from rnnbuild.data.columns.dates import is_datetime_column
from rnnbuild.data.columns.frame import LABEL_NAME, get_user_columns
from rnnbuild.data.columns.identifiers import has_group_name
from rnnbuild.data.columns.numbers import FALSE_VALUES, TRUE_VALUES, is_numeric_column
from rnnbuild.data.columns.roles import TIME_NAMES, find_time_columns, is_row_counter
from rnnbuild.data.encoding import MAX_LABELS
from rnnbuild.data.readers.csv_table import MissingHeaderError
from rnnbuild.data.readers.table import select_columns
from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.spec.data import Data, Format, get_name_key, to_list
from rnnbuild.spec.task import OutputAxis, TargetType

TARGET_NAMES = ("label", "labels", "class", "target", "activity", "sentiment", "intent", "stars", "rating", "tag")
TEXT_NAMES = ("text", "message", "review", "sentence", "comment", "content", "body", "email", "sms", "tweet")
MAX_CLASSES, MAX_NUMBERED_CLASSES = 200, 30
TEXT_CHARACTERS = 12  # The minimum mean length of a column of texts.
WINDOW = 128


def infer_table_options(builder: SpecBuilder, path: Path, data: Data, file_format: Format) -> None:
    table = _read_table(builder, path, data, file_format)
    if file_format != "table":
        if not builder.head:
            builder.head = (
                "classify"
                if _contains_labels(select_columns(table, {LABEL_NAME: LABEL_NAME})[LABEL_NAME])
                else "regress"
            )
        return
    if (joined_targets := ",".join(data.targets)) in table.columns:  # The comma is part of one name.
        builder.data["target"], data = joined_targets, data.model_copy(update={"target": joined_targets})
    time = data.time or find_time_columns(table.select(get_user_columns(table))) or _find_unparsed_time_column(table)
    timing = set(map(get_name_key, to_list(time)))
    columns = [
        name for name in get_user_columns(table) if get_name_key(name) not in timing and not is_row_counter(table[name])
    ]
    texts = sorted(
        (name for name in columns if _contains_texts(table[name])), key=lambda name: -table[name].str.len_bytes().sum()
    )
    if texts and (builder.output_axis in (None, OutputAxis.SEQUENCE) or builder.target_type is TargetType.TOKEN):
        builder.suggest_option("text", texts[0], "the column that is read")
    if builder.target_type is TargetType.TOKEN:
        return
    if not builder.data.get("text"):
        candidates = (name for name in columns if name not in data.targets and has_group_name(name))
        groups = [name for name in candidates if _is_group_column(table[name])]
        if groups:
            builder.suggest_option("group", groups[0], "a group is never divided between splits")
    assigned_keys = {
        get_name_key(name) for name in (*texts, builder.data.get("text", ""), builder.data.get("group", ""))
    }
    if not data.target and builder.output_axis is not OutputAxis.HORIZON:
        _suggest_target(
            builder, table, [name for name in columns if get_name_key(name) not in assigned_keys], bool(time)
        )

    target = builder.data.get("target")
    first_target = select_columns(table, {name: name for name in to_list(target)}).to_series() if target else None
    if first_target is not None and _contains_labels(first_target):
        builder.head = builder.head or "classify"
    else:
        builder.head = builder.head or ("regress" if "text" in builder.data or (target and not time) else "forecast")
    if "text" in builder.data:
        return
    if time:
        builder.suggest_option("time", time, "rows are sorted by it")
    if builder.output_axis is not OutputAxis.HORIZON and first_target is not None:
        _suggest_window(builder, table, first_target)
        inputs = [
            name for name in columns if get_name_key(name) not in (*assigned_keys, *map(get_name_key, to_list(target)))
        ]
        copies = [name for name in inputs if _is_target_copy(table[name], first_target)]
        if copies and copies != inputs and builder.target_type is not TargetType.NUMBER:
            features = [name for name in inputs if name not in copies]
            builder.suggest_option(
                "features", features, f"not {format_list(copies)}, which is a recoding of the target"
            )


def _read_table(builder: SpecBuilder, path: Path, data: Data, file_format: Format) -> pl.DataFrame:
    try:
        table = readers.read_file(path, file_format, data)
        names = get_user_columns(table)
        if file_format != "table" or data.columns or _has_header(table.select(names), data):
            return table
        width = len(names)
    except MissingHeaderError as error:
        width = error.width
    builder.suggest_option(
        "columns", [f"column_{n + 1}" for n in range(width)], "the file has no header; rename these as you like"
    )
    return readers.read_file(path, file_format, Data.parse_arguments(builder.data))


def _suggest_target(builder: SpecBuilder, table: pl.DataFrame, columns: list[str], has_time: bool) -> None:
    """With no target, a series is forecast."""
    named = [name for name in columns if get_name_key(name) in TARGET_NAMES]
    labels = [name for name in columns if _contains_labels(table[name])]
    if "text" in builder.data:
        if (
            not named
            and len(labels) > 1
            and all(table[n].str.to_lowercase().is_in(TRUE_VALUES + FALSE_VALUES).all() for n in labels)
        ):
            builder.suggest_option("target", labels, "each is a binary label")
            return
        candidates = named or labels or columns
    else:
        candidates = named or ([] if has_time and not builder.head else labels)
        if not candidates and not builder.head:
            return
    if len(candidates) != 1:
        names = format_list(candidates or columns or get_user_columns(table))
        raise RnnbuildError(f"Which column is to be predicted? Name one of {names} with --target.")
    builder.suggest_option("target", candidates[0], "the column that is predicted")


def _suggest_window(builder: SpecBuilder, table: pl.DataFrame, target: pl.Series) -> None:
    runs = target.rle().struct.field("len")
    if group := builder.data.get("group"):
        groups = select_columns(table, {"group": group}).with_columns(target.alias("target"))
        if len(groups.unique()) == groups["group"].n_unique() and builder.output_axis is not OutputAxis.STEP:
            return  # Each group has one target, and so is one example.
    labels_windows = builder.target_type is TargetType.LABEL and builder.output_axis is OutputAxis.SEQUENCE
    longest = int(runs.median()) // 2 if labels_windows else len(table)  # type: ignore[arg-type]
    builder.suggest_option("window", max(min(WINDOW, longest, len(table) // 20), 2), "rows in each example")


def _is_group_column(values: pl.Series) -> bool:
    return 1 < values.n_unique() < len(values) / 2


def _find_unparsed_time_column(table: pl.DataFrame) -> str | None:
    """Return the name of a time column in an unknown format. Loading it will ask for `time_format`."""
    named = (table[name] for name in get_user_columns(table) if get_name_key(name) in TIME_NAMES)
    return next((values.name for values in named if values.str.contains(r"(\d.*){4}").all()), None)


def _has_header(table: pl.DataFrame, data: Data) -> bool:
    """Return whether the first row contains names. A label column can be named after a label, such as `spam`."""
    names = {get_name_key(name) for name in (*data.targets, *to_list(data.text), *TEXT_NAMES)}
    return bool(names & set(map(get_name_key, table.columns))) or not any(map(_is_name_a_value, table))


def _is_name_a_value(values: pl.Series) -> bool:
    """Return whether a column's name is really its first value: a repeated label, a decimal number or a date."""
    fraction = re.fullmatch(r"-?\d*[.,]\d+", values.name) and is_numeric_column(values)
    return (
        bool(fraction)
        or is_datetime_column(pl.Series([values.name]))
        or (_contains_labels(values) and values.name in values)
    )


def _is_target_copy(values: pl.Series, target: pl.Series) -> bool:
    return values.n_unique() == target.n_unique() == (values + "\t" + target).n_unique()


def _contains_labels(values: pl.Series) -> bool:
    distinct = values.unique()
    if is_numeric_column(distinct):
        numbered_in_order = set(distinct) <= set(map(str, range(len(distinct) + 1)))
        max_count = (
            MAX_LABELS if numbered_in_order and get_name_key(values.name) in TARGET_NAMES else MAX_NUMBERED_CLASSES
        )
        return 1 < len(distinct) <= min(max_count, len(values) / 2) and distinct.str.contains(r"^-?\d*(\.0)?$").all()
    return 1 < len(distinct) <= min(MAX_CLASSES, len(values) / 2)


def _contains_texts(values: pl.Series) -> bool:
    """Return whether the values are long, varied, and have spaces or a non-ASCII script."""
    has_words = values.str.contains(r" |[^\x00-\x7f]").sum() > len(values) / 2
    is_long = values.str.len_bytes().sum() >= TEXT_CHARACTERS * len(values)
    return (
        has_words
        and is_long
        and not is_numeric_column(values)
        and values.n_unique() > min(MAX_CLASSES, len(values) / 10)
    )
