"""Converts tables of strings to records: the columns that the model uses, typed, sorted and divided into sequences."""

from dataclasses import dataclass, field, replace
from itertools import groupby

import polars as pl

from rnnbuild.data.columns.frame import (
    CASE,
    FILE,
    GROUP,
    LINE,
    ROW,
    SEPARATOR,
    SEQUENCE,
    SOURCE_ROW,
    TEXT,
    TIME,
    WARNING,
    get_separator,
    get_target_column,
    reject_rows,
)
from rnnbuild.data.columns.labels import apply_label_rules, describe_unused_rules, normalize_names
from rnnbuild.data.columns.numbers import is_numeric_column, parse_booleans, parse_numbers
from rnnbuild.data.columns.precision import may_need_offset
from rnnbuild.data.columns.times import parse_timestamps
from rnnbuild.data.conventions import Conventions
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.readers.table import select_columns
from rnnbuild.data.series.ordering import MAX_EXCEPTION_FRACTION, get_file_names, may_join_files, sort_records
from rnnbuild.data.series.sequences import split_sequences
from rnnbuild.data.spec_queries import (
    get_target_names,
    get_text_name,
    has_target_per_row,
    is_windowed_series,
    predicts_future_rows,
    predicts_next_token,
    predicts_one_label,
)
from rnnbuild.data.text.bio_tags import OUTSIDE, convert_to_iob2, is_span_scheme
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.spec.data import to_list
from rnnbuild.spec.task import OutputAxis, TargetType

MAX_FILLED_ROWS = 5
MAX_READER_WARNINGS = 3

# Maps the internal name of each column to the name that the user knows it by.
ColumnNames = dict[str, str]


