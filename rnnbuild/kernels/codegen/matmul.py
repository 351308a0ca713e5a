"""Generates the one matmul that all kernels call. Its sizes and strides are run-time arguments."""

from functools import cache
from typing import NamedTuple

from llvmlite import ir

from rnnbuild.kernels.codegen.builder import FunctionBuilder, Int, Pointer, define_function
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary
from rnnbuild.utils.arrays import ceil_div

MAX_TILE_ROWS = 6
MIN_LAST_TILE_ROWS = 4
PREFETCH_DISTANCE = 16  # In rows of `b`.
MIN_ACCUMULATORS = 8  # The independent sums that are needed to hide the latency of multiply-add.


class MatmulArguments[Address, Integer](NamedTuple):
    """c[row_count, vector_count] = a[row_count, depth] @ b[depth, vector_count], plus the old c if `accumulate` is 1.

    Strides count floats, and one of the two strides of `a` must be 1. `b` is read in panels, whether it is packed or
    row-major. The rows of `b` and `c` are padded to full vectors, and the padding may contain anything.
    """

    row_count: Integer
    depth: Integer
    vector_count: Integer
    a: Address
    a_row_stride: Integer
    a_column_stride: Integer
    b: Address
    b_row_stride: Integer
    b_panel_stride: Integer
    c: Address
    c_row_stride: Integer
    accumulate: Integer


@cache
def compile_matmul(target: CpuTarget) -> JitLibrary:
    return JitLibrary(generate_matmul_module(target), target)


def generate_matmul_module(target: CpuTarget) -> ir.Module:
    module = ir.Module()
    function, args = define_function(module, "matmul", MatmulArguments[Pointer, Int])
    next_vector = function.declare_variable(function.make_int(0))

    def emit_column_loop(tile_width: int, tile_heights: range) -> None:
        """Process the remaining columns, `tile_width` vectors at a time, until fewer than that remain."""
        with function.emit_while_loop(next_vector, args.vector_count - (tile_width - 1)) as first_vector:
            panel = first_vector // target.vectors_per_panel
            panel_start = args.b + panel * args.b_panel_stride
            b = panel_start + (first_vector - panel * target.vectors_per_panel) * target.lanes
            next_row = function.declare_variable(function.make_int(0))
            with function.emit_while_loop(next_row, args.row_count) as first_row:
                height = _select_tile_height(args.row_count - first_row)
                a = args.a + first_row * args.a_row_stride
                c = args.c + first_row * args.c_row_stride + first_vector * target.lanes
                for tile_height in tile_heights:
                    with function.builder.if_then(height.is_equal(tile_height)):
                        _emit_tile(function, target, args._replace(a=a, b=b, c=c), tile_height, tile_width)
                next_row.store_value(first_row + height)
            next_vector.store_value(first_vector + tile_width)

    # With one or two rows, a tile spans several panels so that it has enough accumulators.
    for row_count in (1, 2):
        panel_count = ceil_div(MIN_ACCUMULATORS, row_count * target.vectors_per_panel)
        if panel_count > 1:
            with function.builder.if_then(args.row_count.is_equal(row_count)):
                emit_column_loop(panel_count * target.vectors_per_panel, range(row_count, row_count + 1))
    tile_width = target.vectors_per_panel
    while tile_width:
        emit_column_loop(tile_width, range(1, MAX_TILE_ROWS + 1))
        tile_width //= 2
    function.emit_return()
    return module


def _select_tile_height(remaining_rows: Int) -> Int:
    """Return the largest tile height that leaves either no rows or at least MIN_LAST_TILE_ROWS."""
    fits_in_one_tile = remaining_rows < MAX_TILE_ROWS + 1
    return remaining_rows.select_if(fits_in_one_tile, (remaining_rows - MIN_LAST_TILE_ROWS).clamp_max(MAX_TILE_ROWS))


def _emit_tile(
    function: FunctionBuilder, target: CpuTarget, args: MatmulArguments[Pointer, Int], height: int, width: int
) -> None:
    """Compute a tile of `c`, `height` rows by `width` vectors, which stays in registers through the full depth."""
    lanes = target.lanes
    c_addresses = {
        (row, column): args.c + args.c_row_stride * row + column * lanes
        for row in range(height)
        for column in range(width)
    }
    accumulators = {index: function.declare_variable(function.make_vector(0, lanes)) for index in c_addresses}
    with function.builder.if_then(args.accumulate.is_equal(1)):
        for index, address in c_addresses.items():
            accumulators[index].store_value(address.load_vector(lanes))
    for row in range(height):
        (args.c + args.c_row_stride * (row + height)).prefetch_line()  # For the next tile.
    b_columns = []
    for column in range(width):
        panel, vector_in_panel = divmod(column, target.vectors_per_panel)
        b_columns.append(args.b + args.b_panel_stride * panel + vector_in_panel * lanes)

    def emit_depth_loop(a_row_stride: Int | int, a_column_stride: Int | int) -> None:
        with function.emit_for_loop(0, args.depth) as k:
            b_vectors = [(b_column + k * args.b_row_stride).load_vector(lanes) for b_column in b_columns]
            (b_columns[0] + (k + PREFETCH_DISTANCE) * args.b_row_stride).prefetch_line()
            is_column_major = isinstance(a_row_stride, int)
            if is_column_major:
                (args.a + (k + PREFETCH_DISTANCE // 2) * a_column_stride + (height - 1)).prefetch_line()
            for row in range(height):
                a_element = args.a + function.make_int(a_row_stride) * row + k * a_column_stride
                a_vector = a_element.load_broadcast(lanes)
                for column, b_vector in enumerate(b_vectors):
                    accumulator = accumulators[row, column]
                    accumulator.store_value(a_vector * b_vector + accumulator.load_value())

    # One loop for each layout of `a`: a stride that is known to be 1 saves a fifth of the instructions.
    with function.builder.if_else(args.a_column_stride.is_equal(1)) as (row_major, column_major):
        with row_major:
            emit_depth_loop(args.a_row_stride, 1)
        with column_major:
            emit_depth_loop(1, args.a_column_stride)
    for index, address in c_addresses.items():
        address.store_vector(accumulators[index].load_value())
