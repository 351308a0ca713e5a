"""Compiles a cell's kernels, and runs them on NumPy arrays."""

import json
import math
import threading
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnbuild.graph.equations import Equations
from rnnbuild.graph.nodes import Buffer
from rnnbuild.kernels.codegen.arguments import PackArguments, RecurrentArguments, UnpackArguments
from rnnbuild.kernels.codegen.effects import GradientMode
from rnnbuild.kernels.codegen.layout import CACHE_LINE_FLOATS
from rnnbuild.kernels.codegen.recurrent import generate_cell_module
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary, get_host_target
from rnnbuild.kernels.runtime import buffers
from rnnbuild.kernels.runtime.buffers import FLOAT_BYTES, FloatArray, KernelWorkspace, get_address
from rnnbuild.kernels.runtime.plan import ExecutionPlan, get_plan
from rnnbuild.kernels.runtime.thread_pool import ThreadPool, WorkItem, acquire_thread_pool, run_work_items
from rnnbuild.kernels.runtime.work_queue import compile_work_queue
from rnnbuild.utils.arrays import round_up

_compile_lock = threading.Lock()


class KernelBatch(NamedTuple):
    """The operands of one forward call."""

    inputs: FloatArray  # [batch, steps, input width]
    mask: NDArray[np.bool_]  # [batch, steps]
    weights: Sequence[FloatArray]  # Those of the first direction, then those of the second.
    initial_state: FloatArray | None = None  # The initial state: [directions, batch, state width].
    dropout_masks: FloatArray | None = None  # The masks: [directions, batch, width].
    zoneout_masks: FloatArray | None = None  # The masks: [directions, batch, steps, width].
    # [batch, steps]: the row that each step reads from `inputs`, which is then [directions, rows, input width].
    # Such a batch has no backward pass.
    input_indices: NDArray[np.int32] | None = None
    # Without `initial`, the value that fills the last state. That state must not be the input of a matmul.
    last_state_fill: float = 0.0


class Gradients(NamedTuple):
    inputs: FloatArray | None
    initial_state: FloatArray | None
    weights: list[FloatArray]


class Tape(NamedTuple):
    """What one forward call saves for the backward call."""

    plan: ExecutionPlan
    workspace: KernelWorkspace  # The packed weights and the activations.
    dropout_masks: FloatArray | None
    zoneout_masks: FloatArray | None
    has_initial_state: bool


def get_kernel(
    equations: Equations, direction_count: int, return_sequences: bool, gradient_mode: GradientMode
) -> Kernel:
    """Return the kernel for these arguments, compiling it on first use. Layers with equal equations share one."""
    with _compile_lock:
        equations_json = json.dumps(equations.to_json())
        return _compile_kernel(equations_json, direction_count, return_sequences, gradient_mode, get_host_target())


@lru_cache(maxsize=256)
def _compile_kernel(
    equations_json: str, direction_count: int, return_sequences: bool, gradient_mode: GradientMode, target: CpuTarget
) -> Kernel:
    equations = Equations.from_json(json.loads(equations_json))
    return Kernel(equations, direction_count, return_sequences, gradient_mode, target)


