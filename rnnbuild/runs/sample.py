"""Selects, writes and reads `sample.npz`, which lets a run calibrate and verify exports without the training data."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rnnbuild.compiler.synthetic_inputs import ASSUMED_DEVIATIONS
from rnnbuild.data.coverage import get_feature_ranges, select_covering_indices
from rnnbuild.data.dataset import load_dataset
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.sample import TRAINING_SPLIT, Sample
from rnnbuild.errors import RnnbuildError, logger
from rnnbuild.spec import Spec
from rnnbuild.spec.files import compute_files_digest
from rnnbuild.utils.arrays import Array

if TYPE_CHECKING:
    from rnnbuild.model.heads import Head

HELD_OUT_SPLITS = ("validation", "test")
COMPARED_EXAMPLE_COUNT = 100
UNRECORDED_SPLIT = "unrecorded"  # Format 1 did not store the split of its sample.
METADATA_ARRAY = "words"  # A JSON object.
METADATA_KEYS = ("labels", "texts", "scored_count", "scored_split")
ARRAY_FIELDS = ("inputs", "targets", "feature_ranges")
ARRAY_NAMES = {METADATA_ARRAY, *ARRAY_FIELDS, "inputs_lengths", "targets_lengths"}


def select_sample(head: Head, splits: dict[str, Examples]) -> Sample:
    """Return a random draw from the first held-out split, and training examples that cover the training split."""
    training = splits[TRAINING_SPLIT]
    split = next((name for name in HELD_OUT_SPLITS if _is_held_out(splits.get(name), training)), TRAINING_SPLIT)
    indices = select_covering_indices(training, head.encoding)
    if split == TRAINING_SPLIT:
        indices = np.setdiff1d(indices, head.select_sample_indices(training))
    covering = head.select_sample(training[indices]) if len(indices) else None
    sample = Sample.from_examples(head.select_sample(splits[split]), split, covering)
    if not head.encoding.features:
        return sample
    ranges = np.concatenate([get_feature_ranges(splits[name].inputs) for name in {TRAINING_SPLIT, split}])
    return replace(sample, feature_ranges=np.stack([ranges.min(axis=0), ranges.max(axis=0)]))


def save_sample(head: Head, splits: dict[str, Examples], path: Path) -> None:
    write_sample(select_sample(head, splits), path)


def write_sample(sample: Sample, path: Path) -> None:
    metadata = {name: getattr(sample, name) for name in METADATA_KEYS}
    arrays: dict[str, Array] = {METADATA_ARRAY: np.array(json.dumps(metadata))}
    for name in ARRAY_FIELDS:
        values = getattr(sample, name)
        if isinstance(values, Ragged):
            arrays |= {name: values.flatten(), f"{name}_lengths": values.lengths}
        elif values is not None:
            arrays[name] = values
    np.savez_compressed(path, allow_pickle=False, **arrays)


def load_sample(path: Path) -> Sample:
    """Return the stored sample. Raise ValueError if it is empty or has an unknown key."""
    with np.load(path, allow_pickle=False) as arrays:
        metadata = json.loads(arrays[METADATA_ARRAY].item())
        if unknown_keys := (set(arrays) - ARRAY_NAMES) | (metadata.keys() - METADATA_KEYS):
            raise ValueError(f"it has the unknown key {min(unknown_keys)!r}.")

        def read_ragged(name: str) -> Ragged:
            return Ragged.from_lengths(arrays[name], arrays[f"{name}_lengths"])

        targets = read_ragged("targets") if "targets_lengths" in arrays else arrays["targets"]
        if not len(targets):
            raise ValueError("it is empty, so exports cannot be calibrated or verified")
        metadata = {"scored_count": len(targets), "scored_split": UNRECORDED_SPLIT} | metadata
        return Sample(read_ragged("inputs"), targets, feature_ranges=arrays.get("feature_ranges"), **metadata)


def upgrade_sample(sample: Sample, head: Head, spec: Spec, data_digest: str, quantize: bool) -> Sample:
    """Return `sample` with what format 1 did not store: its split and, for quantisation, the training examples.

    Those are read again if the training files still have `data_digest`.
    """
    if sample.scored_split != UNRECORDED_SPLIT:
        return sample
    training_files = spec.data.get_paths(TRAINING_SPLIT)
    split = next((name for name in HELD_OUT_SPLITS if getattr(spec.data, name)), TRAINING_SPLIT)
    sample = replace(sample, scored_split=TRAINING_SPLIT if spec.data.get_paths(split) == training_files else split)
    if not quantize:
        return sample
    try:
        if compute_files_digest(training_files) == data_digest:
            return select_sample(head, load_dataset(spec, head.encoding, with_test=split == "test").splits)
    except RnnbuildError, OSError:
        pass  # The warning below covers files that are missing or unreadable, as well as changed ones.
    if head.encoding.has_numbers:
        logger.warning(
            "This run does not store the range of its features, and its training data has moved or changed. "
            "Quantisation covers %d standard deviations from each mean. Train again to use the exact range.",
            ASSUMED_DEVIATIONS,
        )
    return sample


def _is_held_out(examples: Examples | None, training: Examples) -> bool:
    """Return False if there are no `examples`, or if the spec names the training data again as a held-out split."""
    if not examples or len(examples) < len(training):
        return bool(examples)
    missing = {inputs.tobytes() for inputs in training.inputs[np.arange(min(len(training), COMPARED_EXAMPLE_COUNT))]}
    missing.difference_update(inputs.tobytes() for inputs in examples.inputs)
    return bool(missing)
