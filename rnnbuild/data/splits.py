"""Gives every record its part, before any window is cut, so that no row serves two parts."""

from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rnnbuild.data.frame import CASE, FILE, GROUP, ROW, SEQUENCE, TEXT, target_column
from rnnbuild.data.order import cuts_windows, get_file_names, may_join_files
from rnnbuild.data.roles import predicts_one_label, target_names
from rnnbuild.errors import RnnbuildError, suggestion
from rnnbuild.spec import Spec
from rnnbuild.spec.data import Groups, Rows, as_list

Flags = np.ndarray[Any, np.dtype[np.bool_]]
Integers = np.ndarray[Any, np.dtype[np.int64]]

FEWEST_GROUPS = 3  # One for each part.
SPLIT_SEED = 0  # Not the spec's seed, so that runs with other seeds are scored on the same examples.


def split(records: pl.DataFrame, spec: Spec, file_rows: dict[str, int]) -> dict[str, Flags]:
    """Which of the training files' records belong to each part. `file_rows` counts rows before any was dropped."""
    rules = {part: getattr(spec.data, part) for part in ("test", "validation")}
    rules = {part: rule for part, rule in rules.items() if rule and not spec.data.files(part)}
    free = np.ones(len(records), bool)
    parts = {}
    # Rows and groups that are named come first; shares and counts are taken from what is left.
    for part, rule in sorted(rules.items(), key=lambda item: not isinstance(item[1], Rows | Groups)):
        if isinstance(rule, Rows):
            chosen = _numbered_rows(records, file_rows, *rule.rows, part)
        elif isinstance(rule, Groups):
            names = get_file_names(records, spec) if may_join_files(records, spec) else records[GROUP]
            chosen = _named_groups(names, rule.groups, part)
        elif isinstance(rule, int):
            chosen = _last_rows(records, free, rule, spec)
        else:
            chosen = _share(records, free, rule, spec)
        if (chosen & ~free).any():
            raise RnnbuildError("`data.validation` and `data.test` share rows.")
        parts[part], free = chosen, free & ~chosen
    if spec.head == "forecast":  # It must not learn from what comes after the rows that it is scored on.
        groups = run_numbers(records[GROUP])
        free &= _running_total(~free, groups) == 0
    if not free.any():
        raise RnnbuildError("`data.validation` and `data.test` leave nothing to train on.")
    return {"train": free} | parts


def run_numbers(values: pl.Series) -> Integers:
    return values.rle_id().to_numpy().astype(np.int64)


def _running_total(values: Any, runs: Integers) -> Any:
    """A cumulative sum that starts again with each run."""
    totals = np.cumsum(values)
    firsts = np.flatnonzero(np.diff(runs, prepend=runs[0] - 1))
    return totals - np.repeat((totals - values)[firsts], np.diff(firsts, append=len(runs)))


def _remaining(weights: Any, runs: Integers) -> Any:
    return _running_total(weights[::-1], runs[::-1])[::-1]


def _numbered_rows(records: pl.DataFrame, file_rows: dict[str, int], first: int, last: int, part: str) -> Flags:
    """Rows are counted through all the training files, in the order in which they were read."""
    before = dict(zip(file_rows, accumulate(file_rows.values(), initial=0), strict=False))
    numbers = (records[ROW] + records[FILE].cast(pl.String).replace_strict(before, default=0)).to_numpy()
    if last > (total := sum(file_rows.values())):
        raise RnnbuildError(f"`data.{part}` ends at row {last:,}, but there are only {total:,}.")
    return (first <= numbers) & (numbers <= last)


def _named_groups(groups: pl.Series, names: list[str], part: str) -> Flags:
    known = groups.unique(maintain_order=True).to_list()
    chosen = []
    for name in names:
        matches = (
            [name] if name in known else [group for group in known if name in (Path(group).name, Path(group).stem)]
        )
        if not matches:
            raise RnnbuildError(
                f"`data.{part}` names the group {name!r}, which is not there. {suggestion(name, known)}"
            )
        chosen += matches
    return groups.is_in(chosen).to_numpy()


def _last_rows(records: pl.DataFrame, free: Flags, count: int, spec: Spec) -> Flags:
    """In a format with cases, whole cases are counted. A forecast takes them from each group."""
    sequences = run_numbers(records[SEQUENCE])
    ends = np.diff(sequences, append=-1) != 0 if CASE in records.columns else True
    runs = run_numbers(records[GROUP]) if spec.head == "forecast" else np.zeros_like(sequences)
    chosen = free & (_remaining(free & ends, runs) <= count)
    if not cuts_windows(spec):
        chosen = np.isin(sequences, sequences[chosen])  # An example is never cut in two.
    return chosen


