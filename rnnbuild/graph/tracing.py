"""The API that a cell's step function is written against. It applies the options that all cells share."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.graph.equations import Equations, Initializer, Part, State, Weight
from rnnbuild.graph.nodes import Buffer, Node, Op, normalize, require_vector, sort_topologically

SHARED_VECTOR_NAMES = ("bias", "gain")  # Each contains the values of all gates.


@dataclass
class Cell:
    """Creates a cell's states and weights, and records the update of each state."""

    input_width: int
    units: int
    use_bias: bool
    layer_norm: bool
    rank: int | None
    recurrent_dropout: float
    zoneout: float

    def __post_init__(self) -> None:
        self.input = Node(Op.READ, self.input_width, name=Buffer.INPUT)
        self._weights: dict[str, Weight] = {}
        self._state_names: dict[Node, str] = {}
        self._state_updates: dict[Node, Node] = {}
        self._matmuls_by_source: dict[Node, Node] = {}
        self._dropout_masks_by_width: dict[int, Node] = {}

    def state(self, name: str, width: int | None = None) -> Node:
        """Declare a state, and return its value from the previous step. It starts as zeros."""
        offset = sum(state.width for state in self._state_names)
        old = Node(Op.READ, self._resolve_width(width), name=Buffer.STATE, offset=offset)
        self._state_names[old] = name
        return old

    def update(self, old: Node, new: Node) -> Node:
        """Set the state `old` to `new` for the next step. Return the value that is set, which includes zoneout."""
        if require_vector(old, "cell.update") not in self._state_names or old in self._state_updates:
            raise RnnbuildError("The first argument of cell.update must be a state from cell.state, each only once.")
        if require_vector(new, "cell.update").width != old.width:
            raise RnnbuildError(f"State {self._state_names[old]!r} has width {old.width}, but got {new.width}.")
        if self.zoneout:
            new = new + (old - new) * Node(Op.READ, old.width, name=Buffer.ZONEOUT, offset=old.offset)
        self._state_updates[old] = new
        return new

    def affine(self, name: str, *sources: Node, bias: float = 0.0, width: int | None = None) -> Node:
        """Return `linear` of `sources` plus a bias that is initialised to `bias`."""
        return self.add_bias(name, self.linear(name, *sources, width=width), bias)

    def linear(self, name: str, *sources: Node, width: int | None = None) -> Node:
        """Return the sum of each source times a matrix, with the options rank, recurrent_dropout and layer_norm."""
        if not sources:
            raise RnnbuildError(f"Gate {name!r} requires at least one input value.")
        width = self._resolve_width(width)
        terms = (self._add_gate(name, require_vector(source, f"Gate {name!r}"), width) for source in sources)
        result = reduce(add, terms)
        if self.layer_norm:
            return normalize(result) * self._add_vector_part("gain", Part(name, result.width, 1.0))
        return result

    def add_bias(self, name: str, v: Node, initial: float = 0.0) -> Node:
        """Return `v` plus a trainable bias, or `v` itself if biases are disabled."""
        require_vector(v, "cell.add_bias")
        if not self.use_bias:
            return v
        return v + self._add_vector_part("bias", Part(name, v.width, float(initial)))

    def weight(self, name: str, initial: float = 0.0, width: int | None = None) -> Node:
        """Return a trainable vector. With `width=1` it is a scalar, which is broadcast to all units."""
        part = Part(name, self._resolve_width(width), float(initial))
        return self._add_vector_part(self._make_unique_name(name), part)

    def project(self, name: str, v: Node, width: int | None = None) -> Node:
        """Return `v` times a separate matrix, to which the shared options do not apply."""
        require_vector(v, "cell.project")
        return self._create_separate_matmul(name, v, Part(name, self._resolve_width(width), "glorot"))

    def build_equations(self, output: Node) -> Equations:
        """Return the traced equations, without any weight that neither `output` nor a state depends on."""
        if not isinstance(output, Node):
            raise RnnbuildError(f"A cell must return its output as one vector, but this one returned {output!r}.")
        if not self._state_names:
            raise RnnbuildError("A cell requires at least one state: call cell.state.")
        if unset_names := [name for old, name in self._state_names.items() if old not in self._state_updates]:
            raise RnnbuildError(f"State {format_list(unset_names)} is never set: call cell.update.")
        states = tuple(State(name, old.offset, self._state_updates[old]) for old, name in self._state_names.items())
        nodes = sort_topologically([output, *self._state_updates.values()])
        used_names = {node.name for node in nodes if node.op in (Op.MATMUL, Op.VECTOR)}
        weights = [weight for weight in self._weights.values() if weight.name in used_names]
        weights.sort(key=lambda weight: weight.rows is None)  # Matrices first, as in Keras.
        return Equations(self.input_width, tuple(weights), states, output, self.recurrent_dropout, self.zoneout)

    def _add_gate(self, gate_name: str, source: Node, width: int) -> Node:
        """Return a new slice of the matmul of `source`. All gates that read one source share one matmul."""
        is_recurrent = any(node.reads_buffer(Buffer.STATE) for node in sort_topologically([source]))
        if source not in self._matmuls_by_source:
            self._matmuls_by_source[source] = self._create_shared_matmul(gate_name, source, is_recurrent)
        matmul = self._matmuls_by_source[source]
        initializer: Initializer = "orthogonal" if is_recurrent else "glorot"
        offset = self._append_part(matmul.name, Part(gate_name, width, initializer))
        matmul.width = offset + width
        return Node(Op.SLICE, width, (matmul,), offset=offset)

    def _create_shared_matmul(self, gate_name: str, source: Node, is_recurrent: bool) -> Node:
        """Return a matmul of `source` with no columns yet, after recurrent dropout and the low-rank projection."""
        name = "recurrent_kernel" if is_recurrent else "kernel"
        name = self._make_unique_name(f"{gate_name}_{name}" if name in self._weights else name)
        if is_recurrent and self.recurrent_dropout:
            source = source * self._get_dropout_mask(source.width)
        if self.rank and self.rank < source.width:
            source = self._create_separate_matmul(f"{name}_down", source, Part("down", self.rank, "orthogonal"))
        self._weights[name] = Weight(name, source.width)
        return Node(Op.MATMUL, 0, (source,), name)

    def _create_separate_matmul(self, name: str, source: Node, part: Part) -> Node:
        name = self._make_unique_name(name)
        self._weights[name] = Weight(name, source.width, (part,))
        return Node(Op.MATMUL, part.width, (source,), name)

    def _get_dropout_mask(self, width: int) -> Node:
        """Return the mask that all recurrent sources of this width share."""
        masks = self._dropout_masks_by_width
        if width not in masks:
            masks[width] = Node(Op.READ, width, name=Buffer.DROPOUT, offset=sum(masks))
        return masks[width]

    def _add_vector_part(self, weight_name: str, part: Part) -> Node:
        self._weights.setdefault(weight_name, Weight(weight_name, None))
        return Node(Op.VECTOR, part.width, name=weight_name, offset=self._append_part(weight_name, part))

    def _append_part(self, weight_name: str, part: Part) -> int:
        """Append the columns of `part` to a weight. Return their offset."""
        weight = self._weights[weight_name]
        self._weights[weight_name] = replace(weight, parts=(*weight.parts, part))
        return weight.width

    def _make_unique_name(self, name: str) -> str:
        """Return `name`, with a numeric suffix if a weight already has it."""
        unique_name = base_name = name.replace("/", "_")  # Keras allows no slash.
        suffix = 1
        while unique_name in self._weights or unique_name in SHARED_VECTOR_NAMES:
            suffix += 1
            unique_name = f"{base_name}_{suffix}"
        return unique_name

    def _resolve_width(self, width: int | None) -> int:
        if width is None:
            return self.units
        if not isinstance(width, int) or width < 1:
            raise RnnbuildError(f"`width` must be an integer of at least 1, but got {width!r}.")
        return width
