"""Reads a CSV file for the exported `run.py`, into which this module is copied. It needs only NumPy.

It handles clean files, with the results of `rnnbuild predict`. Whatever that command would have to repair is an error.
"""

import csv
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnbuild.data.columns.matching import find_columns
from rnnbuild.data.conventions import LONG_DELTA, Conventions, Sampling, assign_series_ids, is_newest_first
from rnnbuild.data.series.clock_changes import remove_clock_changes
from rnnbuild.export.formats.tflite_runner_times import parse_times

PREDICT_ADVICE = "Use `rnnbuild predict` for such a file."


class Recording(NamedTuple):
    group: str | None
    row_numbers: list[int]  # Counted from 1, without the header and empty rows.
    rows: list[list[str]]  # The features of each step.
    times: Any = None


def read_recordings(path: str, metadata: dict[str, Any], predicts_future: bool = False) -> list[Recording]:
    """Return each group's rows in order of time. A file that lacks the time column is assumed to be in order."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        lines = ([value.strip() for value in line] for line in csv.reader(file, skipinitialspace=True))
        header, *table = [line for line in lines if any(line)] or [[]]
    if any(any(line[len(header) :]) for line in table):
        raise ValueError(f"{path} has a row with more fields than its header.")

    def read_column(name: str) -> list[str]:
        if len(matches := find_columns(header, name)) != 1:
            raise ValueError(f"{path} must be comma-separated and have one column {name!r}.")
        index = header.index(matches[0])
        values = [line[index] if index < len(line) else "" for line in table]
        if not (values and all(values)):
            raise ValueError(f"{path} has a missing value in column {name!r}.")
        return values

    data, conventions = metadata["spec"]["data"], _get_conventions(metadata)
    columns = [read_column(name) for name in metadata["features"]]
    if (data.get("decimal") or conventions.decimal) == ",":
        _require_decimal_points(path, columns)
    time_names = [data["time"]] if isinstance(data.get("time"), str) else data.get("time") or []
    times = None
    if any(find_columns(header, name) for name in time_names):
        times = _read_times(path, {name: read_column(name) for name in time_names}, data, conventions.date_order)
    has_groups = data.get("group") and find_columns(header, data["group"])
    indices_by_group: dict[str | None, list[int]] = {}
    for index, group in enumerate(read_column(data["group"]) if has_groups else [None] * len(table)):
        indices_by_group.setdefault(group and unicodedata.normalize("NFC", group), []).append(index)

    recordings = []
    for group, indices in indices_by_group.items():
        group_times = None
        if times is not None:
            indices = _sort_by_time(path, indices, times)
            group_times = times[indices]
            _check_sampling(path, group_times, conventions.sampling, metadata, predicts_future)
        rows = [[column[index] for column in columns] for index in indices]
        recordings.append(Recording(group, [index + 1 for index in indices], rows, group_times))
    return recordings


def require_separate_series(paths: list[str], metadata: dict[str, Any], predicts_future: bool) -> None:
    """Raise ValueError if one file continues another. `run.py` reads each alone, but `predict` would join them."""
    conventions = _get_conventions(metadata)
    if len(paths) < 2 or not metadata["window"] or not conventions.joins_files:
        return
    times_by_group: dict[str | None, list[Any]] = {}
    for path in paths:
        for recording in read_recordings(path, metadata, predicts_future):
            if recording.times is not None and (recording.group or conventions.joins_ungrouped_files):
                times_by_group.setdefault(recording.group, []).append(recording.times)
    for file_times in times_by_group.values():
        if len(file_times) < 2:
            continue
        series_ids = assign_series_ids(file_times, conventions.sampling, predicts_future)
        if len(set(series_ids)) < len(file_times):
            raise ValueError("A series continues from one file to another. Concatenate them, or use `predict`.")


def _get_conventions(metadata: dict[str, Any]) -> Conventions:
    return Conventions.from_dict(metadata["encoding"].get("conventions", {}))  # Format 1 stores none.


def _require_decimal_points(path: str, columns: list[list[str]]) -> None:
    """Raise ValueError if points may be thousands separators, as after training on decimal commas.

    `1.443` can then mean 1443, unless a value such as `1.5` disproves it.
    """
    with_points = [value for column in columns for value in column if re.fullmatch(r"[-+]?\d*\.\d+", value)]
    if with_points and all(re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", value) for value in with_points):
        raise ValueError(f"In {path}, {with_points[0]!r} can be read two ways. {PREDICT_ADVICE}")


def _read_times(path: str, columns: dict[str, list[str]], data: dict[str, Any], date_order: str | None) -> Any:
    try:
        return parse_times(columns, data.get("time_format"), date_order)
    except ValueError as error:
        raise ValueError(
            f"The times in {path} are neither in ISO form nor as in the training data ({error}). {PREDICT_ADVICE}"
        ) from None


def _sort_by_time(path: str, indices: list[int], times: Any) -> list[int]:
    """Return `indices` oldest first, and correct `times` for daylight saving. Raise ValueError for shuffled rows."""
    if is_newest_first(times[indices]):
        indices = indices[::-1]
    remove_clock_changes(times, np.array(indices))
    if not (np.diff(times[indices]) >= 0).all():
        raise ValueError(f"The rows of {path} are not in order of time. {PREDICT_ADVICE}")
    return indices


def _check_sampling(path: str, times: Any, sampling: Sampling, metadata: dict[str, Any], predicts_future: bool) -> None:
    """Raise ValueError if a window would span a gap, or have another interval than the training data."""
    data, window = metadata["spec"]["data"], metadata["window"]
    first_row = max(len(times) - window, 0) if predicts_future else 0  # A forecast reads only the last window.
    deltas = np.diff(times)
    is_closure = sampling.find_closures(times[1:], deltas)
    deltas = deltas[first_row:][~is_closure[first_row:]]
    if not deltas.any():
        return

    interval, has_repeats = np.median(deltas[deltas > 0]), not deltas.all()
    if predicts_future and sampling.regular:  # Each row must then be exactly one interval.
        has_gap = deltas.max() > interval * LONG_DELTA or has_repeats
    else:
        has_gap = deltas.max() > interval * sampling.gap_factor
    if has_gap and window and data.get("max_gap") != "none":
        raise ValueError(f"{path} has a gap in time or a repeated time. {PREDICT_ADVICE}")
    if sampling.interval_range and data.get("check_interval") is not False:
        actual = deltas.mean() if has_repeats else interval
        expected, differs = sampling.compare_intervals(actual, len(deltas))
        if differs:
            raise ValueError(
                f"{path} has a row every {actual:.4g}, but the training data had one every {expected:.4g}."
            )
