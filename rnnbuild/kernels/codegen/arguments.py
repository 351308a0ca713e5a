"""The arguments of a cell's native functions, declared once for both the code generators and the Python caller.

Every argument is a 64-bit address or integer. Sizes and strides count floats. See `builder.define_function`.
"""

from typing import NamedTuple


class RecurrentArguments[Address, Integer](NamedTuple):
    """The arguments of `forward` and of `backward`, which process one `partition.Shard`. An unused address is 0."""

    work_queue: Address  # Of the thread pool that splits each matmul. With 0, the calling thread computes it.
    step_count: Integer
    steps_per_chunk: Integer
    has_initial_state: Integer  # 0 if the state starts as zeros, and its gradient is not requested.
    step_offsets: Address  # int64: the first row of each step, followed by the row count.
    example_indices: Address  # int64: the example of each row.
    positions: Address  # int64: the index of each row in an array of shape [batch * steps, width].
    input_indices: Address  # int64: the index of each row in `inputs`.
    packed_weights: Address
    weight_gradients: Address  # This shard's own accumulators, which `backward` zeroes first.
    step_region: Address
    chunk_region: Address
    tape_region: Address
    carry_region: Address
    batch_carry: Address  # [batch, carry width]: the states or their gradients, updated in place.
    inputs: Address  # In `backward`, their gradients.
    outputs: Address  # In `backward`, their gradients.
    output_stride: Integer
    dropout_masks: Address  # [batch, width]
    zoneout_masks: Address  # [batch, steps, width]


class PackArguments[Address, Integer](NamedTuple):
    """The arguments of `pack`, which copies one partition of one direction's weights."""

    packed_weights: Address
    weight_addresses: Address  # int64: the address of each weight, in the order of `Equations.weights`.
    partition_index: Integer
    partition_count: Integer


class UnpackArguments[Address, Integer](NamedTuple):
    """The arguments of `unpack`, which sums one partition of the rows of one direction's gradients."""

    weight_gradients: Address  # The result: one array after another, each starting on a cache line.
    shard_gradients: Address  # The accumulators of the first shard.
    shard_count: Integer
    shard_stride: Integer
    partition_index: Integer
    partition_count: Integer
