"""Emits one stage over a range of rows: its matmuls, or its fused elementwise loop."""

from llvmlite import ir

from rnnbuild.graph.equations import Equations
from rnnbuild.graph.nodes import Buffer, Node, Op
from rnnbuild.kernels.codegen.arguments import RecurrentArguments
from rnnbuild.kernels.codegen.builder import FunctionBuilder, Int, Pointer, Variable, Vector
from rnnbuild.kernels.codegen.elementwise import ELEMENTWISE_EMITTERS
from rnnbuild.kernels.codegen.layout import BufferLayout, Region, compute_row_stride
from rnnbuild.kernels.codegen.matmul import MatmulArguments
from rnnbuild.kernels.codegen.schedule import ConcatWrite
from rnnbuild.kernels.codegen.target import CpuTarget
from rnnbuild.utils.arrays import ceil_div

# An activation is a long dependency chain, so a loop that has one interleaves this many vectors.
ACTIVATION_UNROLL_FACTOR = 4

RowAddresses = dict[Region | Buffer, Pointer]


class StageEmitter:
    def __init__(
        self,
        function: FunctionBuilder,
        args: RecurrentArguments[Pointer, Int],
        equations: Equations,
        layout: BufferLayout,
        target: CpuTarget,
    ) -> None:
        self._function = function
        self._args = args
        self._equations = equations
        self._layout = layout
        self._target = target
        self._matmul = function.ir.module.get_global("parallel_matmul")
        self._region_addresses = {
            Region.STEP: args.step_region,
            Region.CHUNK: args.chunk_region,
            Region.TAPE: args.tape_region,
            Region.CARRY: args.carry_region,
        }
        # These matrices multiply a state, so their matmuls can be skipped while it is all zeros.
        self._state_matrices = {
            node.name for node in equations.nodes if node.op is Op.MATMUL and _is_state(node.args[0])
        }
        # The shard row that each region currently starts with. The caller updates it for each chunk and step.
        self.first_rows = dict.fromkeys(Region, function.make_int(0))

    def emit_matmuls(self, nodes: list[Node], first_row: Int, stop_row: Int) -> None:
        starts_from_zero_state = (first_row + self._args.has_initial_state).is_equal(0)
        for node in nodes:
            skip_first_step = starts_from_zero_state if node.name in self._state_matrices else None
            if node.op is Op.ADD_TO_MATRIX:
                arguments = self._build_gradient_arguments(node, first_row, stop_row, skip_first_step)
            else:
                arguments = self._build_weight_arguments(node, first_row, stop_row, skip_first_step)
            self._function.emit_call(self._matmul, self._args.work_queue, *arguments)

    def _build_gradient_arguments(
        self, node: Node, first_row: Int, stop_row: Int, skip_first_step: ir.Value | None
    ) -> MatmulArguments[Pointer, Int | int]:
        """Return the arguments for `weight gradient += input.T @ output gradient`."""
        if skip_first_step is not None:
            first_row = self._args.step_offsets.load_int(1).select_if(skip_first_step, first_row)
        matmul_input, output_gradient = node.args
        a, a_stride = self._locate_operand(matmul_input, first_row)
        b, b_stride = self._locate_operand(output_gradient, first_row)
        c = self._args.weight_gradients + self._layout.gradient_offsets[node.name]
        return MatmulArguments(
            row_count=matmul_input.width,
            depth=stop_row - first_row,
            vector_count=ceil_div(node.width, self._target.lanes),
            a=a,
            a_row_stride=1,
            a_column_stride=a_stride,
            b=b,
            b_row_stride=b_stride,
            b_panel_stride=self._target.panel_width,
            c=c,
            c_row_stride=compute_row_stride(node.width),
            accumulate=1,
        )

    def _build_weight_arguments(
        self, node: Node, first_row: Int, stop_row: Int, skip_first_step: ir.Value | None
    ) -> MatmulArguments[Pointer, Int | int]:
        """Return the arguments for `node = input @ packed weight`. A depth of 0 writes zeros."""
        matmul_input = node.args[0]
        b = self._args.packed_weights + self._layout.packed_offsets[node.op, node.name]
        depth: Int | int = matmul_input.width
        if skip_first_step is not None:
            depth = self._function.make_int(0).select_if(skip_first_step, depth)
        row_count = stop_row - first_row
        a, a_stride = self._locate_operand(matmul_input, first_row)
        c, c_stride = self._locate_operand(node, first_row)
        return MatmulArguments(
            row_count=row_count,
            depth=depth,
            vector_count=ceil_div(node.width, self._target.lanes),
            a=a,
            a_row_stride=a_stride,
            a_column_stride=1,
            b=b,
            b_row_stride=self._target.panel_width,
            b_panel_stride=matmul_input.width * self._target.panel_width,
            c=c,
            c_row_stride=c_stride,
            accumulate=0,
        )

    def emit_fused_loop(self, nodes: list[Node], width: int, first_row: Int, stop_row: Int) -> None:
        function = self._function
        lanes = self._target.lanes
        if any(node.op in (Op.TANH, Op.SIGMOID, Op.EXP) for node in nodes):
            lanes *= ACTIVATION_UNROLL_FACTOR
        with function.emit_for_loop(first_row, stop_row) as row:
            storages: list[Region | Buffer] = [*Region, *_find_accessed_buffers(nodes)]
            row_addresses = {storage: self._locate_row(storage, row) for storage in storages}
            accumulators = {
                node: function.declare_variable(function.make_vector(0, lanes))
                for node in nodes
                if node.op is Op.REDUCE_SUM
            }
            for column, block_lanes in function.iterate_blocks(width, lanes):
                self._emit_loop_body(nodes, row_addresses, accumulators, column, block_lanes)
            for node, accumulator in accumulators.items():
                self._locate_node(node, row_addresses).store_vector(accumulator.load_value().sum_lanes())

    def _emit_loop_body(
        self,
        nodes: list[Node],
        row_addresses: RowAddresses,
        accumulators: dict[Node, Variable],
        column: Int | int,
        lanes: int,
    ) -> None:
        """Emit all of `nodes` for the `lanes` units that start at `column`."""
        values: dict[Node, Vector] = {}

        def compute_value(node: Node) -> Vector:
            match node.op:
                case Op.CONSTANT:
                    return self._function.make_vector(node.value, lanes)
                case Op.READ:
                    return (row_addresses[Buffer(node.name)] + node.offset + column).load_vector(lanes)
                case Op.VECTOR:
                    weight = self._args.packed_weights + self._layout.packed_offsets[Op.VECTOR, node.name]
                    return (weight + node.offset + column).load_vector(lanes)
                case Op.BROADCAST:
                    return self._locate_node(node.args[0], row_addresses).load_broadcast(lanes)
            return ELEMENTWISE_EMITTERS[node.op](*map(get_value, node.args))

        def get_value(node: Node) -> Vector:
            if node not in values:
                if node in self._layout.locations or node.op is Op.SLICE:
                    values[node] = (self._locate_node(node, row_addresses) + column).load_vector(lanes)
                else:
                    values[node] = compute_value(node)
            return values[node]

        # Stores are deferred to the end, since a new state overwrites an old one that a later node may read.
        stores: list[tuple[Pointer, Vector]] = []
        for node in nodes:
            if isinstance(node, ConcatWrite):
                address = self._locate_node(node.concatenation, row_addresses) + node.offset
                stores.append((address, get_value(node.args[0])))
            elif node.op is Op.WRITE:
                address = row_addresses[Buffer(node.name)] + node.offset
                stores.append((address, get_value(node.args[0])))
            elif node.op is Op.ADD_TO_VECTOR:
                address = self._args.weight_gradients + self._layout.gradient_offsets[node.name] + node.offset
                stores.append((address, (address + column).load_vector(lanes) + get_value(node.args[0])))
            elif node.op is Op.REDUCE_SUM:
                partial_sum = accumulators[node].load_value()
                accumulators[node].store_value(partial_sum + get_value(node.args[0]).pad_lanes(partial_sum.lanes))
            else:
                values[node] = compute_value(node)
                if node in self._layout.locations:
                    stores.append((self._locate_node(node, row_addresses), values[node]))
        for address, vector in stores:
            (address + column).store_vector(vector)

    def _locate_row(self, storage: Region | Buffer, row: Int) -> Pointer:
        """Return the address in `storage` of the shard's row `row`."""
        args = self._args
        if storage in (Buffer.STATE, Buffer.D_STATE):
            storage = Region.CARRY
        if isinstance(storage, Region):
            offset = (row - self.first_rows[storage]) * self._layout.row_strides[storage]
            return self._region_addresses[storage] + offset
        if storage is Buffer.DROPOUT:
            return args.dropout_masks + args.example_indices.load_int(row) * self._equations.get_buffer_width(storage)
        position = args.positions.load_int(row)
        if storage is Buffer.ZONEOUT:
            return args.zoneout_masks + position * self._equations.get_buffer_width(storage)
        if storage in (Buffer.INPUT, Buffer.D_INPUT):
            return args.inputs + args.input_indices.load_int(row) * self._equations.input_width
        return args.outputs + position * args.output_stride

    def _locate_operand(self, node: Node, row: Int) -> tuple[Pointer, int]:
        """Return the address of the stored `node` in `row`, and the stride between its rows."""
        region, offset = self._layout.get_location(node)
        return self._locate_row(region, row) + offset, self._layout.row_strides[region]

    def _locate_node(self, node: Node, row_addresses: RowAddresses) -> Pointer:
        """Return the address of the stored `node` in the current row."""
        region, offset = self._layout.get_location(node)
        return row_addresses[region] + offset


def _find_accessed_buffers(nodes: list[Node]) -> list[Buffer]:
    """Return the buffers that `nodes` and their arguments read or write."""
    accesses = (access for node in nodes for access in (node, *node.args))
    return [Buffer(access.name) for access in accesses if access.op in (Op.READ, Op.WRITE) and access.name]


def _is_state(node: Node) -> bool:
    """Return whether `node` is a state, with or without recurrent dropout."""
    has_dropout = node.op is Op.MULTIPLY and node.args[1].reads_buffer(Buffer.DROPOUT)
    return (node.args[0] if has_dropout else node).reads_buffer(Buffer.STATE)
