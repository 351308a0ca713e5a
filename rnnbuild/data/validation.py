"""The statistics and warnings that `check` and `fit` print about a dataset."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from rnnbuild.data.dataset import Dataset
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.text.tokenizer import SHAPE_COUNT, UNKNOWN_ID, Tokenizer
from rnnbuild.data.text.vocabulary import encode_all
from rnnbuild.errors import format_list
from rnnbuild.spec.task import SplitPolicy

MIN_EXAMPLES_PER_LABEL = 10
MAX_UNKNOWN_FRACTION = 0.1
HASH_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.


def summarize_splits(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Return the size and the sequence lengths of each split."""
    summaries = {}
    for split, examples in dataset.splits.items():
        min_length, median_length, max_length = map(int, np.percentile(examples.inputs.lengths, (0, 50, 100)))
        summary: dict[str, Any] = {
            "examples": len(examples),
            "shortest": min_length,
            "median": median_length,
            "longest": max_length,
        }
        if (groups := examples.origins.get("group")) is not None:
            summary["groups"] = len(set(groups))
        if tokenizer := dataset.encoding.tokenizer:
            summary["unknown tokens"] = f"{_measure_unknown_fraction(examples, tokenizer):.1%}"
        summaries[split] = summary
    return summaries


def count_labels(dataset: Dataset) -> dict[str, dict[str, int]]:
    """Return, for each label, its count in each split."""
    counts: dict[str, dict[str, int]] = {}
    for split, examples in dataset.splits.items():
        if examples.labels and examples.targets is not None:
            targets = examples.targets.flatten() if isinstance(examples.targets, Ragged) else examples.targets
            is_multi_label = targets.ndim == 2
            totals = targets.sum(axis=0) if is_multi_label else np.bincount(targets, minlength=len(examples.labels))
            for label, total in zip(examples.labels, totals, strict=True):
                counts.setdefault(label, dict.fromkeys(dataset.splits, 0))[split] = int(total)
    return counts


def validate_dataset(dataset: Dataset) -> list[str]:
    """Return the warnings from loading, and those about labels, overlap between splits and tokens."""
    return [*dataset.warnings, *_check_labels(dataset), *_check_overlap(dataset), *_check_tokens(dataset)]


def _measure_unknown_fraction(examples: Examples, tokenizer: Tokenizer) -> float:
    """Return the fraction of tokens that are out of vocabulary."""
    word_ids = examples.inputs.flatten() // (SHAPE_COUNT if tokenizer.suffixes else 1)
    return float(np.mean((word_ids == UNKNOWN_ID) | (word_ids >= len(tokenizer.vocabulary))))


def _check_labels(dataset: Dataset) -> Iterator[str]:
    label_counts = count_labels(dataset)
    if rare := [label for label, counts in label_counts.items() if 0 < counts["train"] < MIN_EXAMPLES_PER_LABEL]:
        yield f"These labels are rare, with under {MIN_EXAMPLES_PER_LABEL} training examples: {format_list(rare)}."
    for split in dataset.splits:
        if unseen := [label for label, counts in label_counts.items() if counts[split] and not counts["train"]]:
            yield (
                f"These labels of the {split} split are unseen in training, and cannot be predicted: "
                f"{format_list(unseen)}."
            )


def _check_overlap(dataset: Dataset) -> Iterator[str]:
    hashes = {split: _hash_examples(examples) for split, examples in dataset.splits.items()}
    for first, second in combinations(dataset.splits, 2):
        if duplicate_count := int(hashes[second].is_in(hashes[first].implode()).sum()):
            yield f"{duplicate_count:,} examples of the {second} split are duplicates of ones in the {first} split."
        # A chronological split divides every group by design.
        if not dataset.spec.data.group or dataset.spec.task.split_policy is SplitPolicy.CHRONOLOGICAL:
            continue
        groups = [set(dataset.splits[split].origins.get("group", ())) for split in (first, second)]
        if shared_groups := sorted(groups[0] & groups[1]):
            yield f"These groups are in both the {first} and the {second} split: {format_list(shared_groups)}."


def _hash_examples(examples: Examples) -> pl.Series:
    """Return a hash of each example's input, in time that is linear in the rows however much windows overlap."""
    if examples.texts is not None:
        return pl.Series([hash((text if isinstance(text, str) else " ".join(text)).lower()) for text in examples.texts])
    inputs = examples.inputs
    first, stop = inputs.starts.min(), (inputs.starts + inputs.lengths).max()
    row_hashes = pl.DataFrame(inputs.values[first:stop], orient="row").hash_rows().to_numpy()
    # A polynomial hash modulo 2**64: the difference of two prefix sums, shifted back to the window's start.
    prefix_sums = np.zeros(stop - first + 1, np.uint64)
    np.cumsum(row_hashes * np.full(stop - first, HASH_BASE, np.uint64).cumprod(), out=prefix_sums[1:])
    shifts = np.full(stop - first, pow(HASH_BASE, -1, 2**64), np.uint64).cumprod()
    starts = inputs.starts - first
    return pl.Series((prefix_sums[starts + inputs.lengths] - prefix_sums[starts]) * shifts[starts])


def _check_tokens(dataset: Dataset) -> Iterator[str]:
    if not (tokenizer := dataset.encoding.tokenizer):
        return
    for split, examples in dataset.splits.items():
        unknown_fraction = _measure_unknown_fraction(examples, tokenizer)
        if unknown_fraction > MAX_UNKNOWN_FRACTION and not tokenizer.suffixes:
            yield (
                f"{unknown_fraction:.0%} of the {split} split's tokens are unknown. Try `tokens: wordpiece` or `chars`."
            )
        texts = [text for text in examples.texts or () if isinstance(text, str)]
        if tokenizer.max_length and texts:
            at_limit = [texts[index] for index in np.flatnonzero(examples.inputs.lengths == tokenizer.max_length)]
            id_lists = encode_all(replace(tokenizer, max_length=tokenizer.max_length + 1), at_limit)
            if truncated_count := sum(len(ids) > tokenizer.max_length for ids in id_lists):
                yield f"{truncated_count:,} texts of the {split} split are truncated to {tokenizer.max_length} tokens."
