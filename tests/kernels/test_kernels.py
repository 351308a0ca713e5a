"""The generated code in isolation: random cells and shapes, memory bounds, threads and other instruction sets."""

import operator
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import ir

from rnnbuild.graph import exp, mean, relu, sigmoid, sqrt, tanh
from rnnbuild.graph.cells import trace_cell
from rnnbuild.graph.cells.gates import Gates
from rnnbuild.graph.cells.lstm import Lstm
from rnnbuild.kernels import kernel as kernel_module
from rnnbuild.kernels.codegen.builder import Int, Pointer, define_function
from rnnbuild.kernels.codegen.effects import GradientMode
from rnnbuild.kernels.codegen.matmul import generate_matmul_module
from rnnbuild.kernels.codegen.recurrent import generate_cell_module
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary, get_host_target
from rnnbuild.kernels.kernel import KernelBatch, get_kernel
from rnnbuild.kernels.ops.dense import matmul, matmul_transposed
from rnnbuild.kernels.ops.embedding_gradient import replace_rows
from rnnbuild.kernels.runtime import buffers, plan
from rnnbuild.kernels.runtime.partition import partition_batch
from rnnbuild.layers.backends.call import RecurrenceCall
from rnnbuild.layers.backends.tf_ops import run_portable
from tests.support.assertions import assert_close

GUARD_SIZE = 64
CANARY = np.float32(-7.25e30)

# Each builds a value from the cell, its input, two earlier values and an unused weight name.
RANDOM_OPERATIONS = [
    lambda cell, x, a, b, name: a + b,
    lambda cell, x, a, b, name: a - b,
    lambda cell, x, a, b, name: a * b,
    lambda cell, x, a, b, name: sigmoid(cell.affine(name, a, x)),
    lambda cell, x, a, b, name: relu(a + 0.1),
    lambda cell, x, a, b, name: a * cell.weight(name),
    lambda cell, x, a, b, name: a * mean(b),
    lambda cell, x, a, b, name: a / sqrt(1 + b * b),
    lambda cell, x, a, b, name: exp(tanh(cell.project(name, a))),
    lambda cell, x, a, b, name: a + cell.weight(name, width=1),
]


def trace_lstm(input_width=5, units=9, **gates):
    return trace_cell("lstm", Lstm(**gates), input_width, units)


def make_random_batch(equations, mask, direction_count, rng):
    def sample_normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    weights = [
        sample_normal(*weight.shape) / np.float32(np.sqrt(weight.rows or 4))
        for weight in equations.weights * direction_count
    ]
    inputs = sample_normal(*mask.shape, equations.input_width)
    return KernelBatch(inputs, mask, weights, sample_normal(direction_count, len(mask), equations.state_width))


@st.composite
def draw_cell(draw):
    instruction = st.tuples(st.integers(0, len(RANDOM_OPERATIONS) - 1), st.integers(0, 99), st.integers(0, 99))
    instructions = draw(st.lists(instruction, min_size=1, max_size=9))

    def run_step(cell, x):
        first, second = cell.state("first"), cell.state("second")
        values = [first, second, tanh(cell.affine("read", x, first))]
        for index, (operation_index, left_index, right_index) in enumerate(instructions):
            left, right = values[left_index % len(values)], values[right_index % len(values)]
            values.append(RANDOM_OPERATIONS[operation_index](cell, x, left, right, f"w{index}"))
        cell.update(first, tanh(values[-1] + values[2]))
        cell.update(second, draw(st.sampled_from([first, second, tanh(values[-2])])))
        return values[-1]

    gates = Gates(bias=draw(st.booleans()), rank=draw(st.sampled_from([None, 1, 3])))
    return trace_cell(run_step, gates, draw(st.integers(1, 20)), draw(st.integers(1, 40)))


@pytest.fixture
def check_canaries(monkeypatch):
    """Allocate every buffer with its exact size, filled with NaN, between canaries. Return a function to check them."""
    allocations = []

    def allocate_guarded(*shape):
        allocation = np.full(int(np.prod(shape)) + 2 * GUARD_SIZE, CANARY)
        allocation[GUARD_SIZE:-GUARD_SIZE] = np.nan
        allocations.append(allocation)
        return allocation[GUARD_SIZE:-GUARD_SIZE].reshape(shape)

    class GuardedWorkspace:
        def __init__(self, size, pool_name):
            self.buffer = allocate_guarded(size)
            self.address = self.buffer.ctypes.data

    def assert_canaries_intact():
        while allocations:
            allocation = allocations.pop()
            assert (allocation[:GUARD_SIZE] == CANARY).all()
            assert (allocation[-GUARD_SIZE:] == CANARY).all()

    monkeypatch.setattr(buffers, "allocate_aligned", allocate_guarded)
    monkeypatch.setattr(kernel_module, "KernelWorkspace", GuardedWorkspace)
    monkeypatch.setattr(plan, "MIN_MACS_PER_THREAD", 1)
    monkeypatch.setattr(plan, "BACKWARD_CHUNK_ROWS", 10)
    return assert_canaries_intact


