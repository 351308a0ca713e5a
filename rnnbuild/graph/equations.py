"""A traced cell: its weights, its states and the graph of one step. Every back end starts from this."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

from rnnbuild.errors import format_list
from rnnbuild.graph.nodes import Buffer, Node, Op, apply_binary_op, make_constant, sort_topologically

Initializer = float | Literal["glorot", "orthogonal"]

STORED_KEYS = ("input_width", "weights", "nodes", "states", "output", "recurrent_dropout", "zoneout")
# A node and a state are each stored as a list of these values.
STORED_NODE_FIELDS = ("op", "width", "args", "name", "offset", "value")
STORED_STATE_FIELDS = ("name", "offset", "node")


@dataclass(frozen=True)
class Part:
    """The columns of a weight that belong to one gate. The field names are stored in saved models."""

    name: str
    width: int
    initial: Initializer


@dataclass(frozen=True)
class Weight:
    """A trainable matrix or vector. The field names are stored in saved models."""

    name: str
    rows: int | None  # None for a vector.
    parts: tuple[Part, ...] = ()

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,) if self.rows is None else (self.rows, self.width)


@dataclass(frozen=True)
class State:
    name: str
    offset: int  # Within the concatenation of all states.
    next_value: Node  # Its value after the step.

    @property
    def width(self) -> int:
        return self.next_value.width


@dataclass(frozen=True, eq=False)
class Equations:
    input_width: int
    weights: tuple[Weight, ...]
    states: tuple[State, ...]
    output: Node
    recurrent_dropout: float
    zoneout: float

    @property
    def roots(self) -> list[Node]:
        """The results of a step: the output, and the new value of each state."""
        return [self.output, *(state.next_value for state in self.states)]

    @cached_property
    def nodes(self) -> list[Node]:
        """All nodes, in topological order."""
        return sort_topologically(self.roots)

    @property
    def state_width(self) -> int:
        return sum(state.width for state in self.states)

    def get_gate_name(self, node: Node) -> str | None:
        """Return the name of the gate whose weights a SLICE or VECTOR node uses, or None for any other node."""
        if node.op not in (Op.SLICE, Op.VECTOR):
            return None
        weight_name = node.args[0].name if node.op is Op.SLICE else node.name
        offset = 0
        for part in next((weight.parts for weight in self.weights if weight.name == weight_name), ()):
            if offset == node.offset:
                return part.name
            offset += part.width
        return None

    def get_buffer_width(self, buffer: Buffer) -> int:
        """Return the number of columns of `buffer` that a step reads."""
        return max((node.offset + node.width for node in self.nodes if node.reads_buffer(buffer)), default=0)

    @cached_property
    def inference_equations(self) -> Equations:
        """The equations for inference, in which each random mask is replaced by its mean."""
        replacements: dict[Node, Node] = {}
        for node in self.nodes:
            args = tuple(replacements[arg] for arg in node.args)
            if node.reads_buffer(Buffer.DROPOUT):
                replacements[node] = make_constant(1, node.width)
            elif node.reads_buffer(Buffer.ZONEOUT):
                replacements[node] = make_constant(self.zoneout, node.width)
            elif node.op is Op.MULTIPLY:
                replacements[node] = apply_binary_op(node.op, *args)  # This folds a multiplication by 1.
            else:
                replacements[node] = replace(node, args=args)
        return replace(self._replace_roots(replacements), recurrent_dropout=0.0, zoneout=0.0)

    @cached_property
    def hoisted_input_matmul(self) -> tuple[Equations, int] | None:
        """Equations whose input is the result of the input's matmul, and the index of that matmul's weight.

        None unless the only use of the input is one matmul.
        """
        consumers = [node for node in self.nodes if any(arg.reads_buffer(Buffer.INPUT) for arg in node.args)]
        is_input_a_root = any(root.reads_buffer(Buffer.INPUT) for root in self.roots)
        if is_input_a_root or len(consumers) != 1 or consumers[0].op is not Op.MATMUL:
            return None
        matmul = consumers[0]
        replacements: dict[Node, Node] = {}
        for node in self.nodes:
            if node is matmul or (node.op is Op.SLICE and node.args[0] is matmul):
                replacements[node] = Node(Op.READ, node.width, name=Buffer.INPUT, offset=node.offset)
            else:
                replacements[node] = replace(node, args=tuple(replacements[arg] for arg in node.args))
        weight_index = [weight.name for weight in self.weights].index(matmul.name)
        weights = self.weights[:weight_index] + self.weights[weight_index + 1 :]
        return replace(self._replace_roots(replacements), input_width=matmul.width, weights=weights), weight_index

    def add_pooling_state(self, op: Op) -> Equations:
        """Return equations with one more state, which reduces the outputs with `op` and becomes the output."""
        accumulator = Node(Op.READ, self.output.width, name=Buffer.STATE, offset=self.state_width)
        state = State("pool", accumulator.offset, apply_binary_op(op, accumulator, self.output))
        return replace(self, states=(*self.states, state), output=state.next_value)

    def _replace_roots(self, replacements: dict[Node, Node]) -> Equations:
        states = tuple(replace(state, next_value=replacements[state.next_value]) for state in self.states)
        return replace(self, states=states, output=replacements[self.output])

    def to_json(self) -> dict[str, Any]:
        """Return the equations as JSON data, so that a saved cell loads without running its Python code."""
        indices = {node: index for index, node in enumerate(self.nodes)}
        return {
            "input_width": self.input_width,
            "weights": [asdict(weight) for weight in self.weights],
            "nodes": [
                [str(node.op), node.width, [indices[arg] for arg in node.args], str(node.name), node.offset, node.value]
                for node in self.nodes
            ],
            "states": [[state.name, state.offset, indices[state.next_value]] for state in self.states],
            "output": indices[self.output],
            "recurrent_dropout": self.recurrent_dropout,
            "zoneout": self.zoneout,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Equations:
        """Return the equations that `to_json` stored. Raise ValueError for an unknown or missing key, or bad widths."""
        _check_keys("equations", stored, STORED_KEYS)
        nodes: list[Node] = []
        for stored_node in stored["nodes"]:
            _check_length("node", stored_node, STORED_NODE_FIELDS)
            op, width, arg_indices, name, offset, value = stored_node
            nodes.append(Node(Op(op), width, tuple(nodes[index] for index in arg_indices), name, offset, value))
        states = []
        for stored_state in stored["states"]:
            _check_length("state", stored_state, STORED_STATE_FIELDS)
            name, offset, node_index = stored_state
            states.append(State(name, offset, nodes[node_index]))
        equations = cls(
            input_width=stored["input_width"],
            weights=tuple(map(_parse_weight, stored["weights"])),
            states=tuple(states),
            output=nodes[stored["output"]],
            recurrent_dropout=stored["recurrent_dropout"],
            zoneout=stored["zoneout"],
        )
        equations._check_bounds()
        return equations

    def _check_bounds(self) -> None:
        """Raise ValueError for an invalid node or state. Offsets and widths become addresses in machine code."""
        weight_shapes = {weight.name: weight.shape for weight in self.weights}
        buffer_widths: dict[str, int] = {
            Buffer.INPUT: self.input_width,
            Buffer.STATE: self.state_width,
            Buffer.DROPOUT: self.get_buffer_width(Buffer.DROPOUT),
            Buffer.ZONEOUT: self.get_buffer_width(Buffer.ZONEOUT),
        }
        for node in self.nodes:
            if node.width <= 0 or node.offset < 0 or not _is_valid_node(node, weight_shapes, buffer_widths):
                raise ValueError(
                    f"The stored equations are corrupt: a {node.op} node of width {node.width} at offset "
                    f"{node.offset} is not valid in this cell."
                )
        for state in self.states:
            if not 0 <= state.offset <= self.state_width - state.width:
                raise ValueError(f"The stored equations are corrupt: state {state.name!r} has offset {state.offset}.")


def _is_valid_node(node: Node, weight_shapes: dict[str, tuple[int, ...]], buffer_widths: dict[str, int]) -> bool:
    """Return whether a cell may contain `node`, and it stays within its arguments, weight or buffer."""
    arg_widths = [arg.width for arg in node.args]
    end = node.offset + node.width
    shape = weight_shapes.get(node.name, ())
    match node.op:
        case Op.CONSTANT:
            return not node.args
        case Op.READ:
            return end <= buffer_widths.get(node.name, 0)
        case Op.VECTOR:
            return len(shape) == 1 and end <= shape[0]
        case Op.ADD | Op.SUBTRACT | Op.MULTIPLY | Op.DIVIDE | Op.MAXIMUM:
            return arg_widths == [node.width, node.width]
        case Op.TANH | Op.SIGMOID | Op.RELU | Op.EXP | Op.SQRT:
            return arg_widths == [node.width]
        case Op.MATMUL:
            return len(shape) == 2 and shape == (*arg_widths, node.width)
        case Op.SLICE:
            return [arg.op for arg in node.args] == [Op.MATMUL] and end <= arg_widths[0]
        case Op.REDUCE_SUM:
            return len(arg_widths) == 1 and node.width == 1
        case Op.BROADCAST:
            return arg_widths == [1]
    return False


def _parse_weight(stored: dict[str, Any]) -> Weight:
    _check_keys("weight", stored, (field.name for field in fields(Weight)))
    for stored_part in stored["parts"]:
        _check_keys("weight part", stored_part, (field.name for field in fields(Part)))
    return Weight(stored["name"], stored["rows"], tuple(Part(**stored_part) for stored_part in stored["parts"]))


def _check_keys(kind: str, stored: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Raise ValueError unless `stored` has exactly `keys`. Ignoring a newer version's key would change the model."""
    expected_keys = set(keys)
    if unknown_keys := set(stored) - expected_keys:
        raise ValueError(f"Unknown key {format_list(sorted(unknown_keys))} in the stored {kind}.")
    if missing_keys := expected_keys - set(stored):
        raise ValueError(f"Missing key {format_list(sorted(missing_keys))} in the stored {kind}.")


def _check_length(kind: str, stored: list[Any], field_names: tuple[str, ...]) -> None:
    if len(stored) != len(field_names):
        raise ValueError(f"A stored {kind} must have the fields {format_list(field_names)}, but got {stored!r}.")