class Kernel:
    compilation_count = 0  # The number of kernels that this process has compiled.

    def __init__(
        self,
        equations: Equations,
        direction_count: int,
        return_sequences: bool,
        gradient_mode: GradientMode,
        target: CpuTarget,
    ) -> None:
        self._equations = equations
        self._direction_count = direction_count
        self._return_sequences = return_sequences
        self._gradient_mode = gradient_mode
        self._has_backward = gradient_mode is not GradientMode.NONE
        self._state_width = equations.state_width
        self._output_width = equations.output.width
        self._dropout_width = equations.get_buffer_width(Buffer.DROPOUT)
        self._zoneout_width = equations.get_buffer_width(Buffer.ZONEOUT)

        module, self._layout = generate_cell_module(equations, return_sequences, gradient_mode, target)
        parallel_matmul = compile_work_queue(target).get_address("parallel_matmul")
        self._library = JitLibrary(module, target, parallel_matmul=parallel_matmul)
        function_names = ("pack", "forward", "backward", "unpack") if self._has_backward else ("pack", "forward")
        self._function_addresses = {name: self._library.get_address(name) for name in function_names}

        # `unpack` writes all gradients into one array, each starting on a cache line.
        self._weight_shapes = [weight.shape for weight in equations.weights] * direction_count
        self._gradient_slices = []
        self._gradients_size = 0
        for size in map(math.prod, self._weight_shapes):
            self._gradient_slices.append(slice(self._gradients_size, self._gradients_size + size))
            self._gradients_size += round_up(size, CACHE_LINE_FLOATS)
        Kernel.compilation_count += 1

    def forward(self, batch: KernelBatch, max_threads: int) -> tuple[FloatArray, FloatArray, Tape]:
        """Return the outputs, the final states and the tape. Outputs concatenate the directions. Padding is 0."""
        direction_count = self._direction_count
        batch_size, step_count = batch.mask.shape
        inputs, input_indices = self._prepare_inputs(batch)
        weights = [
            _require_shape("weights", weight, shape)
            for weight, shape in zip(batch.weights, self._weight_shapes, strict=True)
        ]
        dropout_masks = zoneout_masks = None
        if self._dropout_width:
            dropout_masks = _require_shape(
                "dropout", batch.dropout_masks, (direction_count, batch_size, self._dropout_width)
            )
        if self._zoneout_width:
            zoneout_shape = (direction_count, batch_size, step_count, self._zoneout_width)
            zoneout_masks = _require_shape("zoneout", batch.zoneout_masks, zoneout_shape)

        plan = get_plan(self._layout, direction_count, self._has_backward, max_threads, batch.mask)
        workspace = KernelWorkspace(plan.saved_size, "tape")
        tape = Tape(plan, workspace, dropout_masks, zoneout_masks, batch.initial_state is not None)
        carry = self._create_carry(batch_size, batch.initial_state)
        if batch.last_state_fill and not tape.has_initial_state:
            carry[:, :, self._equations.states[-1].offset : self._state_width] = batch.last_state_fill
        has_nonzero_state = tape.has_initial_state and bool(carry.any())
        output_width = direction_count * self._output_width
        outputs = _allocate_sequences(plan, output_width) if self._return_sequences else None

        weight_addresses = array("q", map(get_address, weights))
        with acquire_thread_pool(plan.thread_count) as pool:
            run_work_items(self._build_pack_items(tape, weight_addresses), pool)
            self._run_shards(pool, tape, carry, inputs, outputs, has_nonzero_state, input_indices=input_indices)
        if outputs is None:
            outputs = carry[:, :, self._state_width :].swapaxes(0, 1).reshape(batch_size, output_width)
        return outputs, carry[:, :, : self._state_width], tape

    def backward(self, tape: Tape, output_gradients: FloatArray, final_state_gradients: FloatArray | None) -> Gradients:
        """Return the gradients of the forward call that returned `tape`, given those of its results."""
        plan = tape.plan
        direction_count = self._direction_count
        batch_size = plan.mask_shape[0]
        leading_shape = plan.mask_shape if self._return_sequences else (batch_size,)
        output_shape = (*leading_shape, direction_count * self._output_width)
        output_gradients = _require_shape("gradients", output_gradients, output_shape)
        carry = self._create_carry(batch_size, final_state_gradients)
        if not self._return_sequences:
            by_direction = output_gradients.reshape(batch_size, direction_count, self._output_width).swapaxes(0, 1)
            carry[:, :, self._state_width :] = by_direction
        input_gradients = []
        if self._gradient_mode is GradientMode.WEIGHTS_AND_INPUT:
            input_gradients = [_allocate_sequences(plan, self._equations.input_width) for _ in range(direction_count)]

        sequence_gradients = output_gradients if self._return_sequences else None
        shard_gradients = KernelWorkspace(len(plan.shards) * self._layout.gradients_size, "gradients")
        flat_gradients = buffers.allocate_aligned(self._gradients_size)
        unpack_items = self._build_unpack_items(plan, shard_gradients, flat_gradients)
        with acquire_thread_pool(plan.thread_count) as pool:
            self._run_shards(
                pool, tape, carry, input_gradients, sequence_gradients, tape.has_initial_state, shard_gradients
            )
            run_work_items(unpack_items, pool)

        if len(input_gradients) == 2:
            input_gradients[0] += input_gradients[1]
        weight_gradients = [
            flat_gradients[gradient_slice].reshape(shape)
            for gradient_slice, shape in zip(self._gradient_slices, self._weight_shapes, strict=True)
        ]
        initial_state_gradients = carry[:, :, : self._state_width] if tape.has_initial_state else None
        return Gradients(input_gradients[0] if input_gradients else None, initial_state_gradients, weight_gradients)

    def _prepare_inputs(self, batch: KernelBatch) -> tuple[list[FloatArray], NDArray[np.int64] | None]:
        """Return the input array of each direction and, if that is a lookup table, the row index of each position."""
        width = self._equations.input_width
        if batch.input_indices is None:
            return [_require_shape("inputs", batch.inputs, (*batch.mask.shape, width))] * self._direction_count, None
        input_indices = batch.input_indices.reshape(batch.mask.size).astype(np.int64)
        row_count = int(input_indices.max(initial=-1)) + 1
        return list(_require_shape("inputs", batch.inputs, (self._direction_count, row_count, width))), input_indices

    def _create_carry(self, batch_size: int, states: FloatArray | None) -> FloatArray:
        """Return a [directions, batch, carry width] array of zeros, with `states` in its leading columns."""
        carry = np.zeros((self._direction_count, batch_size, self._layout.carry_width), np.float32)
        if states is not None:
            shape = (self._direction_count, batch_size, self._state_width)
            carry[:, :, : self._state_width] = _require_shape("states", states, shape)
        return carry

    def _build_pack_items(self, tape: Tape, weight_addresses: array[int]) -> list[WorkItem]:
        table_address, weight_count = weight_addresses.buffer_info()
        bytes_per_direction = weight_addresses.itemsize * weight_count // self._direction_count
        items: list[WorkItem] = []
        for direction, packed_offset in enumerate(tape.plan.packed_offsets):
            for partition_index in range(tape.plan.partition_count):
                arguments = PackArguments(
                    packed_weights=tape.workspace.address + packed_offset,
                    weight_addresses=table_address + direction * bytes_per_direction,
                    partition_index=partition_index,
                    partition_count=tape.plan.partition_count,
                )
                items.append((self._function_addresses["pack"], *arguments))
        return items

    def _build_unpack_items(
        self, plan: ExecutionPlan, shard_gradients: KernelWorkspace, flat_gradients: FloatArray
    ) -> list[WorkItem]:
        direction_count = self._direction_count
        shard_size = self._layout.gradients_size
        result_address = get_address(flat_gradients)
        items: list[WorkItem] = []
        for direction in range(direction_count):
            for partition_index in range(plan.partition_count):
                arguments = UnpackArguments(
                    weight_gradients=result_address + direction * flat_gradients.nbytes // direction_count,
                    shard_gradients=shard_gradients.address + direction * shard_size * FLOAT_BYTES,
                    shard_count=len(plan.shards) // direction_count,
                    shard_stride=direction_count * shard_size,  # The shards of the two directions are interleaved.
                    partition_index=partition_index,
                    partition_count=plan.partition_count,
                )
                items.append((self._function_addresses["unpack"], *arguments))
        return items

    def _run_shards(
        self,
        pool: ThreadPool | None,
        tape: Tape,
        carry: FloatArray,
        inputs: Sequence[FloatArray],
        outputs: FloatArray | None,
        has_initial_state: bool,
        shard_gradients: KernelWorkspace | None = None,
        input_indices: NDArray[np.int64] | None = None,
    ) -> None:
        """Run `forward` on every shard, or `backward` if there are `shard_gradients` to accumulate into."""
        plan = tape.plan
        if shard_gradients is None:
            function_address, scratch_layout = self._function_addresses["forward"], plan.forward_scratch
            gradients_address, gradients_stride = 0, 0
        else:
            function_address, scratch_layout = self._function_addresses["backward"], plan.backward_scratch
            gradients_address, gradients_stride = shard_gradients.address, self._layout.gradients_size * FLOAT_BYTES
        scratch = KernelWorkspace(scratch_layout.size, "scratch")
        saved_address = tape.workspace.address
        queue_address = pool.queue_address if pool and plan.splits_matmuls else 0
        carry_address = get_address(carry)
        input_addresses = [get_address(direction_inputs) for direction_inputs in inputs]
        output_address = 0 if outputs is None else get_address(outputs)
        # This list keeps the arrays alive until the kernels have run.
        shard_indices = [] if input_indices is None else [input_indices[shard.positions] for shard in plan.shards]

        items = []
        for index, (shard, shard_scratch) in enumerate(zip(plan.shards, scratch_layout.shards, strict=True)):
            direction = shard.direction
            arguments = RecurrentArguments(
                work_queue=queue_address,
                step_count=shard.step_count,
                steps_per_chunk=shard_scratch.steps_per_chunk,
                has_initial_state=has_initial_state,
                step_offsets=shard.step_offsets_address,
                example_indices=shard.example_indices_address,
                positions=shard.positions_address,
                input_indices=get_address(shard_indices[index]) if shard_indices else shard.positions_address,
                packed_weights=saved_address + plan.packed_offsets[direction],
                weight_gradients=gradients_address + index * gradients_stride,
                step_region=scratch.address + shard_scratch.step_offset,
                chunk_region=scratch.address + shard_scratch.chunk_offset,
                tape_region=saved_address + plan.tape_offsets[index],
                carry_region=scratch.address + shard_scratch.carry_offset,
                batch_carry=carry_address + direction * carry.strides[0],
                inputs=input_addresses[direction] if input_addresses else 0,
                outputs=output_address + direction * self._output_width * FLOAT_BYTES if output_address else 0,
                output_stride=self._direction_count * self._output_width,
                dropout_masks=0 if tape.dropout_masks is None else get_address(tape.dropout_masks[direction]),
                zoneout_masks=0 if tape.zoneout_masks is None else get_address(tape.zoneout_masks[direction]),
            )
            items.append((function_address, *arguments))
        run_work_items(items, None if plan.splits_matmuls else pool)


def _require_shape(name: str, values: FloatArray | None, expected_shape: tuple[int, ...]) -> FloatArray:
    """Return `values` as contiguous float32. Raise ValueError for another shape, since kernels check no bounds."""
    if values is None or values.shape != expected_shape:
        raise ValueError(f"Expected {name} of shape {expected_shape}, but got {getattr(values, 'shape', None)}.")
    return np.ascontiguousarray(values, np.float32)


def _allocate_sequences(plan: ExecutionPlan, width: int) -> FloatArray:
    """Return a [batch, steps, width] array that is zero at padded steps and uninitialised elsewhere."""
    sequences = buffers.allocate_aligned(*plan.mask_shape, width)
    if len(plan.padding_positions):
        sequences.reshape(-1, width)[plan.padding_positions] = 0
    return sequences
