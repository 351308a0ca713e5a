"""Renders the graph of a scan's step, or of a map, as C statements."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from rnnbuild.compiler.backends.c.expressions import PRIMARY, Expression, FixedPointArithmetic, FloatArithmetic
from rnnbuild.compiler.backends.c.literals import format_block
from rnnbuild.compiler.backends.c.schedule import CALL_OPS, RECOMPUTED_OPS, Schedule
from rnnbuild.compiler.backends.c.weights import get_panel_width, pad_to_vectors
from rnnbuild.compiler.ir import Program
from rnnbuild.graph.nodes import Node, Op, sort_topologically


class GraphCode:
    """The statements that compute `outputs` and the next `states`, and the scratch memory that they need."""

    def __init__(
        self,
        name: str,
        program: Program,
        states: Mapping[Node, Node],
        outputs: Sequence[Node],
        addresses: Mapping[Node, str],
        reversal_flag: str | None = None,
    ) -> None:
        """`addresses` has a C expression for each placeholder that the graph reads.

        `reversal_flag` names a variable that toggles at each step. While it is set, matrices are read from their ends.
        """
        self.name = name
        self.statements: list[str] = []
        self.state_updates: list[str] = []  # These must follow every use of the outputs.
        self.scratch_sizes: dict[str, int] = {}
        self.op_counts: Counter[str] = Counter()  # For the estimate of code size.
        self._program = program
        self._addresses = dict(addresses)
        self._arithmetic = FixedPointArithmetic(program) if program.is_quantized else FloatArithmetic()
        self._schedule = Schedule(states, outputs)
        self._name_counts: Counter[str] = Counter()
        self._scratch_names: dict[Node, str] = {}
        self._state_names = {next_value: state.name for state, next_value in states.items()}
        # These nodes are read from memory as `scalar_t`, even if they are also soft floats.
        self._scalar_nodes = {*states, *states.values(), *outputs}
        self._scalar_nodes |= {
            arg for node in self._schedule.nodes if node.op in (*CALL_OPS, Op.SLICE) for arg in node.args
        }

        in_place = {new: state for state, new in states.items() if self._schedule.can_overwrite(state, new)}
        self._addresses |= {next_value: addresses[state] for next_value, state in in_place.items()}
        self._emit_groups(reversal_flag)
        self._emit_state_updates(
            {state: new for state, new in states.items() if in_place.get(new) is not state and new is not state}
        )

    def get_address(self, node: Node) -> str:
        """Return a C expression for a pointer to the first element of `node`."""
        if node.op in (Op.VECTOR, Op.SLICE):
            array = node.name if node.op is Op.VECTOR else self.get_address(node.args[0])
            return f"{array} + {node.offset}" if node.offset else array
        return self._addresses[node]

    def _emit_groups(self, reversal_flag: str | None) -> None:
        if reversal_flag:
            self.statements.append(f"{reversal_flag} ^= 1; /* Start with the weights that are still in the cache. */")
        groups = self._schedule.groups
        for group in groups:
            self._addresses |= {node: self._allocate_scratch(node) for node in group if node not in self._addresses}
        for are_matmuls, consecutive_groups in groupby(groups, lambda group: group[0].op is Op.MATMUL):
            if are_matmuls:
                self._emit_matmuls([node for (node,) in consecutive_groups], reversal_flag)
                continue
            for group in consecutive_groups:
                if group[0].op is Op.CONCAT:
                    self._emit_concatenation(group[0])
                elif group[0].op is Op.LOOKUP:
                    self._emit_lookup(group[0])
                else:
                    self._emit_fused_loop(group)

    def _emit_state_updates(self, states: Mapping[Node, Node]) -> None:
        for state, next_value in states.items():
            source = self.get_address(next_value)
            size = get_storage_size(self._program, state)
            if next_value in states:  # It is another state, which may be overwritten first.
                source = self._allocate_scratch(next_value)
                self.statements.append(f"copy_values({source}, {self.get_address(next_value)}, {size});")
            self.state_updates.append(f"copy_values({self.get_address(state)}, {source}, {size});")

    def _emit_concatenation(self, node: Node) -> None:
        """A vector store may overrun one argument, but only into the memory of the next."""
        self.op_counts[node.op] += 1
        offset = 0
        for arg in node.args:
            value = self._arithmetic.wrap_load(f"load_vector({self.get_address(arg)} + i)", arg)
            value = self._arithmetic.to_storage_format(value, node)
            self._emit_loop(arg.width, [f"store_vector({self.get_address(node)} + {offset} + i, {value.vector});"])
            offset += arg.width

    def _emit_lookup(self, node: Node) -> None:
        self.op_counts[node.op] += 1
        index = f"{self.get_address(node.args[0])}[{node.offset}]"
        self.statements.append(f"copy_column({self.get_address(node)}, {index}, {self._format_matrix(node)});")

    def _emit_matmuls(self, matmuls: list[Node], reversal_flag: str | None) -> None:
        self.op_counts[Op.MATMUL] += len(matmuls)
        calls = [self._format_matmul(node, is_reversed=False) for node in matmuls]
        if reversal_flag is None:
            self.statements += calls
            return
        are_chained = any(source in matmuls for node in matmuls for source in sort_topologically(node.args))
        reversed_order = matmuls if are_chained else matmuls[::-1]
        reversed_calls = [self._format_matmul(node, is_reversed=True) for node in reversed_order]
        self.statements += format_block(f"if (LANES > 1 && {reversal_flag})", reversed_calls)[:-1]
        self.statements += format_block("} else", calls)

    def _format_matmul(self, node: Node, is_reversed: bool) -> str:
        program, (source,) = self._program, node.args
        if program.is_quantized:
            sum_frac_bits = program.frac_bits[source] + program.matrices[node.name].frac_bits
            last_argument = sum_frac_bits - program.frac_bits[node]
        else:
            last_argument = int(is_reversed)
        operands = f"{self.get_address(node)}, {self.get_address(source)}, {self._format_matrix(node)}"
        return f"compute_matmul({operands}, {last_argument});"

    def _format_matrix(self, node: Node) -> str:
        """Return the kernel arguments that describe the matrix of `node`."""
        row_count, column_count = self._program.weights[node.name].shape
        arrays = f"{node.name}, {node.name}_scales" if self._program.is_quantized else node.name
        return f"{arrays}, {row_count}, {column_count}, {get_panel_width(column_count)}"

    def _emit_fused_loop(self, stored_nodes: list[Node]) -> None:
        arithmetic, floating_nodes = self._arithmetic, self._program.floating_nodes
        body: list[str] = []
        values: dict[Node, Expression] = {}

        def render_node(node: Node) -> Expression:
            if node in values:
                return values[node]
            if node.op is Op.CONSTANT:
                return arithmetic.make_constant(node)
            if node.op is Op.BROADCAST:
                return self._render_broadcast(node.args[0])
            if node.op in (Op.VECTOR, Op.SLICE) or (node in self._addresses and node not in stored_nodes):
                self.op_counts["load"] += 1
                value = self._render_load(node)
            elif node.op is Op.REDUCE_SUM:
                value = self._render_sum(node.args[0])
            else:
                value = arithmetic.apply_op(node, [render_node(arg) for arg in node.args])
            self.op_counts[node.op] += 1
            if node in stored_nodes and node not in floating_nodes:
                value = arithmetic.to_storage_format(value, node)
            if node in stored_nodes or node.op in (Op.TANH, Op.SIGMOID) or len(self._schedule.users[node]) > 1:
                name = self._scratch_names.get(node) or self._make_name(node)
                body.append(f"const vector_t {name} = {value.vector};")
                value = value._replace(text=name, precedence=PRIMARY, is_scalar=False)
            values[node] = value
            return value

        stored_values = [render_node(node) for node in stored_nodes]  # All loads precede all stores.
        for node, value in zip(stored_nodes, stored_values, strict=True):
            if node in floating_nodes:
                body.append(f"store_soft_float({self._format_soft_float_address(node, ' + i')}, {value.vector});")
            if node in self._scalar_nodes or node not in floating_nodes:
                if value.is_soft_float or node.op in RECOMPUTED_OPS:
                    value = arithmetic.to_storage_format(value, node)
                body.append(f"store_vector({self.get_address(node)} + i, {value.vector});")
        self._emit_loop(stored_nodes[0].width, body)

    def _render_load(self, node: Node) -> Expression:
        if node in self._program.floating_nodes:
            return Expression(f"load_soft_float({self._format_soft_float_address(node, ' + i')})", is_soft_float=True)
        return self._arithmetic.wrap_load(f"load_vector({self.get_address(node)} + i)", node)

    def _render_broadcast(self, node: Node) -> Expression:
        if node in self._program.floating_nodes:
            text = f"to_vector(LANE(load_soft_float({self._format_soft_float_address(node)}), 0))"
            return Expression(text, is_soft_float=True)
        return self._arithmetic.wrap_load(f"to_vector(({self.get_address(node)})[0])", node)

    def _render_sum(self, node: Node) -> Expression:
        if node in self._program.floating_nodes:
            text = f"sum_soft_floats({self._format_soft_float_address(node)}, {node.width})"
            return Expression(text, is_soft_float=True)
        text = f"to_vector(sum_values({self.get_address(node)}, {node.width}))"
        return self._arithmetic.wrap_load(text, node, node.width)

    def _format_soft_float_address(self, node: Node, index: str = "") -> str:
        """Return two kernel arguments: the address of the mantissas, and the offset from there to the exponents."""
        stride = pad_to_vectors(node.width)
        offset = f" + {stride}" if node in self._scalar_nodes else ""
        return f"{self.get_address(node)}{offset}{index}, {stride}"

    def _emit_loop(self, width: int, body: list[str]) -> None:
        self.op_counts["loop"] += 1
        self.statements += format_block(f"for (int i = 0; i < {width}; i += LANES)", body)

    def _allocate_scratch(self, node: Node) -> str:
        """Return the address of a new scratch array, which is padded for vector access at any slice of `node`."""
        slices = [user for user in self._schedule.users[node] if user.op is Op.SLICE]
        ends = [pad_to_vectors(get_storage_size(self._program, node, node in self._scalar_nodes))]
        ends += (user.offset + pad_to_vectors(user.width) for user in slices)
        if node.op is Op.CONCAT:
            last_width = node.args[-1].width
            ends.append(node.width - last_width + pad_to_vectors(last_width))
        name = self._scratch_names[node] = self._make_name(node)
        self.scratch_sizes[name] = max(ends)
        return f"w->scratch.{self.name}.{name}"

    def _make_name(self, node: Node) -> str:
        """Return a unique name, after the node's gate or weight if it has one. The suffix avoids C's keywords."""
        if node.op is Op.MATMUL:
            name = f"{node.name}_matmul"
        elif node.op in (Op.TANH, Op.SIGMOID):
            sources = sort_topologically(node.args, self._addresses)
            gates = {source.name for source in sources if source.op is Op.SLICE and source.name[:1].isalpha()}
            name = f"{gates.pop()}_gate" if len(gates) == 1 else f"{node.op}_value"
        else:
            name = f"{self._state_names.get(node) or node.name or node.op.name.lower()}_value"
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}{self._name_counts[name]}"


def get_storage_size(program: Program, node: Node, has_fixed_point_copy: bool = True) -> int:
    """Return the number of scalars that `node` occupies. Soft floats follow any copy of them in fixed point."""
    if node not in program.floating_nodes:
        return node.width
    return (3 if has_fixed_point_copy else 2) * pad_to_vectors(node.width)
