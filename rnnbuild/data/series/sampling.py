"""Learns a series' sampling interval, checks new data against it, and classifies the time deltas between rows."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from rnnbuild.data.conventions import (
    DAY_SECONDS,
    LONG_DELTA,
    MAX_CONSECUTIVE_CLOSURES,
    MAX_INTERVAL_RATIO,
    MIN_GAP_FACTOR,
    Sampling,
    find_long_runs,
)
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data, parse_duration
from rnnbuild.utils.arrays import Array

MAX_SAMPLED_DELTAS = 500_000
GRID_TOLERANCE = 0.25
MIN_GRID_FRACTION = 0.9
MIN_SINGLE_STEP_FRACTION = 0.5
MIN_DELTAS_FOR_SPREAD = 20
MAX_ROWS_PER_EXACT_TIME = 1.5  # A higher mean shows a coarse clock, and a lower one duplicated rows.
MIN_CLOSURE_FRACTION = 0.6
MIN_CLOSURE_COUNT = 2
MIN_STEADY_DELTAS = 8  # This many consecutive deltas that are equal within the tolerance are a sampling interval.
STEADY_TOLERANCE = 0.02
MAX_SLOWER_FRACTION = 0.1
EPOCH_RANGE = (6e8, 4e9)  # Seconds since 1970 that are plausible timestamps: 1989 to 2096.


class Timeline(NamedTuple):
    """Arrays with an entry for each record, in order."""

    times: Array
    deltas: Array  # Since the previous record of the group. NaN for a group's first.
    groups: Array  # Indices that increase from 0.
    measured: Array  # Whether the delta is evidence of the sampling interval.


class Gaps(NamedTuple):
    """Arrays with an entry for each record, about the delta that precedes it."""

    is_gap: Array
    missing_counts: Array  # Rows of a regular series that are missing before the record, in a delta that is no gap.


def learn_sampling(timeline: Timeline, find_closures: bool) -> Sampling:
    """Return the timing of the training records. Only a forecast reads across closures such as nights."""
    if not timeline.measured.any():
        return Sampling()
    sample = _sample_deltas(timeline)
    grid_steps = sample.select(pl.col("delta") / _build_grid_interval_expression().over("group")).to_series().to_numpy()
    on_grid = np.abs(grid_steps - np.rint(grid_steps)) < GRID_TOLERANCE
    is_short = grid_steps < 2 * MIN_GAP_FACTOR  # A long outage need not end on the grid.
    sampling = Sampling(day_length=_infer_day_length(timeline.times))
    sampling.regular = bool(
        np.mean(on_grid[is_short]) >= MIN_GRID_FRACTION
        and np.mean(on_grid & (np.rint(grid_steps) == 1)) >= MIN_SINGLE_STEP_FRACTION
    )
    intervals = _estimate_intervals(timeline, sampling)
    if len(sample) >= MIN_DELTAS_FOR_SPREAD:
        lower, upper = np.quantile(sample["delta"].to_numpy() / intervals[sample["group"]], (0.25, 0.75))
        sampling.log_spread = math.log(upper / lower)
        if not sampling.regular:
            # An outlier fence on the logarithms, which the long tail of irregular intervals rarely passes.
            sampling.gap_factor = max(MIN_GAP_FACTOR, float(upper * (upper / lower) ** 2))
    row_intervals = _estimate_row_intervals(timeline, sampling, timeline.groups if sampling.regular else None)[0]
    if not np.isnan(row_intervals).all():
        sampling.interval_range = float(np.nanmin(row_intervals)), float(np.nanmax(row_intervals))
    if find_closures and sampling.regular:
        sampling.opening_times = _find_opening_times(timeline, intervals, sampling)
    return sampling


def check_interval(timeline: Timeline, sampling: Sampling, sources: pl.Series) -> None:
    """Raise RnnbuildError if the records are sampled at another interval than the training data was."""
    timeline = timeline._replace(measured=timeline.measured & ~sampling.find_closures(timeline.times, timeline.deltas))
    if sampling.interval_range is None or not timeline.measured.any():
        return
    # The groups of an irregular series differ by chance, so they are tested together.
    intervals, counts = _estimate_row_intervals(timeline, sampling, timeline.groups if sampling.regular else None)
    expected, differs = sampling.compare_intervals(intervals, counts[0])
    # One long delta can be a gap. Two or more show an interval.
    is_mismatched = differs & ((counts > 1) | (intervals < expected))
    for group in np.flatnonzero(is_mismatched):
        source = sources[int(np.searchsorted(timeline.groups, group))]
        raise RnnbuildError(
            f"{source} has a row every {intervals[group]:.4g}, but the training data had one every "
            f"{expected[group]:.4g} (in seconds, or the time column's own unit). Resample it, or set "
            "`data.check_interval` to false to read each row as one step regardless."
        )


def check_constant_interval(timeline: Timeline, sampling: Sampling, sources: pl.Series, is_training: bool) -> None:
    """Raise RnnbuildError if the sampling interval changes within a series, so that a step would have two meanings.

    A short range at a multiple of the interval is only missing rows, unless a new forecast would start from it.
    """
    if not timeline.measured.any():
        return
    deltas, intervals = timeline.deltas, _estimate_intervals(timeline, sampling)[timeline.groups]
    steps = deltas / intervals
    is_different = timeline.measured & ((steps > MAX_INTERVAL_RATIO) | (steps < 1 / MAX_INTERVAL_RATIO))
    is_steady = np.abs(np.diff(deltas, prepend=np.nan)) <= STEADY_TOLERANCE * deltas
    if not (is_changed := find_long_runs(is_different & is_steady, MIN_STEADY_DELTAS - 1)).any():
        return
    if sampling.regular and is_changed.mean() <= MAX_SLOWER_FRACTION:
        is_multiple = (steps > 1) & (np.abs(steps - np.rint(steps)) < GRID_TOLERANCE)
        ends_group = np.diff(timeline.groups, append=-1) != 0
        is_changed &= ~is_multiple | (ends_group & (not is_training))
    for index in np.flatnonzero(is_changed).tolist():
        raise RnnbuildError(
            f"{sources[index]} has a row every {intervals[index]:.4g} in one range and every {deltas[index]:.4g} in "
            "another (in seconds, or the time column's own unit), but a forecast's step is one interval. Resample it, "
            "or set `data.check_interval` to false."
        )


def find_gaps(timeline: Timeline, sampling: Sampling, data: Data, keeps_repeats: bool) -> Gaps:
    """Return which deltas split the series, and how many rows are missing from the others.

    With `keeps_repeats`, rows with one timestamp are consecutive samples of a coarse clock, and not duplicates.
    """
    zero_counts = np.zeros(len(timeline.times), np.int8)
    if data.max_gap == "none" or not timeline.measured.any():
        return Gaps(zero_counts.astype(bool), zero_counts)
    intervals = _estimate_intervals(timeline, sampling)
    rows_per_time = _estimate_rows_per_time(timeline, timeline.groups)
    if sampling.regular and sampling.interval_range and data.check_interval is not False:
        # The estimate from a short file can be the length of a gap.
        intervals = np.fmin(intervals, MAX_INTERVAL_RATIO * sampling.interval_range[1] * rows_per_time)
    steps = timeline.deltas / intervals[timeline.groups]
    if keeps_repeats and (timeline.deltas == 0).any():
        # The delta after a timestamp covers all of its rows, even where the clock is coarser than usual.
        first_rows = np.flatnonzero(timeline.deltas != 0)
        steps[first_rows[1:]] /= np.fmax(np.diff(first_rows) / rows_per_time[timeline.groups[first_rows[1:]]], 1)
    steps[sampling.find_closures(timeline.times, timeline.deltas)] = 1
    if data.max_gap in (None, "auto"):
        is_gap = steps > sampling.gap_factor + (GRID_TOLERANCE if sampling.regular else 0)
    else:
        max_gap = parse_duration(data.max_gap) * sampling.day_length / DAY_SECONDS
        is_gap = (steps > 1) & (timeline.deltas > max_gap)
    if not sampling.regular or not (has_missing_rows := (steps > LONG_DELTA) & ~is_gap).any():
        return Gaps(is_gap, zero_counts)
    return Gaps(is_gap, np.where(has_missing_rows, np.rint(steps) - 1, 0).astype(np.int64))


def _sample_deltas(timeline: Timeline) -> pl.DataFrame:
    """Return the `group` and the `delta` of the measured records, or of a random sample if there are many."""
    indices = np.flatnonzero(timeline.measured)
    if len(indices) > MAX_SAMPLED_DELTAS:
        indices = indices[np.random.default_rng(0).integers(len(indices), size=MAX_SAMPLED_DELTAS)]
    return pl.DataFrame({"group": timeline.groups[indices], "delta": timeline.deltas[indices]})


def _build_grid_interval_expression() -> pl.Expr:
    """Return an expression for the median of the single steps, which missing rows do not lengthen."""
    delta = pl.col("delta")
    return delta.filter(delta < LONG_DELTA * delta.quantile(0.25, "lower")).median()


def _estimate_intervals(timeline: Timeline, sampling: Sampling) -> Array:
    """Return each group's typical positive delta. A group with none gets that of all groups."""
    sample = _sample_deltas(timeline)
    statistic = _build_grid_interval_expression() if sampling.regular else pl.col("delta").median()
    by_group = sample.group_by("group").agg(statistic)
    intervals = np.full(timeline.groups[-1] + 1, sample.select(statistic).item())
    intervals[by_group["group"]] = by_group["delta"]
    return intervals


