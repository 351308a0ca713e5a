"""Generates `pack`, which copies weights into the kernels' layout, and `unpack`, which copies their gradients out."""

from llvmlite import ir

from rnnbuild.graph.equations import Weight
from rnnbuild.graph.nodes import Op
from rnnbuild.kernels.codegen.arguments import PackArguments, UnpackArguments
from rnnbuild.kernels.codegen.builder import FunctionBuilder, Int, Pointer, define_function
from rnnbuild.kernels.codegen.layout import CACHE_LINE_FLOATS, BufferLayout, compute_row_stride
from rnnbuild.kernels.codegen.target import CpuTarget
from rnnbuild.utils.arrays import round_up

BLOCK_SIZE = 4  # A matrix is transposed in square blocks of this size, which every instruction set shuffles well.
UNPACK_UNROLL_FACTOR = 4


def generate_pack(module: ir.Module, weights: tuple[Weight, ...], layout: BufferLayout, target: CpuTarget) -> None:
    """Add `pack` to `module`. The last partition packs the transposed matrices, and the first everything else."""
    function, args = define_function(module, "pack", PackArguments[Pointer, Int])
    weight_indices = {weight.name: index for index, weight in enumerate(weights)}
    for (op, name), offset in layout.packed_offsets.items():
        partition_index = args.partition_count - 1 if op is Op.MATMUL_TRANSPOSED else 0
        with function.builder.if_then(args.partition_index.is_equal(partition_index)):
            source = args.weight_addresses.load_pointer(weight_indices[name])
            destination = args.packed_weights + offset
            shape = weights[weight_indices[name]].shape
            if op is Op.VECTOR:
                function.emit_copy(source, destination, shape[0], target.lanes)
            elif op is Op.MATMUL:
                _pack_panels(function, source, destination, shape, target.panel_width)
            else:
                _pack_transposed_panels(function, source, destination, shape, target.panel_width)
    function.emit_return()


def generate_unpack(module: ir.Module, weights: tuple[Weight, ...], layout: BufferLayout, target: CpuTarget) -> None:
    """Add `unpack` to `module`. It sums the shards' gradients in a fixed order, so that training is deterministic."""
    function, args = define_function(module, "unpack", UnpackArguments[Pointer, Int])
    destination = args.weight_gradients
    for weight in weights:
        row_count = weight.rows or 1
        row_stride = compute_row_stride(weight.width)
        source = args.shard_gradients + layout.gradient_offsets[weight.name]
        first_row = args.partition_index * row_count // args.partition_count
        stop_row = (args.partition_index + 1) * row_count // args.partition_count
        with function.emit_for_loop(first_row, stop_row) as row:
            for column, lanes in function.iterate_blocks(weight.width, UNPACK_UNROLL_FACTOR * target.lanes):
                accumulator = function.declare_variable(function.make_vector(0, lanes))
                with function.emit_for_loop(0, args.shard_count) as shard:
                    partial_sum = accumulator.load_value()
                    term = (source + shard * args.shard_stride + row * row_stride + column).load_vector(lanes)
                    accumulator.store_value(partial_sum + term)
                (destination + row * weight.width + column).store_vector(accumulator.load_value())
        destination += round_up(row_count * weight.width, CACHE_LINE_FLOATS)
    function.emit_return()


def _pack_panels(
    function: FunctionBuilder, source: Pointer, destination: Pointer, shape: tuple[int, ...], panel_width: int
) -> None:
    """Copy a row-major matrix into consecutive panels of `panel_width` columns."""
    row_count, width = shape
    for first_row, block_height in function.iterate_blocks(row_count, BLOCK_SIZE):
        for column, column_count in function.iterate_blocks(width, panel_width):
            for row_offset in range(block_height):
                row = function.make_int(first_row) + row_offset
                values = (source + row * width + column).load_vector(column_count)
                (destination + function.make_int(column) * row_count + row * panel_width).store_vector(values)


def _pack_transposed_panels(
    function: FunctionBuilder, source: Pointer, destination: Pointer, shape: tuple[int, ...], panel_width: int
) -> None:
    """Copy the transpose of a row-major matrix into consecutive panels of `panel_width` columns."""
    row_count, width = shape
    for first_row, panel_rows in function.iterate_blocks(row_count, panel_width):
        for column, block_width in function.iterate_blocks(width, BLOCK_SIZE):
            for row_in_panel, block_height in function.iterate_blocks(panel_rows, BLOCK_SIZE):
                block = source + (function.make_int(first_row) + row_in_panel) * width + column
                # A block with too few rows repeats its last row, which lands in the panel's padding.
                rows = [
                    (block + min(row, block_height - 1) * width).load_vector(block_width) for row in range(BLOCK_SIZE)
                ]
                upper_rows = rows[0].shuffle_lanes(range(2 * block_width), rows[1])
                lower_rows = rows[2].shuffle_lanes(range(2 * block_width), rows[3])
                for column_offset in range(block_width):
                    panel = destination + function.make_int(first_row) * width
                    address = panel + (function.make_int(column) + column_offset) * panel_width + row_in_panel
                    column_lanes = range(column_offset, BLOCK_SIZE * block_width, block_width)
                    address.store_vector(upper_rows.shuffle_lanes(column_lanes, lower_rows))