@given(
    equations=draw_cell(),
    batch_size=st.integers(1, 15),
    step_count=st.integers(1, 9),
    mask_density=st.sampled_from([0, 0.6, 1]),
    direction_count=st.integers(1, 2),
    return_sequences=st.booleans(),
    max_threads=st.integers(1, 5),
    has_initial_state=st.booleans(),
)
def test_random_cells_match_portable_ops_and_stay_in_bounds(
    check_canaries,
    equations,
    batch_size,
    step_count,
    mask_density,
    direction_count,
    return_sequences,
    max_threads,
    has_initial_state,
):
    rng = np.random.default_rng(0)
    batch = make_random_batch(equations, rng.random((batch_size, step_count)) < mask_density, direction_count, rng)
    initial_state = batch.initial_state if has_initial_state else np.zeros_like(batch.initial_state)
    if not has_initial_state:
        batch = KernelBatch(batch.inputs, batch.mask, batch.weights)
    kernel = get_kernel(equations, direction_count, return_sequences, GradientMode.WEIGHTS_AND_INPUT)
    outputs, final_state, tape = kernel.forward(batch, max_threads)
    upstream = [rng.normal(size=result.shape).astype(np.float32) for result in (outputs, final_state)]
    input_gradients, state_gradients, weight_gradients = kernel.backward(tape, *upstream)
    check_canaries()
    assert input_gradients is not None
    assert (state_gradients is not None) == has_initial_state

    sources = [tf.constant(array, tf.float64) for array in (batch.inputs, initial_state, *batch.weights)]
    with tf.GradientTape() as gradient_tape:
        gradient_tape.watch(sources)
        inputs, state, *weights = sources
        call = RecurrenceCall(
            equations, direction_count, return_sequences, True, inputs, weights, tf.constant(batch.mask), state
        )
        expected_results = list(run_portable(call))
    expected_gradients = gradient_tape.gradient(
        expected_results, sources, [tf.constant(array, tf.float64) for array in upstream], unconnected_gradients="zero"
    )
    actual_arrays = [outputs, final_state, input_gradients, state_gradients, *weight_gradients]
    for actual, expected in zip(actual_arrays, expected_results + expected_gradients, strict=True):
        if actual is not None:
            np.testing.assert_allclose(actual, expected, atol=2e-4 * max(np.abs(expected).max(), 0.1))


@pytest.mark.parametrize(
    ("activation", "reference", "max_input"),
    [(tanh, np.tanh, 30), (sigmoid, lambda x: 1 / (1 + np.exp(-x)), 60), (exp, np.exp, 80)],
)
def test_activations_have_float32_precision(activation, reference, max_input):
    equations = trace_cell(lambda cell, x: cell.update(cell.state("h"), activation(x)), Gates(), 37, 37)
    inputs = np.linspace(-max_input, max_input, 37 * 2000, dtype=np.float32).reshape(1, -1, 37)
    inputs[0, 0, :3] = np.nan, np.inf, -np.inf
    kernel = get_kernel(equations, 1, True, GradientMode.NONE)
    outputs, _, _ = kernel.forward(KernelBatch(inputs, np.ones((1, 2000), bool), []), 1)
    np.testing.assert_allclose(outputs, reference(inputs.astype(np.float64)), rtol=4e-7, atol=1e-37)


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=12), st.integers(1, 4))
def test_partition_has_one_row_per_unmasked_step(mask_rows, max_shards):
    mask = np.array(mask_rows)
    for direction, is_ordered in ((0, operator.lt), (1, operator.gt)):
        shards = [shard for shard in partition_batch(mask, 2, max_shards) if shard.direction == direction]
        assert sorted(position for shard in shards for position in shard.positions) == np.flatnonzero(mask).tolist()
        for shard in shards:
            for example in set(shard.example_indices):
                positions = shard.positions[shard.example_indices == example]
                assert (positions // 6 == example).all()
                assert is_ordered(positions[:-1], positions[1:]).all()


def test_concurrent_calls_match_serial_calls():
    equations = trace_lstm(16, 48)
    rng = np.random.default_rng(0)
    kernel = get_kernel(equations, 2, True, GradientMode.WEIGHTS)
    batches = [make_random_batch(equations, rng.random((20, 30)) < 0.8, 2, rng) for _ in range(12)]

    def compute_gradients(batch):
        outputs, _, tape = kernel.forward(batch, 2)
        return np.concatenate([gradient.ravel() for gradient in kernel.backward(tape, outputs, None).weights])

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(compute_gradients, batches))
    np.testing.assert_array_equal(actual, list(map(compute_gradients, batches)))


def test_denormals_are_flushed_inside_kernels_only():
    equations = trace_cell(lambda cell, x: cell.update(cell.state("h"), x * 1e-20), Gates(), 1, 1)
    batch = KernelBatch(np.full((1, 1, 1), 1e-20, np.float32), np.ones((1, 1), bool), [])
    assert get_kernel(equations, 1, False, GradientMode.NONE).forward(batch, 1)[0] == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


