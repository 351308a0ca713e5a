"""Scatters an embedding's sparse gradient, whose row indices may repeat, into a dense table."""

from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from rnnbuild.kernels.codegen.builder import Int, Pointer, define_function
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary, get_host_target
from rnnbuild.kernels.runtime.buffers import FloatArray, get_address


class ReplaceRowsArguments[Address, Integer](NamedTuple):
    table: Address
    stale_indices: Address  # int64
    indices: Address  # int64
    values: Address
    squared_norm: Address  # One float, which receives the result.
    stale_count: Integer
    index_count: Integer


def replace_rows(
    table: FloatArray, stale_indices: NDArray[np.int64], indices: NDArray[np.int64], values: FloatArray
) -> float:
    """Zero the rows `stale_indices` of `table`, and add `values` to the rows `indices`. Return its squared norm.

    All other rows of `table` must already be zero.
    """
    # Viewed as unsigned, a negative index is also out of range.
    if values.shape != (len(indices), *table.shape[1:]) or indices.view(np.uint64).max(initial=0) >= len(table):
        raise ValueError(
            f"{len(indices)} row indices with values of shape {values.shape} do not fit a table of shape {table.shape}."
        )
    squared_norm = np.zeros(1, np.float32)
    arguments = ReplaceRowsArguments(
        table=get_address(table),
        stale_indices=get_address(stale_indices),
        indices=get_address(indices),
        values=get_address(values),
        squared_norm=get_address(squared_norm),
        stale_count=len(stale_indices),
        index_count=len(indices),
    )
    _compile_replace_rows(table[0].size, get_host_target()).get_function("replace_rows")(*arguments)
    return abs(squared_norm.item())


@cache
def _compile_replace_rows(width: int, target: CpuTarget) -> JitLibrary:
    module = ir.Module()
    function, args = define_function(module, "replace_rows", ReplaceRowsArguments[Pointer, Int])
    with function.emit_for_loop(0, args.stale_count) as row:
        for column, lanes in function.iterate_blocks(width, target.lanes):
            address = args.table + args.stale_indices.load_int(row) * width + column
            address.store_vector(function.make_vector(0, lanes))

    # The squared norm is the sum, over the rows of `values`, of their dot products with their final table rows.
    accumulator = function.declare_variable(function.make_vector(0, target.lanes))
    for is_scatter_pass in (True, False):
        with function.emit_for_loop(0, args.index_count) as row:
            for column, lanes in function.iterate_blocks(width, target.lanes):
                address = args.table + args.indices.load_int(row) * width + column
                values = (args.values + row * width + column).load_vector(lanes)
                if is_scatter_pass:
                    address.store_vector(address.load_vector(lanes) + values)
                else:
                    partial_sum = accumulator.load_value()
                    accumulator.store_value(partial_sum + (address.load_vector(lanes) * values).pad_lanes(target.lanes))
    args.squared_norm.store_vector(accumulator.load_value().sum_lanes())
    function.emit_return()
    return JitLibrary(module, target)
