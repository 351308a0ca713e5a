"""Converts a series' records to examples: complete sequences, or windows that lie within one."""

from dataclasses import replace

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import CASE, FILE, GROUP, INSERTED, ROW, SEQUENCE, TIME, get_run_ids
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.series.window_bounds import compute_window_bounds
from rnnbuild.data.spec_queries import predicts_future_rows
from rnnbuild.errors import format_list
from rnnbuild.spec import Spec
from rnnbuild.spec.task import OutputAxis, Task
from rnnbuild.utils.arrays import Array


def build_series_examples(
    records: pl.DataFrame,
    values: Array,
    targets: Array | None,
    mask: Array,
    spec: Spec,
    warnings: list[str],
    keep_short: bool = False,
) -> Examples:
    """Return the examples of the records in `mask`. `values` and `targets` have a row for each record.

    With `keep_short`, a file that is shorter than a window is one example.
    """
    sequence_ids = get_run_ids(records[SEQUENCE])
    starts = np.flatnonzero(mask & np.diff(np.where(mask, sequence_ids, -1), prepend=-1).astype(bool))
    stops = np.flatnonzero(mask & np.diff(np.where(mask, sequence_ids, -1), append=-1).astype(bool)) + 1
    sequences = Ragged(values, starts, stops - starts)
    if (window := spec.data.window) is None:
        inputs = sequences
    elif not predicts_future_rows(spec):
        inputs = _build_labelled_windows(records, sequences, window, spec, warnings, keep_short)
    elif targets is None:
        inputs = _build_latest_windows(records, sequences, window, warnings)
    else:
        # Only the targets must lie in the split. The inputs may start before it.
        earliest_rows = np.maximum(np.searchsorted(sequence_ids, sequence_ids[starts]), starts - window)
        bounds = compute_window_bounds(earliest_rows, stops - spec.task.horizon, window, spec.data.stride or 1)
        inputs = Ragged(values, *bounds)
        if INSERTED in records.columns:  # An interpolated last row would leak the target that follows it.
            inputs = inputs[~records[INSERTED].to_numpy()[inputs.starts + window - 1]]
    examples = Examples(inputs, origins=_get_origins(records, inputs, spec))
    return examples if targets is None else _attach_targets(examples, targets, spec.task, warnings)


def split_into_windows(sequences: Ragged, spec: Spec, keep_short: Array | bool) -> Ragged:
    """Return the windows of each sequence. With `keep_short`, for all or for each, a shorter one is one window."""
    assert spec.data.window and spec.data.stride
    bounds = compute_window_bounds(
        sequences.starts,
        sequences.starts + sequences.lengths,
        spec.data.window,
        spec.data.stride,
        cover_all_rows=spec.task.predicts_each_step,
        keep_short=keep_short,
    )
    return Ragged(sequences.values, *bounds)


def _build_labelled_windows(
    records: pl.DataFrame, sequences: Ragged, window: int, spec: Spec, warnings: list[str], keep_short: bool
) -> Ragged:
    """Return the windows of a task whose targets lie within the window, and warn of rows that are in none."""
    file_ids = get_run_ids(records[FILE])
    is_kept = (np.bincount(file_ids)[file_ids[sequences.starts]] == sequences.lengths) & keep_short
    is_unused = (sequences.lengths < window) & ~is_kept
    if not spec.task.predicts_each_step and is_unused.any():
        groups = format_list(records[GROUP].gather(sequences.starts[is_unused]).unique(maintain_order=True), 5)
        row_count = sequences.lengths[is_unused].sum()
        warnings.append(f"{row_count:,} rows of {groups} are in sequences shorter than a window, and are unused.")
    return split_into_windows(sequences, spec, is_kept)


def _build_latest_windows(records: pl.DataFrame, sequences: Ragged, window: int, warnings: list[str]) -> Ragged:
    """Return the last `window` rows of each series, from which its future is predicted."""
    stops = sequences.starts + sequences.lengths
    is_last = _find_last_sequences(records, sequences.starts, stops)
    lengths = np.minimum(sequences.lengths, window)[is_last]
    if short_count := np.count_nonzero(lengths < window):
        warnings.append(
            f"{short_count:,} forecasts are from under {window} consecutive rows, one from {lengths.min()}."
        )
    return Ragged(sequences.values, stops[is_last] - lengths, lengths)


