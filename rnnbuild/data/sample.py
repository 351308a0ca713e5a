"""The examples that a run stores, so that exports are calibrated and verified without the training data."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.utils.arrays import Array

TRAINING_SPLIT = "train"


@dataclass(frozen=True)
class Sample(Examples):
    """The first `scored_count` examples are a random sample from `scored_split`. The rest are training examples."""

    scored_count: int = 0
    scored_split: str = TRAINING_SPLIT
    # [2, features]: each feature's minimum and maximum in training. None for text, and in runs of format 1.
    feature_ranges: Array | None = None

    @classmethod
    def from_examples(cls, scored: Examples, split: str, training: Examples | None = None) -> Self:
        """Return a sample of the examples `scored`, which are from `split`, followed by those of `training`."""
        sample = cls(scored.inputs, scored.targets, scored.labels, scored.texts)
        if training:
            sample = replace(
                sample,
                inputs=_concatenate_fields(scored.inputs, training.inputs),
                targets=_concatenate_fields(scored.targets, training.targets),
                texts=_concatenate_fields(scored.texts, training.texts),
            )
        return replace(sample, scored_count=len(scored), scored_split=split)

    def __getitem__(self, indices: Array) -> Any:
        """Return plain `Examples`, since `scored_count` does not describe an arbitrary selection."""
        return Examples(**{field.name: getattr(self, field.name) for field in fields(Examples)})[indices]

    @property
    def scored(self) -> Examples:
        examples: Examples = self[np.arange(self.scored_count)]
        return examples

    @property
    def held_out_count(self) -> int:
        return 0 if self.scored_split == TRAINING_SPLIT else self.scored_count

    def limit_length(self, max_steps: int) -> Self:
        """Return the sample without the unscored examples that are longer than `max_steps`."""
        is_scored = np.arange(len(self)) < self.scored_count
        retained = self[np.flatnonzero(is_scored | (self.inputs.lengths <= max_steps))]
        return replace(self, inputs=retained.inputs, targets=retained.targets, texts=retained.texts)


def format_example_count(count: int, split: str) -> str:
    """Return a phrase such as `12 held-out examples`."""
    kind = "training" if split == TRAINING_SPLIT else "held-out"
    noun = "example" if count == 1 else "examples"
    return f"{count:,} {kind} {noun}"


def _concatenate_fields(first: Any, second: Any) -> Any:
    match first:
        case None:
            return None
        case list():
            return first + second
        case Ragged():
            values = np.concatenate([first.flatten(), second.flatten()])
            return Ragged.from_lengths(values, np.concatenate([first.lengths, second.lengths]))
    return np.concatenate([first, second])
