"""Divides ordered records into sequences: the recordings, or the gap-free ranges that windows lie in."""

from functools import cache

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import FILE, GROUP, INSERTED, ROW, SEQUENCE, TIME, get_target_column, reject_rows
from rnnbuild.data.conventions import Conventions, Sampling
from rnnbuild.data.series.ordering import MAX_EXCEPTION_FRACTION
from rnnbuild.data.series.sampling import (
    Timeline,
    check_constant_interval,
    check_interval,
    find_gaps,
    learn_sampling,
)
from rnnbuild.data.spec_queries import is_windowed_series, predicts_future_rows
from rnnbuild.errors import format_list
from rnnbuild.spec import Spec
from rnnbuild.spec.data import to_list
from rnnbuild.utils.arrays import Array
from rnnbuild.utils.memory import require_memory

GROUP_ADVICE = "If the file contains several series, name their column in `data.group`."
TIME_ADVICE = "If another column has the hour, name both in `data.time`."


def split_sequences(
    frame: pl.DataFrame, spec: Spec, conventions: Conventions, warnings: list[str], is_training: bool
) -> pl.DataFrame:
    """Return the records with a SEQUENCE column. If `is_training`, their timing is stored in `conventions`."""
    is_windowed, predicts_future = is_windowed_series(spec), predicts_future_rows(spec)
    starts_group = _find_changes(frame[GROUP])
    starts_file = _find_changes(frame[FILE]) & ~starts_group
    if TIME in frame.columns:
        timeline = _build_timeline(frame, starts_group, starts_file)
        if predicts_future:
            _require_one_series(frame, np.where(starts_file, np.nan, timeline.deltas))
        if is_training:
            conventions.sampling = learn_sampling(timeline, find_closures=predicts_future)
        if spec.data.check_interval is not False:
            _check_sampling(timeline, conventions.sampling, frame[FILE], spec, is_training)
        is_gap, missing_counts = find_gaps(timeline, conventions.sampling, spec.data, keeps_repeats=not predicts_future)
        continues_file = ~is_gap & ((timeline.deltas > 0) | (predicts_future & (timeline.deltas == 0)))
        is_break = ((timeline.deltas < 0) | (is_gap & is_windowed)) & ~starts_file
    else:
        continues_file, is_break = _find_continued_files(frame, starts_file), np.zeros(len(frame), bool)
    breaks_file = starts_file & ~continues_file if conventions.joins_files or not is_windowed else starts_file
    starts_sequence = starts_group | breaks_file | is_break
    frame = frame.with_columns(pl.Series(SEQUENCE, starts_sequence.cumsum(dtype=np.uint32)))

    if is_windowed and is_break.any():
        warnings.append(f"{is_break.sum():,} gaps in time were found, and no window durations one. See `data.max_gap`.")
    if not is_windowed and (repeated := breaks_file | is_break).any():
        groups = frame[GROUP].filter(repeated).unique(maintain_order=True)
        warnings.append(
            f"{len(groups):,} groups, such as {format_list(groups.head(3))}, start again in another file or at an "
            "earlier time. Each start is read as a separate recording."
        )
    if not predicts_future or TIME not in frame.columns:
        return frame
    is_repeat = (timeline.deltas == 0) & ~starts_sequence
    if conventions.sampling.regular and spec.data.max_gap != "none":
        return _align_to_grid(frame, spec, np.where(starts_sequence, 0, missing_counts), is_repeat, warnings)
    if is_training and not conventions.sampling.regular:
        warnings.append("The rows are at irregular intervals, so one step of the forecast is one row.")
    if is_repeat.any():
        warnings.append(f"{is_repeat.sum():,} rows have the time of the row before.")
    return frame


def _check_sampling(timeline: Timeline, sampling: Sampling, sources: pl.Series, spec: Spec, is_training: bool) -> None:
    """Raise RnnbuildError if the interval is not that of training or, where a step is an interval, if it varies."""
    if not is_training:
        check_interval(timeline, sampling, sources)
    # A run of format 1 stores no interval, and is not checked.
    if predicts_future_rows(spec) and sampling.interval_range and spec.data.max_gap != "none":
        check_constant_interval(timeline, sampling, sources, is_training)


def _find_changes(values: pl.Series) -> Array:
    """Return whether each value differs from the previous one. The first does."""
    return values.ne_missing(values.shift()).to_numpy()