def _estimate_row_intervals(timeline: Timeline, sampling: Sampling, groups: Array | None) -> tuple[Array, Array]:
    """Return the time per row and the number of deltas, for each of `groups` or else for all records as one.

    Under a coarse clock several rows share a timestamp, and so share its interval.
    """
    groups = np.zeros(len(timeline.times), np.int8) if groups is None else groups
    intervals = _estimate_intervals(timeline._replace(groups=groups), sampling)
    counts = np.bincount(groups[timeline.measured], minlength=len(intervals))
    return np.where(counts > 0, intervals / _estimate_rows_per_time(timeline, groups), np.nan), counts


def _estimate_rows_per_time(timeline: Timeline, groups: Array) -> Array:
    """Return the mean number of rows with one timestamp for each of `groups`, or 1 where repeats are exceptions.

    It is NaN for a group that has repeats and no complete timestamp.
    """
    group_count = int(groups[-1]) + 1
    if not (is_repeat := timeline.deltas == 0).any():
        return np.ones(group_count)
    first_rows = np.flatnonzero(~is_repeat)
    row_counts, row_groups = np.diff(first_rows, append=len(groups)), groups[first_rows]
    # A recording can start and end within a timestamp, so its first and last are not counted.
    is_complete = (timeline.deltas[first_rows] > 0) & np.append(timeline.deltas[first_rows[1:]] > 0, False)
    complete = pl.DataFrame({"group": row_groups, "rows": row_counts}).filter(is_complete)
    typical = pl.col("rows").quantile(0.5, "higher")  # An outage can also truncate a timestamp.
    is_typical = (pl.col("rows") - typical).abs() <= pl.max_horizontal(typical * GRID_TOLERANCE, 1)
    by_group = complete.group_by("group").agg(pl.col("rows").filter(is_typical).mean())
    means = np.where(np.bincount(groups[is_repeat], minlength=group_count) > 1, np.nan, 1)
    means[by_group["group"]] = by_group["rows"]
    return np.where(means <= MAX_ROWS_PER_EXACT_TIME, 1, means)