def _find_last_sequences(records: pl.DataFrame, starts: Array, stops: Array) -> Array:
    """Return whether each sequence ends a series: its group's last, or one that the next file's times overlap."""
    is_last = np.diff(get_run_ids(records[GROUP])[starts], append=-1) != 0
    if TIME in records.columns:
        times, file_ids = records[TIME].to_numpy(), get_run_ids(records[FILE])
        last_rows, next_rows = stops[:-1] - 1, starts[1:]
        is_last[:-1] |= (times[next_rows] < times[last_rows]) & (file_ids[next_rows] != file_ids[last_rows])
    return is_last


def _attach_targets(examples: Examples, targets: Array, task: Task, warnings: list[str]) -> Examples:
    """Return `examples` with their targets, except those whose targets are missing. `targets` is for each record."""
    inputs = examples.inputs
    stops = inputs.starts + inputs.lengths
    if task.output_axis is OutputAxis.STEP:
        return replace(examples, targets=Ragged(targets, inputs.starts, inputs.lengths))
    if task.has_labels:
        return replace(examples, targets=_find_majority_labels(targets, inputs.starts, stops))
    # A value that was missing or filled in is never a target.
    missing_before = np.concatenate([[0], np.isnan(targets).any(axis=1).cumsum()])
    if task.output_axis is OutputAxis.HORIZON:
        examples = replace(examples, targets=Ragged(targets, stops, np.full(len(stops), task.horizon)))
        has_target = missing_before[stops + task.horizon] - missing_before[stops] < task.horizon
    else:
        examples = replace(examples, targets=targets[stops - 1])
        has_target = missing_before[stops] == missing_before[stops - 1]
    if has_target.all():
        return examples
    warnings.append(f"{(~has_target).sum():,} examples were dropped for a missing target.")
    return examples[np.flatnonzero(has_target)]


def _find_majority_labels(labels: Array, starts: Array, stops: Array) -> Array:
    """Return the most frequent label of each window. The lowest label index wins a tie."""
    if labels.ndim == 2:  # Multi-label: each column is binary.
        columns = [_find_majority_labels(column.astype(int), starts, stops) for column in labels.T]
        return np.stack(columns, axis=1).astype(np.float32)
    # Most windows lie within one run of a label, and need no count.
    changes, majority = np.flatnonzero(np.diff(labels)), labels[starts]
    mixed = np.flatnonzero(np.searchsorted(changes, starts) < np.searchsorted(changes, stops - 1))
    if not len(mixed):
        return majority
    starts, stops = starts[mixed], stops[mixed]
    max_votes = np.zeros(len(mixed), np.int64)
    for rows in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        # Only the windows that contain this label are visited, so the cost does not grow with the number of labels.
        first_windows = np.searchsorted(stops, rows, side="right")
        stop_windows = np.searchsorted(starts, rows, side="right")
        first_windows[1:] = np.maximum(first_windows[1:], stop_windows[:-1])
        counts = np.maximum(stop_windows - first_windows, 0)
        windows = np.arange(counts.sum()) + np.repeat(first_windows - (counts.cumsum() - counts), counts)
        votes = np.searchsorted(rows, stops[windows]) - np.searchsorted(rows, starts[windows])
        if (is_new_max := votes > max_votes[windows]).any():
            majority[mixed[windows[is_new_max]]] = labels[rows[0]]
            max_votes[windows[is_new_max]] = votes[is_new_max]
    return majority


def _get_origins(records: pl.DataFrame, inputs: Ragged, spec: Spec) -> dict[str, Array]:
    """Return what identifies each example's input. `file` is that of its last row."""
    origins = {}
    first_rows, last_rows = inputs.starts, inputs.starts + inputs.lengths - 1
    has_several_files = records[FILE].n_unique() > 1
    if spec.data.group or (spec.data.window and spec.format == "table" and has_several_files):
        origins["group"] = _intern_strings(records[GROUP].gather(first_rows))
    if spec.format == "folders" or has_several_files:
        first_files, last_files = records[FILE].gather(first_rows), records[FILE].gather(last_rows)
        origins["file"] = _intern_strings(last_files)
        if (first_files != last_files).any():
            origins["first_file"] = _intern_strings(first_files)
    row_numbers = records[ROW].to_numpy()
    if CASE in records.columns:
        origins["case"] = row_numbers[first_rows]
        row_numbers = records.select(pl.int_range(pl.len()).over(FILE, CASE) + 1).to_series().to_numpy()
    origins["rows"] = np.stack([row_numbers[first_rows], row_numbers[last_rows]], axis=1)
    return origins


def _intern_strings(values: pl.Series) -> Array:
    """Return an object array with one string object for each run, since millions of windows can share a name."""
    runs = values.cast(pl.String).rle().struct.unnest()
    return np.repeat(runs["value"].to_numpy(), runs["len"].to_numpy())