@dataclass
class RecordParser:
    spec: Spec
    encoding: Encoding | None = None  # Of a trained model. Without it, the first tables are the training data.
    warnings: list[str] = field(default_factory=list)  # What was dropped or filled in.

    def __post_init__(self) -> None:
        self.conventions = Conventions(joins_files=True)
        self._categorical_features: set[str] | None = None
        if self.encoding:
            self.conventions = self.encoding.conventions
            self._categorical_features = {column.name for column in self.encoding.features if column.categories}

    def parse_tables(self, tables: list[pl.DataFrame], with_targets: bool = True) -> pl.DataFrame:
        """Return the records of `tables`. The list is emptied, since strings take several times the memory."""
        targets = {get_target_column(name): name for name in get_target_names(self.spec) if with_targets}
        self._collect_reader_warnings(tables)
        frames = [self._select_used_columns(table, targets) for table in tables]
        tables.clear()
        if is_training := self._categorical_features is None:
            self._categorical_features = {
                name
                for name in to_list(self.spec.data.features)
                if not is_numeric_column(pl.concat(frame[name] for frame in frames))
            }
        # New files must not change what the run stores.
        frame = self._parse_files(frames, targets, self.conventions if is_training else replace(self.conventions))
        if targets and predicts_one_label(self.spec):
            frame = self._rename_labels(frame, next(iter(targets)), is_training)
        if self.spec.reads_text:
            return self._prepare_texts(frame, targets)
        return self._prepare_series(frame, targets, is_training)

    def _collect_reader_warnings(self, tables: list[pl.DataFrame]) -> None:
        warnings = [
            text for table in tables if WARNING in table.columns for text in table[WARNING].unique().sort() if text
        ]
        self.warnings += warnings[:MAX_READER_WARNINGS]
        self._warn_with_count(len(warnings[MAX_READER_WARNINGS:]), "more files have similar warnings")

    def _select_used_columns(self, table: pl.DataFrame, targets: ColumnNames) -> pl.DataFrame:
        """Return the columns of `table` that have a role, under their internal names."""
        data = self.spec.data
        columns = {name: name for name in (FILE, LINE, ROW, CASE, SEPARATOR) if name in table.columns} | targets
        if self.spec.reads_text:
            columns[TEXT] = get_text_name(self.spec)
            columns[SOURCE_ROW] = SOURCE_ROW if SOURCE_ROW in table.columns else LINE
        else:
            columns |= {name: name for name in to_list(data.features)}
        if data.group and (targets or not self.spec.reads_text):
            columns[GROUP] = data.group
        return select_columns(table, columns | self._time_columns)

    @property
    def _time_columns(self) -> ColumnNames:
        return {f"{TIME} {name}": name for name in to_list(self.spec.data.time)}

    def _parse_files(self, frames: list[pl.DataFrame], targets: ColumnNames, conventions: Conventions) -> pl.DataFrame:
        """Return the typed records of `frames`, which it empties.

        Files with one separator are parsed together, which is faster and lets one prove the conventions of another.
        """
        batches = [pl.concat(batch) for _, batch in groupby(frames, get_separator)]
        frames.clear()
        parsed = [self._parse_batch(batches.pop(0), targets, conventions) for _ in range(len(batches))]
        return pl.concat(parsed, how="vertical_relaxed")

    def _parse_batch(self, frame: pl.DataFrame, targets: ColumnNames, conventions: Conventions) -> pl.DataFrame:
        """Return the typed records. Files that cannot be parsed together are bisected, as their formats may differ."""
        try:
            return self._parse_columns(frame, targets, conventions)
        except RnnbuildError:
            file_starts = frame[FILE].is_first_distinct().arg_true()
            if len(file_starts) == 1:
                raise
        middle = file_starts[len(file_starts) // 2]
        halves = [self._parse_batch(half, targets, conventions) for half in (frame[:middle], frame[middle:])]
        return pl.concat(halves, how="vertical_relaxed")

    def _parse_columns(self, frame: pl.DataFrame, targets: ColumnNames, conventions: Conventions) -> pl.DataFrame:
        """Return `frame` with typed features, targets and times. Raise RnnbuildError for an invalid value."""
        spec, data = self.spec, self.spec.data
        categorical = {name: name for name in self._categorical_features or ()}
        numeric = {name: name for name in to_list(data.features) if name not in categorical}
        if spec.task.target_type is TargetType.NUMBER:
            numeric |= targets
        elif spec.task.target_type is TargetType.MULTI_LABEL:
            frame = parse_booleans(frame, targets)
        typed = parse_numbers(frame, numeric, data.decimal, pl.Float32, conventions)
        # float32 halves the memory of a log. It is enough unless a column varies little relative to its magnitude,
        # or the changes between rows are predicted.
        needs_changes = predicts_future_rows(spec)
        if precise := [name for name in numeric if needs_changes or may_need_offset(typed[name])]:
            typed = typed.with_columns(parse_numbers(frame, numeric, data.decimal, pl.Float64, conventions)[precise])
        typed = typed.with_columns(normalize_names(typed[name]).replace("", None) for name in categorical)
        if data.missing == "error":
            advice = "" if spec.reads_text else " Correct it, or set `data.missing` to previous or drop."
            for column, name in (numeric | categorical).items():
                reason = f"column {name!r} contains {{value}}, which is a missing value.{advice}"
                reject_rows(frame, typed[column].is_null(), column, reason)
        frame = typed
        if GROUP in frame.columns:
            reject_rows(frame, frame[GROUP] == "", GROUP, f"column {data.group!r}, which names the group, is empty.")
            frame = frame.with_columns(normalize_names(frame[GROUP]))
        if time_columns := self._time_columns:
            timestamps = parse_timestamps(frame, time_columns, data, conventions)
            frame = frame.with_columns(timestamps.alias(TIME)).drop(time_columns)
        return frame.drop(SEPARATOR, strict=False)

    def _rename_labels(self, frame: pl.DataFrame, column: str, is_training: bool) -> pl.DataFrame:
        """Return `frame` with `data.labels` applied. In training, warn of unused rules and of singleton labels."""
        rules = self.spec.data.labels or {}
        if is_training and rules:
            self.warnings += describe_unused_rules(frame[column], rules)
        frame = apply_label_rules(frame, column, rules)
        if is_training and not self.spec.task.predicts_each_step:
            singletons = frame.filter(frame[column].is_unique())  # Often a typo, or a row of totals or units.
            if len(singletons):
                example = f"{singletons[column][0]!r} at {singletons[FILE][0]}:{singletons[LINE][0]}"
                self._warn_with_count(len(singletons), f"labels are on one row only, such as {example}")
        return frame

    def _prepare_texts(self, frame: pl.DataFrame, targets: ColumnNames) -> pl.DataFrame:
        """Return text records with a SEQUENCE column."""
        spec = self.spec
        rows_are_tokens = has_target_per_row(spec)
        sequence_ids = pl.struct(FILE, ROW).rle_id() if rows_are_tokens else pl.int_range(pl.len())
        frame = frame.with_columns(sequence_ids.alias(SEQUENCE))
        if predicts_next_token(spec) and spec.format != "text":
            frame = frame.with_columns(pl.col(TEXT) + "\n")
        if spec.task.output_axis is OutputAxis.SEQUENCE:
            self._warn_with_count(int((frame[TEXT] == "").sum()), "texts are empty")
        if rows_are_tokens and targets and predicts_one_label(spec):
            frame = self._normalize_span_tags(frame, *targets)
        return self._remove_dropped_labels(frame, targets)

    def _normalize_span_tags(self, frame: pl.DataFrame, column: str) -> pl.DataFrame:
        """Return `frame` with its spans in IOB2, which the CRF's transition constraints require."""
        tags = frame[column].fill_null(OUTSIDE)
        names = tags.unique().to_list()
        if not is_span_scheme(names) or not any(name.startswith("B-") for name in names):
            return frame
        iob2_tags = pl.Series(convert_to_iob2(tags.to_list(), frame[SEQUENCE].is_first_distinct().to_list()))
        self._warn_with_count(int((iob2_tags != tags).sum()), "spans start with an I tag, which is read as B")
        return frame.with_columns(pl.when(pl.col(column).is_not_null()).then(iob2_tags).alias(column))

    def _prepare_series(self, frame: pl.DataFrame, targets: ColumnNames, is_training: bool) -> pl.DataFrame:
        """Return series records in order, with GROUP and SEQUENCE columns and no missing feature."""
        spec, conventions = self.spec, self.conventions
        predicts_future, is_windowed = predicts_future_rows(spec), is_windowed_series(spec)
        if is_training:
            conventions.joins_ungrouped_files = predicts_future or not _has_one_target_per_file(frame, list(targets))
        frame = split_sequences(sort_records(frame, spec, conventions), spec, conventions, self.warnings, is_training)
        if not predicts_future and may_join_files(frame, spec):
            # A file may be one subject's, so entire files are still held out.
            frame = frame.with_columns(get_file_names(frame, spec))
        if is_windowed and spec.format == "table" and not spec.data.group and TIME not in frame.columns:
            self._warn_with_count(_count_line_skips(frame), "runs of empty rows were skipped")
        frame = self._remove_dropped_labels(self._handle_missing_values(frame), targets)
        if targets and not spec.task.predicts_each_step and not is_windowed:
            self._check_one_target_per_recording(frame, list(targets), is_training)
        return frame

    def _handle_missing_values(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with missing features filled in if `data.missing` says so, and the remaining ones dropped."""
        features = to_list(self.spec.data.features)
        if not (incomplete_count := _count_incomplete_rows(frame, features)):
            return frame
        if self.spec.data.missing == "previous":
            frame = frame.with_columns(pl.col(features).forward_fill(MAX_FILLED_ROWS).over(SEQUENCE))
        unfilled_count = _count_incomplete_rows(frame, features)
        filled_count = incomplete_count - unfilled_count
        self._warn_with_count(filled_count, "rows had a missing value filled in from the previous row")
        self._warn_with_count(unfilled_count, "rows were dropped for a missing value")
        return self._remove_rows(frame, pl.any_horizontal(frame[name].is_null() for name in features))

    def _check_one_target_per_recording(self, frame: pl.DataFrame, targets: list[str], is_training: bool) -> None:
        """Warn of recordings with several targets. Raise RnnbuildError if many training rows would be mislabelled."""
        counts = frame.group_by(SEQUENCE, *targets, maintain_order=True).agg(pl.len(), pl.col(GROUP).first())
        recordings = (
            counts.drop_nulls()
            .group_by(SEQUENCE, maintain_order=True)
            .agg(pl.col(GROUP).first(), minority_rows=pl.col("len").sum() - pl.col("len").max())
        )
        mixed = recordings.filter(pl.col("minority_rows") > 0)
        if mixed.is_empty() or (is_training and len(recordings) == 1):
            return
        has_labels = self.spec.task.has_labels
        noun, choice = ("label", "majority") if has_labels else ("target", "last")
        message = (
            f"{len(mixed):,} groups, such as {mixed[GROUP][0]!r}, have several {noun}s, but each is one example with "
            f"its {choice} {noun}. Set `data.window` to divide them into windows, or name the column of recordings "
            "in `data.group`."
        )
        if is_training and has_labels and mixed["minority_rows"].sum() > MAX_EXCEPTION_FRACTION * len(frame):
            raise RnnbuildError(message)
        self.warnings.append(message)

    def _remove_dropped_labels(self, frame: pl.DataFrame, targets: ColumnNames) -> pl.DataFrame:
        """Return `frame` without the rows whose label `data.labels` maps to null."""
        if not (targets and predicts_one_label(self.spec)):
            return frame
        is_dropped = frame[next(iter(targets))].is_null()
        self._warn_with_count(int(is_dropped.sum()), "rows were dropped by `data.labels`")
        return self._remove_rows(frame, pl.lit(is_dropped)) if is_dropped.any() else frame

    def _remove_rows(self, frame: pl.DataFrame, is_removed: pl.Expr) -> pl.DataFrame:
        """Return the other rows. In a windowed series a removed row ends its sequence, so that no window spans it."""
        if is_windowed_series(self.spec):
            frame = frame.with_columns(pl.col(SEQUENCE) + is_removed.cum_sum())
        return frame.filter(~is_removed)

    def _warn_with_count(self, count: int, description: str) -> None:
        if count:
            self.warnings.append(f"{count:,} {description}.")


def _has_one_target_per_file(frame: pl.DataFrame, targets: list[str]) -> bool:
    """Return whether each of several files is a recording of one label or value."""
    if not targets or frame[FILE][0] == frame[FILE][-1]:
        return False
    is_change = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in targets)
    return not frame.select((is_change & (pl.col(FILE) == pl.col(FILE).shift())).any()).item()


def _count_line_skips(frame: pl.DataFrame) -> int:
    """Return how often consecutive rows of a sequence are not on consecutive lines."""
    is_skip = (pl.col(LINE).diff() > 1) & (pl.col(SEQUENCE).diff() == 0)
    return frame.lazy().select(is_skip.sum()).collect(engine="streaming").item()


def _count_incomplete_rows(frame: pl.DataFrame, features: list[str]) -> int:
    return frame.select(pl.any_horizontal(frame[name].is_null() for name in features).sum()).item()
