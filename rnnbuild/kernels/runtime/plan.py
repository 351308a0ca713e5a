"""Plans how one batch is divided between threads, and the offsets of each shard's buffers."""

from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnbuild.kernels.codegen.layout import BufferLayout, Region
from rnnbuild.kernels.runtime.buffers import FLOAT_BYTES
from rnnbuild.kernels.runtime.partition import partition_batch
from rnnbuild.utils.arrays import ceil_div

FORWARD_CHUNK_ROWS = 144  # Enough rows to amortise loading each weight, and few enough to stay in cache.
BACKWARD_CHUNK_ROWS = 192  # More, since each chunk also reads and writes the weights' gradients.
MIN_MACS_PER_THREAD = 300_000  # With fewer multiply-accumulates, waking a thread costs more than it saves.
MAX_INFERENCE_SHARD_EXAMPLES = 72
# With fewer examples per shard and more weights per example than these, loading the weights dominates the time.
MIN_SHARD_EXAMPLES = 6
MAX_WEIGHTS_PER_EXAMPLE = 30_000


class ShardScratch(NamedTuple):
    """One shard's regions in the scratch buffer. Offsets are in bytes."""

    steps_per_chunk: int
    step_offset: int
    chunk_offset: int
    carry_offset: int


class ScratchLayout(NamedTuple):
    size: int  # In floats.
    shards: list[ShardScratch]


class ExecutionPlan:
    def __init__(
        self, layout: BufferLayout, direction_count: int, has_backward: bool, max_threads: int, mask: NDArray[np.bool_]
    ) -> None:
        self._row_strides = layout.row_strides
        self.mask_shape = mask.shape
        self.padding_positions = (~mask).ravel().nonzero()[0]
        batch_size = len(mask)
        weight_count = layout.gradients_size
        mac_count = (mask.size - len(self.padding_positions)) * direction_count * weight_count
        self.thread_count = max(1, min(max_threads, mac_count // MIN_MACS_PER_THREAD))

        # Every thread gets the same number of shards.
        if self.thread_count % direction_count:
            shards_per_direction = self.thread_count
        else:
            shards_per_direction = self.thread_count // direction_count
        # Of each direction's weights, for `pack` and `unpack`. A thread with its own direction keeps them in its cache.
        self.partition_count = shards_per_direction
        # Whether the threads split the columns of each matmul, instead of the examples.
        self.splits_matmuls = (
            self.thread_count > direction_count
            and batch_size < shards_per_direction * MIN_SHARD_EXAMPLES
            and weight_count > MAX_WEIGHTS_PER_EXAMPLE * batch_size
        )
        if self.splits_matmuls:
            shards_per_direction = 1
        elif not has_backward:  # Extra shards need no gradient accumulators, and smaller ones stay in cache.
            shards_per_direction *= max(1, ceil_div(batch_size, shards_per_direction * MAX_INFERENCE_SHARD_EXAMPLES))
        self.shards = partition_batch(mask, direction_count, shards_per_direction)

        # The workspace that is saved for the backward pass: each direction's packed weights, then each shard's tape.
        sizes = [layout.packed_size] * direction_count
        sizes += [len(shard.positions) * self._row_strides[Region.TAPE] for shard in self.shards]
        offsets = _compute_byte_offsets(sizes)
        self.saved_size = sum(sizes)
        self.packed_offsets = offsets[:direction_count]
        self.tape_offsets = offsets[direction_count:]

    @cached_property
    def forward_scratch(self) -> ScratchLayout:
        return self._lay_out_scratch(FORWARD_CHUNK_ROWS)

    @cached_property
    def backward_scratch(self) -> ScratchLayout:
        return self._lay_out_scratch(BACKWARD_CHUNK_ROWS)

    def _lay_out_scratch(self, chunk_rows: int) -> ScratchLayout:
        size = 0
        shards = []
        for shard in self.shards:
            steps_per_chunk = ceil_div(chunk_rows, shard.example_count)
            region_steps = ((Region.STEP, 1), (Region.CHUNK, min(steps_per_chunk, shard.step_count)), (Region.CARRY, 1))
            offsets = []
            for region, step_count in region_steps:
                offsets.append(FLOAT_BYTES * size)
                size += step_count * shard.example_count * self._row_strides[region]
            shards.append(ShardScratch(steps_per_chunk, *offsets))
        return ScratchLayout(size, shards)


def get_plan(
    layout: BufferLayout, direction_count: int, has_backward: bool, max_threads: int, mask: NDArray[np.bool_]
) -> ExecutionPlan:
    """Return the plan for a batch. It is cached, since batches of one length have the same mask."""
    return _build_plan(layout, direction_count, has_backward, max_threads, mask.tobytes(), mask.shape)


@lru_cache(maxsize=8)
def _build_plan(
    layout: BufferLayout,
    direction_count: int,
    has_backward: bool,
    max_threads: int,
    mask_bytes: bytes,
    mask_shape: tuple[int, ...],
) -> ExecutionPlan:
    mask = np.frombuffer(mask_bytes, np.bool_).reshape(mask_shape)
    return ExecutionPlan(layout, direction_count, has_backward, max_threads, mask)


def _compute_byte_offsets(float_counts: list[int]) -> list[int]:
    """Return the byte offset of each of several consecutive arrays."""
    return [FLOAT_BYTES * offset for offset in accumulate(float_counts[:-1], initial=0)]
