"""Partitions a masked batch into shards of rows. A padded step gets no row, so it costs nothing."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from rnnbuild.kernels.runtime.buffers import get_address


@dataclass(frozen=True, eq=False)
class Shard:
    """A subset of a batch's examples, in one direction, as a packed sequence.

    Its rows are the examples' first steps, then their second steps, and so on. Examples are sorted by decreasing
    length, so those that are active at any step are a prefix of those that are active at the step before.
    """

    direction: int
    step_offsets: NDArray[np.int64]  # The first row of each step, followed by the row count.
    example_indices: NDArray[np.int64]  # The example of each row.
    positions: NDArray[np.int64]  # The index of each row in the flattened [batch, steps] mask.

    @cached_property
    def step_count(self) -> int:
        return len(self.step_offsets) - 1

    @cached_property
    def example_count(self) -> int:
        return int(self.step_offsets[1])

    @cached_property
    def step_offsets_address(self) -> int:
        return get_address(self.step_offsets)

    @cached_property
    def example_indices_address(self) -> int:
        return get_address(self.example_indices)

    @cached_property
    def positions_address(self) -> int:
        return get_address(self.positions)


def partition_batch(mask: NDArray[np.bool_], direction_count: int, max_shards: int) -> list[Shard]:
    """Return at most `max_shards` shards per direction, with nearly equal row counts. Directions are interleaved."""
    if not mask.size:
        return []
    return _build_shards(mask.tobytes(), len(mask), direction_count, max_shards)


@lru_cache(maxsize=4)  # The layers of a stack have the same mask, as do batches of one length.
def _build_shards(mask_bytes: bytes, batch_size: int, direction_count: int, max_shards: int) -> list[Shard]:
    mask = np.frombuffer(mask_bytes, np.bool_)
    valid_positions = np.flatnonzero(mask)
    lengths = mask.reshape(batch_size, -1).sum(axis=1)
    # Example i has the positions valid_positions[starts[i] : stops[i]].
    stops = lengths.cumsum()
    starts = stops - lengths
    longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    # Assign examples in snake order (0, 1, 2, 2, 1, 0), so that no shard always gets the longest of a round.
    cycle_positions = np.arange(len(longest_first)) % (2 * max_shards)
    shard_indices = np.minimum(cycle_positions, 2 * max_shards - 1 - cycle_positions)
    shards = []
    for shard_index in range(min(max_shards, len(longest_first))):
        examples = longest_first[shard_indices == shard_index]
        is_active = np.arange(lengths[examples[0]])[:, None] < lengths[examples]  # [steps, examples]
        row_steps, row_slots = is_active.nonzero()
        row_examples = examples[row_slots]
        step_offsets = np.zeros(len(is_active) + 1, np.int64)
        is_active.sum(axis=1).cumsum(out=step_offsets[1:])
        shards.append(Shard(0, step_offsets, row_examples, valid_positions[starts[row_examples] + row_steps]))
        if direction_count == 2:
            shards.append(Shard(1, step_offsets, row_examples, valid_positions[stops[row_examples] - 1 - row_steps]))
    return shards
