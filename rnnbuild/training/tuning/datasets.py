"""Loads each trial's data so that all trials are scored on the same validation targets.

A series' window and stride decide which examples exist. If either is searched, the validation examples are built once
with the longest window, and a trial with a shorter window reads a slice of each.
"""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from rnnbuild.data.dataset import Dataset, load_dataset
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.spec.task import SplitPolicy, TargetType
from rnnbuild.spec.tune import Range
from rnnbuild.utils.arrays import Array

WINDOW_KEY = "data.window"
STRIDE_KEY = "data.stride"


class TrialDatasets:
    def __init__(self, spec: Spec) -> None:
        self._cache: dict[str, tuple[str, Dataset]] = {}
        dataset = self._load_cached("trial", spec)
        self._common_windows = _choose_common_windows(spec, dataset.spec) if _has_window_search(spec) else {}
        if self._common_windows:
            try:
                dataset = self._load_with_common_validation(spec)
            except RnnbuildError as error:
                window = self._common_windows["window"]
                raise RnnbuildError(f"`tune` validates on the longest `data.window`, {window:,}. {error}") from None
        self._target_signature = _compute_target_signature(dataset)

    def load(self, spec: Spec) -> Dataset:
        """Return the data of a trial's `spec`. Raise RnnbuildError if its score could not be compared."""
        dataset = self._load_with_common_validation(spec) if self._common_windows else self._load_cached("trial", spec)
        if _compute_target_signature(dataset) != self._target_signature:
            raise RnnbuildError("Its settings change the validation examples, so its score could not be compared.")
        return replace(dataset, spec=spec.override(data=dataset.spec.data.model_dump(exclude_unset=True)))

    def _load_cached(self, slot: str, spec: Spec, reference: Dataset | None = None) -> Dataset:
        """Return the dataset of `spec`. Each `slot` caches its last one, since most searches never change `data`."""
        key = repr((spec.data.model_dump(), spec.model.vectors.vectors, reference is None))
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, load_dataset(spec, reference.encoding if reference else None, with_test=False)
        dataset = self._cache[slot][1]
        if reference is None and "validation" not in dataset.splits:
            raise RnnbuildError("`tune` compares trials on validation data, and there is none. Set `data.validation`.")
        return dataset

    def _load_with_common_validation(self, spec: Spec) -> Dataset:
        reference = self._load_cached("reference", spec.override(data=self._common_windows))
        # The reference's scaling keeps the unit of `scaled_mse` the same.
        windows = {"window": spec.data.window, "stride": spec.data.stride}
        dataset = self._load_cached("trial", reference.spec.override(data=windows), reference)
        training, validation = dataset.splits["train"], reference.splits["validation"]
        if spec.task.split_policy is not SplitPolicy.CHRONOLOGICAL and not spec.data.get_paths("validation"):
            training = _remove_overlapping(training, validation)  # A split of few groups depends on the window.
        validation = _crop_inputs(validation, dataset.spec.data.window, centered=spec.task.has_labels)
        data = dataset.spec.data.model_dump(exclude_unset=True) | {"validation": spec.data.validation}
        return replace(dataset, spec=spec.override(data=data), splits={"train": training, "validation": validation})


def _has_window_search(spec: Spec) -> bool:
    """Return whether trials may have different examples. Per-step targets are the same for every window."""
    if spec.reads_text or spec.task.predicts_each_step:
        return False
    return not {WINDOW_KEY, STRIDE_KEY}.isdisjoint(spec.tune or {})


def _choose_common_windows(spec: Spec, resolved_spec: Spec) -> dict[str, int]:
    """Return the largest window and the smallest stride of any trial, or nothing if the data has no windows."""

    def list_values(key: str, first_trial_value: int | None) -> list[int]:
        choices: Any = (spec.tune or {}).get(key, [])
        choices = [choices.min, choices.max] if isinstance(choices, Range) else choices
        digits = (str(choice).removesuffix(".0") for choice in (*choices, first_trial_value))
        return [int(text) for text in digits if text.isdecimal() and int(text)]

    windows = list_values(WINDOW_KEY, resolved_spec.data.window)
    if not windows:
        return {}
    strides = list_values(STRIDE_KEY, resolved_spec.data.stride) or [max(min(windows) // 2, 1)]
    return {"window": max(windows), "stride": min(strides)}


def _crop_inputs(examples: Examples, window: int | None, centered: bool) -> Examples:
    """Return `examples` with inputs of at most `window` rows: the middle ones if `centered`, or else the last.

    A window's label is that of most of its rows, whereas a numeric target is at or after its last row.
    """
    inputs = examples.inputs
    lengths = np.minimum(inputs.lengths, window) if window else inputs.lengths
    offsets = (inputs.lengths - lengths) // (2 if centered else 1)
    return replace(examples, inputs=replace(inputs, starts=inputs.starts + offsets, lengths=lengths))


def _remove_overlapping(training: Examples, validation: Examples) -> Examples:
    rows_before = np.concatenate([[0], _mark_rows(validation.inputs).cumsum()])
    starts, lengths = training.inputs.starts, training.inputs.lengths
    if not len(indices := np.flatnonzero(rows_before[starts + lengths] == rows_before[starts])):
        raise RnnbuildError("Every training example overlaps the validation split. Set `data.validation`.")
    return training[indices]


def _mark_rows(sequences: Ragged) -> Array:
    """Return whether each row of `sequences.values` is in any sequence."""
    size = len(sequences.values) + 1
    stops = sequences.starts + sequences.lengths
    changes = np.bincount(sequences.starts, minlength=size) - np.bincount(stops, minlength=size)
    return changes.cumsum()[:-1] > 0


def _compute_target_signature(dataset: Dataset) -> list[Any]:
    """Return a value that differs between two datasets whose validation scores cannot be compared."""
    encoding, examples, task = dataset.encoding, dataset.splits["validation"], dataset.spec.task
    outputs = [encoding.labels, [column.name for column in encoding.targets]]
    if task.target_type is TargetType.TOKEN:
        return [encoding.tokenizer and encoding.tokenizer.vocabulary]
    if task.predicts_each_step and not dataset.spec.reads_text:
        scored = _mark_rows(examples.inputs)
    else:
        scored = examples.targets.flatten() if isinstance(examples.targets, Ragged) else np.asarray(examples.targets)
    return [*outputs, hashlib.sha256(scored.tobytes()).hexdigest()]