def _build_timeline(frame: pl.DataFrame, starts_group: Array, starts_file: Array) -> Timeline:
    times = frame[TIME].to_numpy()
    deltas = np.diff(times, prepend=np.nan)
    deltas[starts_group] = np.nan
    measured = deltas > 0
    # The time between two recordings is no sampling interval, unless the files' rows interleave.
    if 2 * np.count_nonzero(measured & starts_file) <= np.count_nonzero(measured):
        measured &= ~starts_file
    return Timeline(times, deltas, starts_group.cumsum(dtype=np.int32) - 1, measured)


def _require_one_series(frame: pl.DataFrame, deltas: Array) -> None:
    """Raise RnnbuildError if repeated or restarting times show that a group has several series."""
    if np.count_nonzero(deltas == 0) > MAX_EXCEPTION_FRACTION * np.count_nonzero(~np.isnan(deltas)):
        reason = f"this row's time is repeated. {GROUP_ADVICE} {TIME_ADVICE}"
        reject_rows(frame, pl.Series(deltas == 0), TIME, reason)
    if (deltas < 0).any():
        durations = frame.select((pl.col(TIME).max() - pl.col(TIME).min()).over(GROUP)).to_series().to_numpy()
        is_restart = pl.Series(-deltas > MAX_EXCEPTION_FRACTION * durations)
        reject_rows(frame, is_restart, TIME, f"the time starts again at this row. {GROUP_ADVICE}")


def _find_continued_files(frame: pl.DataFrame, starts_file: Array) -> Array:
    """Return, for records with no time, whether each continues the previous file's group.

    That is so in a table divided into files: a group ends one file and starts the next, and no other is shared.
    """
    continues = np.zeros(len(frame), bool)
    if not starts_file.any():
        return continues
    file_ids = frame[FILE].to_physical()
    by_file = frame.group_by(file_ids).agg(pl.col(GROUP).unique())
    groups = {file_id: set(names) for file_id, names in by_file.iter_rows()}

    @cache
    def has_one_shared_group(before: int, after: int) -> bool:
        return min(len(groups[before]), len(groups[after])) > 1 and len(groups[before] & groups[after]) == 1

    ends_file = frame.select(pl.col(ROW) == pl.col(ROW).max().over(FILE)).to_series()
    is_adjacent = ((frame[ROW] == 1) & ends_file.shift(fill_value=False)).to_numpy()
    for index in np.flatnonzero(starts_file & is_adjacent).tolist():
        continues[index] = has_one_shared_group(file_ids[index - 1], file_ids[index])
    return continues


def _align_to_grid(
    frame: pl.DataFrame, spec: Spec, missing_counts: Array, is_repeat: Array, warnings: list[str]
) -> pl.DataFrame:
    """Return records that are exactly one interval apart, so that a forecast's step has one meaning.

    Of rows with one time the last is retained. A missing row is interpolated, and has no target.
    """
    if not (missing_counts.any() or is_repeat.any()):
        return frame
    if is_repeat.any():
        warnings.append(f"{is_repeat.sum():,} rows have the time of the row before, and replace it.")
    if missing_counts.any():
        warnings.append(
            f"{np.count_nonzero(missing_counts):,} gaps in time were found, and their {missing_counts.sum():,} missing "
            "rows are interpolated as inputs. See `data.max_gap`."
        )
    copy_counts = np.append(np.where(is_repeat[1:], 0, 1 + missing_counts[1:].astype(np.int64)), 1)
    require_memory(16 * frame.width * copy_counts.sum(), "Interpolating the gaps", "Lower `data.max_gap`.")
    source_rows = np.repeat(np.arange(len(frame)), copy_counts)
    copy_indices = np.arange(len(source_rows)) - (copy_counts.cumsum() - copy_counts)[source_rows]
    fractions = copy_indices / copy_counts[source_rows]
    is_inserted, successors = pl.Series(INSERTED, fractions > 0), source_rows + (fractions > 0)
    aligned = frame[source_rows].with_columns(is_inserted)
    for name in to_list(spec.data.features):
        if (column := aligned[name]).dtype.is_float():
            interpolated = column + (frame[name].gather(successors) - column) * pl.Series(fractions)
            aligned = aligned.with_columns(interpolated.cast(column.dtype))
    targets = [column for column in map(get_target_column, spec.data.targets) if column in frame.columns]
    return aligned.with_columns(pl.when(~is_inserted).then(pl.col(column)).alias(column) for column in targets)
