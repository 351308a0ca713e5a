"""Sorts a series' records by group and time."""

from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import FILE, GROUP, ROW, TIME
from rnnbuild.data.conventions import MIN_GAP_FACTOR, Conventions, assign_series_ids, is_newest_first
from rnnbuild.data.series.clock_changes import remove_clock_changes
from rnnbuild.data.spec_queries import is_windowed_series, predicts_future_rows
from rnnbuild.spec import Spec
from rnnbuild.utils.arrays import Array

MIN_RECORDING_ROWS = 8  # If the ascending runs of time are shorter on average, the file is merely shuffled.
MAX_OVERLAP_DELTA = 0.6  # In intervals. Rows of two ascending runs that are closer than this overlap.
MIN_OVERLAPPING_ROWS = 4  # This many overlapping rows show that the clock restarted.
MAX_EXCEPTION_FRACTION = 0.1
INDEX = " index"  # A temporary column.


def may_join_files(frame: pl.DataFrame, spec: Spec) -> bool:
    """Return whether only their times can tell if the records' files are one series."""
    has_only_times = spec.format == "table" and not spec.data.group and TIME in frame.columns
    return has_only_times and is_windowed_series(spec) and frame[FILE].n_unique() > 1


def get_file_names(frame: pl.DataFrame, spec: Spec) -> pl.Series:
    """Return each record's file as a group name."""
    return _get_group_names(frame.select(FILE, ROW), spec).alias(GROUP)


def sort_records(frame: pl.DataFrame, spec: Spec, conventions: Conventions) -> pl.DataFrame:
    """Return the records in order, with a GROUP column, and with daylight saving changes removed from TIME."""
    frame = frame.with_columns(_get_group_names(frame, spec).alias(GROUP))
    if conventions.joins_ungrouped_files and may_join_files(frame, spec):
        frame = frame.with_columns(_join_continuing_files(frame, spec, conventions))
    if TIME in frame.columns:
        order, times = _sort_by_time(frame, predicts_future_rows(spec))
        frame = frame.with_columns(pl.Series(TIME, times))
    elif spec.data.group:
        order = _find_first_equal_rows(frame, GROUP).argsort(kind="stable")
    else:
        return frame
    return frame[order] if (np.diff(order) < 0).any() else frame


def _join_continuing_files(frame: pl.DataFrame, spec: Spec, conventions: Conventions) -> pl.Series:
    """Return GROUP with the files of one series named after the earliest."""
    files = frame.group_by(GROUP, maintain_order=True).agg(pl.col(TIME).cast(pl.Float64))
    file_times = [times.to_numpy() for times in files[TIME]]
    series_ids = pl.Series(INDEX, assign_series_ids(file_times, conventions.sampling, predicts_future_rows(spec)))
    earliest_file = pl.col(GROUP).sort_by(pl.col(TIME).list.min()).first().over(INDEX)
    names = files.with_columns(series_ids).select(earliest_file).to_series()
    return frame[GROUP].replace_strict(files[GROUP], names)


def _sort_by_time(frame: pl.DataFrame, predicts_future: bool) -> tuple[Array, Array]:
    """Return the row order (by group, by each file's first time, then by time) and the corrected times."""
    times = frame[TIME].to_numpy().astype(np.float64)
    # A segment is the rows of one group in one file.
    segment_ids = _find_first_equal_rows(frame, GROUP, FILE)
    by_segment = segment_ids.argsort(kind="stable")
    segments = np.split(by_segment, np.flatnonzero(np.diff(segment_ids[by_segment])) + 1)
    group_ids = _find_first_equal_rows(frame.select(GROUP)[[int(rows[0]) for rows in segments]], GROUP)
    segment_order = sorted(range(len(segments)), key=lambda index: (group_ids[index], times[segments[index]].min()))
    group_orders = []
    for _, indices in groupby(segment_order, group_ids.__getitem__):
        group_segments = [segments[index] for index in indices]
        group_segments = [rows[::-1] if is_newest_first(times[rows]) else rows for rows in group_segments]
        remove_clock_changes(times, np.concatenate(group_segments))
        order = np.concatenate([rows[_sort_segment(times[rows])] for rows in group_segments])
        if len(group_segments) > 1 and _is_one_series(times[order], predicts_future):
            order = order[times[order].argsort(kind="stable")]
        group_orders.append(order)
    return np.concatenate(group_orders), times


def _is_one_series(times: Array, predicts_future: bool) -> bool:
    """Return whether several files' times interleave into one series, as opposed to being parallel recordings."""
    deltas = np.diff(np.sort(times))
    if predicts_future:
        return bool(np.mean(deltas == 0) <= MAX_EXCEPTION_FRACTION)
    interval = np.median(deltas)
    return bool(deltas.all() and np.mean(np.abs(deltas - interval) > interval / 4) <= MAX_EXCEPTION_FRACTION)


def _sort_segment(times: Array) -> Array | slice:
    """Return the order of one segment's rows. Where the clock restarts, the two recordings are not interleaved."""
    deltas = np.diff(times, prepend=times[0])
    if not (deltas < 0).any():
        return slice(None)
    order = times.argsort(kind="stable")
    run_ids = np.cumsum(deltas < 0)  # Of the ascending runs.
    run_count = run_ids[-1] + 1
    if len(times) < MIN_RECORDING_ROWS * run_count or not (deltas > 0).any():
        return order
    # Rows that merely arrived late fill gaps. Another recording has the median interval, so its rows overlap others.
    interval = np.median(deltas[deltas > 0])
    later_rows = np.maximum(order[1:], order[:-1])
    overlaps = (np.diff(times[order]) < MAX_OVERLAP_DELTA * interval) & (np.diff(run_ids[order]) != 0)
    overlaps &= deltas[later_rows] < MIN_GAP_FACTOR * interval
    is_restart = np.bincount(run_ids[later_rows[overlaps]], minlength=run_count) >= MIN_OVERLAPPING_ROWS
    return np.lexsort((times, is_restart.cumsum()[run_ids]))


def _find_first_equal_rows(frame: pl.DataFrame, *columns: str) -> Array:
    """Return, for each row, the index of the first row that has the same values in `columns`."""
    indexed = frame.select(columns).with_row_index(INDEX)
    return indexed.select(pl.col(INDEX).min().over(columns)).to_series().to_numpy()


def _get_group_names(frame: pl.DataFrame, spec: Spec) -> pl.Series:
    """Return the group column, or else each record's file name. In a `.ts` file the case number is appended."""
    if GROUP in frame.columns:
        return frame[GROUP]
    runs = frame[FILE].rle().struct.unnest()
    paths = runs["value"].cast(pl.String)
    base_names = pl.Series([Path(path).name for path in paths])
    run_names = base_names if base_names.n_unique() == paths.n_unique() else paths
    names = run_names.gather(np.arange(len(runs)).repeat(runs["len"]))
    return names + ":" + frame[ROW].cast(pl.String) if spec.format == "ts" else names