def test_forward_rejects_mismatched_shapes():
    equations = trace_lstm()
    batch = make_random_batch(equations, np.ones((3, 4), bool), 1, np.random.default_rng(0))
    longer_mask = batch._replace(mask=np.ones((3, 5), bool))
    smaller_state = KernelBatch(batch.inputs, batch.mask, batch.weights, batch.initial_state[:, :2])
    for invalid_batch in (longer_mask, smaller_state):
        with pytest.raises(ValueError, match="of shape"):
            get_kernel(equations, 1, True, GradientMode.NONE).forward(invalid_batch, 1)


def test_caller_and_generator_bind_arguments_by_name():
    class CopyArguments[Address, Integer](NamedTuple):
        source_index: Integer
        destination: Address
        destination_index: Integer
        source: Address

    module = ir.Module()
    function, args = define_function(module, "copy", CopyArguments[Pointer, Int])
    function.emit_copy(args.source + args.source_index, args.destination + args.destination_index, 1, 1)
    function.emit_return()
    library = JitLibrary(module, get_host_target())
    source = np.array([5, 6, 7], np.float32)
    destination = np.zeros(3, np.float32)
    library.get_function("copy")(
        *CopyArguments(
            source=source.ctypes.data, source_index=2, destination=destination.ctypes.data, destination_index=1
        )
    )
    assert destination.tolist() == [0, 7, 0]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (CpuTarget("aarch64-unknown-linux-gnu", "cortex-a72", "+neon", 4, 32), r"fmla\s+v\d+\.4s"),
        (CpuTarget("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32), r"vfmadd\w+ps.*zmm"),
        (CpuTarget("x86_64-unknown-linux-gnu", "x86-64", "", 4, 16), r"\smulps.*xmm"),
    ],
)
def test_kernels_compile_to_each_instruction_set(target, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    equations = trace_lstm(21, 37, layer_norm=True)
    cell_module, _ = generate_cell_module(equations, True, GradientMode.WEIGHTS_AND_INPUT, target)
    for module in (generate_matmul_module(target), cell_module):
        assert re.search(instruction, target.create_machine().emit_assembly(target.optimize_module(module)))


def test_sizes_beyond_every_tile_and_chunk_boundary_match_portable_ops():
    equations = trace_lstm(70, 133)
    rng = np.random.default_rng(0)
    batch = make_random_batch(equations, np.arange(40) < rng.integers(41, size=(67, 1)), 1, rng)
    kernel = get_kernel(equations, 1, True, GradientMode.WEIGHTS)
    outputs, _, tape = kernel.forward(batch, 2)
    inputs, mask, initial_state, *weights = map(
        tf.constant, (batch.inputs, batch.mask, batch.initial_state, *batch.weights)
    )
    with tf.GradientTape() as gradient_tape:
        gradient_tape.watch(weights)
        expected_outputs = run_portable(
            RecurrenceCall(equations, 1, True, False, inputs, weights, mask, initial_state)
        ).outputs
    assert_close(outputs, expected_outputs)
    expected_gradients = gradient_tape.gradient(expected_outputs, weights, expected_outputs)
    for actual, expected in zip(kernel.backward(tape, outputs, None).weights, expected_gradients, strict=True):
        assert_close(actual, expected)


@given(st.integers(0, 500), st.integers(1, 40), st.integers(1, 40), st.integers(1, 3))
def test_matmuls_match_numpy_and_stay_in_bounds(check_canaries, row_count, depth, width, max_threads):
    rng = np.random.default_rng(row_count)
    inputs = rng.random((row_count, depth), np.float32)
    matrix = rng.random((depth, width), np.float32)
    output_gradients = rng.random((row_count, width), np.float32)
    assert_close(matmul(inputs, matrix, max_threads), inputs @ matrix, 1e-5)
    assert_close(matmul_transposed(inputs, output_gradients, max_threads), inputs.T @ output_gradients, 1e-5)
    check_canaries()


@given(st.lists(st.lists(st.integers(0, 6), max_size=12), min_size=1, max_size=3), st.integers(1, 21))
def test_replace_rows_sums_duplicates_and_clears_stale_rows(check_canaries, batches, width):
    table = buffers.allocate_aligned(7, width)
    stale_indices = np.arange(7)
    rng = np.random.default_rng(width)
    for indices in (np.array(batch, np.int64) for batch in batches):
        values = rng.standard_normal((len(indices), width), np.float32)
        expected = np.zeros((7, width))
        np.add.at(expected, indices, values)
        squared_norm = replace_rows(table, stale_indices, indices, values)
        assert squared_norm == pytest.approx((expected**2).sum(), rel=1e-4, abs=1e-6)
        assert_close(table, expected)
        stale_indices = indices
    check_canaries()
    for invalid_index in (-1, 7):
        with pytest.raises(ValueError, match="do not fit"):
            replace_rows(table, stale_indices, np.array([invalid_index]), np.zeros((1, width), np.float32))