def _share(records: pl.DataFrame, free: Flags, share: float, spec: Spec) -> Flags:
    if spec.head == "language":
        return _ends(
            records[TEXT].str.len_chars().to_numpy().astype(np.int64), np.zeros(len(free), np.int64), free, share
        )
    ones = np.ones(len(free), np.int64)
    if spec.head == "forecast":
        return _ends(ones, run_numbers(records[GROUP]), free, share, at_least=getattr(spec.model.head, "horizon", 1))

    single_label = spec.head == "classify" and predicts_one_label(spec)
    labels = _numbered(records[target_column(target_names(spec)[0])]) if single_label else np.zeros_like(ones)
    windowed = cuts_windows(spec)
    # Where a group is one example, duplicates must be kept together instead.
    if windowed or (spec.data.group and (spec.reads_text or records[GROUP].n_unique() < records[SEQUENCE].n_unique())):
        groups = _numbered(records[GROUP])
        if groups.max() + 1 >= FEWEST_GROUPS and (chosen := _whole_units(groups, labels, free, share)).any():
            return chosen
    if not windowed:
        return _whole_units(_duplicates_together(records, spec), labels, free, share)
    window, sequences = spec.data.window or 1, run_numbers(records[SEQUENCE])
    if single_label and (chosen := _ends_of_labels(labels, sequences, free, share, window)).any():
        return chosen
    return _ends(ones, run_numbers(records[GROUP]), free, share, at_least=window)


def _numbered(values: pl.Series) -> Integers:
    """Equal values get equal numbers, in order of first appearance."""
    firsts = values.to_frame("value").with_row_index().select(pl.col("index").min().over("value")).to_series()
    return firsts.rank("dense").to_numpy().astype(np.int64) - 1


def _duplicates_together(records: pl.DataFrame, spec: Spec) -> Integers:
    inputs = pl.col(TEXT).str.to_lowercase() if spec.reads_text else pl.struct(as_list(spec.data.features))
    content = pl.struct(inputs.hash().alias("input"), pl.int_range(pl.len()).alias("step")).hash().sum()
    return _numbered(records.select(content.over(SEQUENCE)).to_series())


def _ends(weights: Integers, runs: Integers, free: Flags, share: float, at_least: int = 0) -> Flags:
    """The end of each run, unless that would be all that is left of it."""
    wanted = np.maximum(np.round(share * np.bincount(runs, weights)), at_least)
    wanted *= wanted < np.bincount(runs, weights * free)
    return free & (_remaining(weights * free, runs) - weights / 2 < wanted[runs])


def _whole_units(units: Integers, labels: Integers, free: Flags, share: float) -> Flags:
    """A share of the units, spread evenly over the labels. Every label keeps a unit for training."""
    frame = pl.DataFrame({"unit": units, "label": labels}).filter(free)
    summary = frame.group_by("unit", maintain_order=True).agg(pl.col("label").unique().sort())
    numbers, held = summary["unit"].to_numpy(), summary["label"].to_list()
    strata = np.array([own[0] if len(own) == 1 else -1 for own in held])
    order = np.lexsort((np.random.default_rng(SPLIT_SEED).permutation(len(numbers)), strata))
    wanted = max(1, round(share * (units.max() + 1)))
    holders = np.bincount([label for own in held for label in own])
    chosen: list[int] = []
    for passed, index in enumerate(order):
        due = int((passed + 0.5) * wanted / len(order) + 0.5)
        if len(chosen) < due and all(holders[label] > 1 for label in held[index]):
            holders[held[index]] -= 1
            chosen.append(numbers[index])
    return free & np.isin(units, chosen)


def _ends_of_labels(labels: Integers, sequences: Integers, free: Flags, share: float, window: int) -> Flags:
    """The end of each run of a label. Where that is less than a window, the end of every few runs."""
    starts = np.flatnonzero(np.diff(np.stack([labels, sequences, free]), prepend=-1).any(axis=0))
    stops = np.append(starts[1:], len(labels))
    usable = free[starts] & (stops - starts >= window)
    spare_windows = np.bincount(labels[starts], usable * ((stops - starts) // window)) - 1
    scale = np.bincount(labels) / np.maximum(np.bincount(labels, free), 1)  # The share is of all rows.
    owed = np.zeros(labels.max() + 1)
    chosen = np.zeros(len(labels), bool)
    for start, stop in zip(starts[usable][::-1], stops[usable][::-1], strict=True):
        label = labels[start]
        owed[label] += share * scale[label] * (stop - start)
        taken = min(stop - start, max(window, round(owed[label])))
        lost = (stop - start) // window - (stop - start - taken) // window
        if owed[label] > 0 and lost <= spare_windows[label]:
            chosen[stop - taken : stop] = True
            owed[label] -= taken
            spare_windows[label] -= lost
    return chosen