def _infer_day_length(times: Array) -> float:
    """Return a day in the unit of `times`, which may be milliseconds to nanoseconds since 1970."""
    units = (unit for unit in (1e3, 1e6, 1e9) if EPOCH_RANGE[0] < times[0] / unit < EPOCH_RANGE[1])
    return DAY_SECONDS * next(units, 1)


def _find_opening_times(timeline: Timeline, intervals: Array, sampling: Sampling) -> list[float]:
    """Return the times of day at which a long delta ends on most days, or in most weeks."""
    interval, day_length = float(np.median(intervals)), sampling.day_length
    if interval > MAX_INTERVAL_RATIO * day_length:
        return []
    resolution = sampling.get_resolution()
    is_long = timeline.deltas > LONG_DELTA * intervals[timeline.groups]
    resume_times = timeline.times[is_long & ~find_long_runs(is_long, MAX_CONSECUTIVE_CLOSURES + 1)]
    opening_times: set[float] = set()
    for period in (day_length, 7 * day_length):
        if interval > period / 2:
            continue
        period_count = np.count_nonzero((np.diff(timeline.times // period) != 0) & (np.diff(timeline.groups) == 0))
        bins = np.rint(resume_times % period / resolution) % round(period / resolution)
        for bin_index, count in zip(*np.unique(bins, return_counts=True), strict=True):
            if count >= max(MIN_CLOSURE_FRACTION * period_count, MIN_CLOSURE_COUNT):
                opening_times.add(float(np.median(resume_times[bins == bin_index] % day_length)))
    return sorted(opening_times)
