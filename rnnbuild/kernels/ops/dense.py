"""Matmuls of many rows with a small matrix, on NumPy arrays."""

import numpy as np

from rnnbuild.kernels.codegen.matmul import MatmulArguments, compile_matmul
from rnnbuild.kernels.codegen.target import get_host_target
from rnnbuild.kernels.runtime import buffers
from rnnbuild.kernels.runtime.buffers import FLOAT_BYTES, FloatArray, get_address
from rnnbuild.kernels.runtime.thread_pool import acquire_thread_pool, run_work_items
from rnnbuild.utils.arrays import round_up

BLOCK_ROWS = 192  # The rows of one work item. They stay in cache while all panels of the matrix are read.


def matmul(left: FloatArray, right: FloatArray, max_threads: int) -> FloatArray:
    """Return `left @ right`. `left` must be contiguous."""
    target = get_host_target()
    function_address = compile_matmul(target).get_address("matmul")
    padded_right = _pad_columns(right, target.lanes)
    depth, padded_width = padded_right.shape
    result = buffers.allocate_aligned(len(left), padded_width)
    left_address = get_address(left.reshape(len(left), depth))  # The reshape checks the depth.
    right_address = get_address(padded_right)
    result_address = get_address(result)
    vector_count = padded_width // target.lanes
    panel_width = target.panel_width
    items = []
    for first_row, row_count in _split_rows(len(left)):
        arguments = MatmulArguments(
            row_count=row_count,
            depth=depth,
            vector_count=vector_count,
            a=left_address + FLOAT_BYTES * first_row * depth,
            a_row_stride=depth,
            a_column_stride=1,
            b=right_address,
            b_row_stride=padded_width,
            b_panel_stride=panel_width,
            c=result_address + FLOAT_BYTES * first_row * padded_width,
            c_row_stride=padded_width,
            accumulate=0,
        )
        items.append((function_address, *arguments))
    with acquire_thread_pool(max_threads) as pool:
        run_work_items(items, pool)
    return result[:, : right.shape[1]]


def matmul_transposed(left: FloatArray, right: FloatArray, max_threads: int) -> FloatArray:
    """Return `left.T @ right`. Blocks of rows are summed in a fixed order, so that training is deterministic."""
    target = get_host_target()
    function_address = compile_matmul(target).get_address("matmul")
    padded_right = _pad_columns(right, target.lanes)
    left_width = left.shape[1]
    padded_width = padded_right.shape[1]
    blocks = _split_rows(len(left))
    partial_sums = buffers.allocate_aligned(len(blocks), left_width, padded_width)
    left_address = get_address(left.reshape(len(right), left_width))  # The reshape checks the row count.
    right_address = get_address(padded_right)
    sums_address = get_address(partial_sums)
    vector_count = padded_width // target.lanes
    panel_width = target.panel_width
    items = []
    for block_index, (first_row, row_count) in enumerate(blocks):
        arguments = MatmulArguments(
            row_count=left_width,
            depth=row_count,
            vector_count=vector_count,
            a=left_address + FLOAT_BYTES * first_row * left_width,
            a_row_stride=1,
            a_column_stride=left_width,
            b=right_address + FLOAT_BYTES * first_row * padded_width,
            b_row_stride=padded_width,
            b_panel_stride=panel_width,
            c=sums_address + FLOAT_BYTES * block_index * left_width * padded_width,
            c_row_stride=padded_width,
            accumulate=0,
        )
        items.append((function_address, *arguments))
    with acquire_thread_pool(max_threads) as pool:
        run_work_items(items, pool)
    return np.sum(partial_sums, axis=0)[:, : right.shape[1]]


def _split_rows(row_count: int) -> list[tuple[int, int]]:
    """Return the first row and the row count of each block."""
    return [(first_row, min(BLOCK_ROWS, row_count - first_row)) for first_row in range(0, row_count, BLOCK_ROWS)]


def _pad_columns(matrix: FloatArray, lanes: int) -> FloatArray:
    """Return a copy of `matrix` whose width is padded with zeros to a multiple of `lanes`."""
    padded = np.zeros((len(matrix), round_up(matrix.shape[1], lanes)), np.float32)
    padded[:, : matrix.shape[1]] = matrix
    return padded
