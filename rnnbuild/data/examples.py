"""Examples as slices of one long array, so that overlapping windows take no more memory than their series.

Compiler back ends use this module, so it imports neither the spec nor Polars.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.arrays import MAX_STEPS, Array, ceil_div

BUCKET_BATCHES = 32  # Examples are sorted by length within this many batches, to minimise padding.
# In inference each stream starts from a zero state. These limits make the effect on the metrics negligible.
MIN_STREAM_STEPS = 5000
MAX_STREAMS = 32


@dataclass(frozen=True)
class Ragged:
    """Sequences of different lengths. Sequence i is `values[starts[i] : starts[i] + lengths[i]]`."""

    values: Array
    starts: Array
    lengths: Array

    @classmethod
    def from_sequences(cls, sequences: list[Any], dtype: type) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        values: Array = np.concatenate(sequences, dtype=dtype, casting="unsafe") if sequences else np.zeros(0, dtype)
        return cls.from_lengths(values, lengths)

    @classmethod
    def from_id_lists(cls, sequences: list[list[int]]) -> Self:
        ids = np.fromiter(chain.from_iterable(sequences), np.int32)
        return cls.from_lengths(ids, np.fromiter(map(len, sequences), int))

    @classmethod
    def from_lengths(cls, values: Array, lengths: Array) -> Self:
        """Return the consecutive slices of `values` that have these `lengths`."""
        return cls(values, lengths.cumsum() - lengths, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: Array) -> Self:
        return replace(self, starts=self.starts[indices], lengths=self.lengths[indices])

    def __iter__(self) -> Iterator[Array]:
        return (self.values[start : start + length] for start, length in zip(self.starts, self.lengths, strict=True))

    def to_padded(self) -> Array:
        """Return [sequences, max length, ...], padded with zeros. It has at least one step."""
        values, max_length = self.values, max(int(self.lengths.max()), 1)
        if not len(values):
            return np.zeros((len(self), 1, *values.shape[1:]), values.dtype)
        if self.lengths.min() == max_length and values.flags.c_contiguous:  # Each sequence is then one memcpy.
            shape = len(values) - max_length + 1, max_length, *values.shape[1:]
            return np.ndarray(shape, values.dtype, values, strides=(values.strides[0], *values.strides))[self.starts]
        steps = np.arange(max_length)
        padded = values.take(self.starts[:, None] + steps, axis=0, mode="clip")
        padded[steps >= self.lengths[:, None]] = 0
        return padded

    def split_unique_patches(self, size: int) -> tuple[Array, Array]:
        """Return the distinct patches of `size` steps, concatenated as one sequence, and each sequence's patch indices.

        All sequences must have the same length.
        """
        patch_offsets = (self.starts - self.starts.min())[:, None] + np.arange(0, self.lengths[0], size)
        is_used = np.zeros(patch_offsets.max() + 1, bool)
        is_used[patch_offsets] = True
        starts = np.flatnonzero(is_used) + self.starts.min()
        patches = replace(self, starts=starts, lengths=np.full(len(starts), size)).to_padded()
        return patches.reshape(1, -1, *patches.shape[2:]), is_used.cumsum(dtype=np.int32)[patch_offsets] - 1

    def flatten(self) -> Array:
        """Return the values of all sequences, concatenated."""
        shifts = np.repeat(self.starts - (self.lengths.cumsum() - self.lengths), self.lengths)
        return self.values[np.arange(len(shifts)) + shifts]


class Batch(NamedTuple):
    inputs: Array
    lengths: Array
    targets: Array | None


@dataclass(frozen=True)
class Examples:
    inputs: Ragged  # Token ids, or rows of features in the user's units.
    targets: Array | Ragged | None = None  # For each example, or for each of its steps.
    labels: list[str] = field(default_factory=list)  # The model's, and then any that only these examples have.
    texts: list[str] | list[list[str]] | None = None  # The source of the ids: texts, or token lists.
    origins: dict[str, Array] = field(default_factory=dict)  # Each example's `group`, `file` and `rows`, if known.
    is_contiguous: bool = False  # Whether each example continues the preceding one, as the windows of one text do.

    def __post_init__(self) -> None:
        if (max_length := self.inputs.lengths.max(initial=0)) > MAX_STEPS:
            advice = "`data.window` divides a series" if self.texts is None else "`data.max_length` truncates a text"
            raise RnnbuildError(f"A sequence has {max_length:,} steps, and the limit is {MAX_STEPS:,}. {advice}.")

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, indices: Array) -> Self:
        return replace(
            self,
            inputs=self.inputs[indices],
            targets=None if self.targets is None else self.targets[indices],
            texts=None if self.texts is None else [self.texts[index] for index in indices],
            origins={name: values[indices] for name, values in self.origins.items()},
        )

    def get_batch(self, indices: Array) -> Batch:
        """Return a padded batch. Index -1 is an empty example, which fills the row of a stream that has ended."""
        inputs = self.inputs[indices]
        targets = None if self.targets is None else self.targets[indices]
        lengths = np.where(indices < 0, 0, inputs.lengths).astype(np.int32)
        return Batch(inputs.to_padded(), lengths, targets.to_padded() if isinstance(targets, Ragged) else targets)

    def shuffle_batches(self, batch_size: int, rng: np.random.Generator) -> list[Array]:
        """Return the indices of each batch of one training epoch."""
        if self.is_contiguous:
            return self._build_stream_batches(batch_size)
        order = rng.permutation(len(self))
        bucket_ids = np.arange(len(order)) // (batch_size * BUCKET_BATCHES)
        order = order[np.lexsort((self.inputs.lengths[order], bucket_ids))]
        batch_starts = batch_size * rng.permutation(ceil_div(len(order), batch_size))
        return [order[start : start + batch_size] for start in batch_starts]

    def sort_into_batches(self, steps_per_batch: int) -> list[Array]:
        """Return the indices of each batch for inference. A batch has examples of similar length."""
        if self.is_contiguous:
            stream_count = np.clip(self.inputs.lengths.sum() // MIN_STREAM_STEPS, 1, MAX_STREAMS)
            return self._build_stream_batches(int(stream_count))
        order = np.argsort(-self.inputs.lengths, kind="stable")
        batches, start = [], 0
        while start < len(order):
            batch_size = max(1, steps_per_batch // max(self.inputs.lengths[order[start]], 1))
            batches.append(order[start : start + batch_size])
            start += batch_size
        return batches

    def _build_stream_batches(self, stream_count: int) -> list[Array]:
        """Return batches in which row k continues row k of the preceding batch."""
        streams = np.array_split(np.arange(len(self)), min(stream_count, len(self)))
        batches = np.full((len(streams[0]), len(streams)), -1)
        for row, stream in enumerate(streams):
            batches[: len(stream), row] = stream
        return list(batches)
