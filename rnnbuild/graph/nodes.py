"""The nodes and operations of the graph. A node is one vector, for one example at one step."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from rnnbuild.errors import RnnbuildError

NORMALIZE_EPSILON = 1e-5


class Op(StrEnum):
    """The values are stored in saved models, and must not change when a member is renamed."""

    CONSTANT = "constant"
    READ = "read"  # A slice of the buffer `name`, from `offset`.
    VECTOR = "vector"  # A slice of the one-dimensional weight `name`, from `offset`.

    # Elementwise.
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    MAXIMUM = "maximum"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    RELU = "relu"
    EXP = "exp"
    SQRT = "sqrt"

    # Across units.
    MATMUL = "product"  # The argument times the matrix `name`, for all gates at once.
    SLICE = "slice"  # One gate's columns of a matmul, from `offset`.
    REDUCE_SUM = "total"  # The sum of all units, of width 1.
    BROADCAST = "spread"  # A value of width 1, broadcast to `width`.

    # Only in gradients.
    IF_POSITIVE = "if_positive"  # The second argument where the first is above zero, else zero.
    MATMUL_TRANSPOSED = "transposed"  # The argument times the transpose of the matrix `name`.

    # Only in gradients and in the compiler's programs.
    CONCAT = "join"  # The concatenation of the arguments.

    # Only in the compiler's programs.
    LOOKUP = "lookup"  # The column of the matrix `name` whose index is unit `offset` of the argument.
    MINIMUM = "minimum"
    EQUAL = "equal"  # 1 where the arguments are equal, else 0.
    GATHER = "gather"  # The argument's units at the indices in the int32 vector `name`.
    SOFTMAX = "softmax"

    # Side effects, only in kernels.
    WRITE = "write"  # Writes a slice of the buffer `name`, from `offset`.
    ADD_TO_VECTOR = "add_to_vector"  # Adds to the gradient of a slice of the weight `name`.
    ADD_TO_MATRIX = "add_to_matrix"  # Adds the arguments' outer product to the gradient of the matrix `name`.


class Buffer(StrEnum):
    """The arrays, other than weights, that a step reads and writes. The values are stored in saved models."""

    INPUT = "input"
    STATE = "state"
    OUTPUT = "output"
    DROPOUT = "dropout"  # One mask per sequence.
    ZONEOUT = "zoneout"  # One mask per step.

    # The gradients of the first three.
    D_INPUT = "d_input"
    D_STATE = "d_state"
    D_OUTPUT = "d_output"


@dataclass(eq=False)
class Node:
    op: Op
    width: int
    args: tuple[Node, ...] = field(default=(), repr=False)
    name: str = ""
    offset: int = 0
    value: float = 0.0

    def __add__(self, other: Node | float) -> Node:
        return apply_binary_op(Op.ADD, self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply_binary_op(Op.SUBTRACT, self, other)

    def __mul__(self, other: Node | float) -> Node:
        return apply_binary_op(Op.MULTIPLY, self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply_binary_op(Op.DIVIDE, self, other)

    def __rsub__(self, other: float) -> Node:
        return make_constant(other) - self

    def __rtruediv__(self, other: float) -> Node:
        return make_constant(other) / self

    def __neg__(self) -> Node:
        return 0 - self

    def __bool__(self) -> bool:
        raise RnnbuildError("A cell cannot branch on a value, since it is traced once. Use a gate.")

    __radd__ = __add__
    __rmul__ = __mul__

    def reads_buffer(self, buffer: Buffer) -> bool:
        return self.op is Op.READ and self.name == buffer


def require_vector(value: object, consumer_name: str) -> Node:
    """Return `value` if it is a Node. Raise RnnbuildError if a custom cell passed a number or an array."""
    if not isinstance(value, Node):
        raise RnnbuildError(
            f"{consumer_name} requires a vector computed from the cell's input, states or weights, but got {value!r}. "
            "To convert a number to a vector, use arithmetic, as in `0 * h + 1`."
        )
    return value


def make_constant(value: float, width: int = 1) -> Node:
    try:
        return Node(Op.CONSTANT, width, value=float(value))
    except TypeError, ValueError:
        raise RnnbuildError(f"A cell's arithmetic accepts only vectors and scalars, but got {value!r}.") from None


def apply_binary_op(op: Op, left: Node, right: Node | float) -> Node:
    """Return `op` of the operands, broadcasting one of width 1. A multiplication by the constant 1 is folded."""
    right = right if isinstance(right, Node) else make_constant(right)
    width = max(left.width, right.width)
    if min(left.width, right.width) not in (1, width):
        raise RnnbuildError(f"Cannot {op} vectors of widths {left.width} and {right.width}.")
    if op is Op.MULTIPLY and right.op is Op.CONSTANT and right.value == 1:
        return broadcast(left, width)
    return Node(op, width, (broadcast(left, width), broadcast(right, width)))


def broadcast(node: Node, width: int) -> Node:
    if node.width == width:
        return node
    if node.op is Op.CONSTANT:
        return make_constant(node.value, width)
    return Node(Op.BROADCAST, width, (node,))


def reduce_sum(node: Node) -> Node:
    return Node(Op.REDUCE_SUM, 1, (node,))


def _apply_unary_op(op: Op, v: Node) -> Node:
    return Node(op, require_vector(v, op).width, (v,))


def tanh(v: Node) -> Node:
    return _apply_unary_op(Op.TANH, v)


def sigmoid(v: Node) -> Node:
    return _apply_unary_op(Op.SIGMOID, v)


def relu(v: Node) -> Node:
    return _apply_unary_op(Op.RELU, v)


def exp(v: Node) -> Node:
    return _apply_unary_op(Op.EXP, v)


def sqrt(v: Node) -> Node:
    return _apply_unary_op(Op.SQRT, v)


def mean(v: Node) -> Node:
    """Return the mean of the units, as a vector of width 1."""
    return reduce_sum(v) * (1 / require_vector(v, "mean").width)


def normalize(v: Node) -> Node:
    """Return `v` with its units shifted and scaled to mean 0 and variance 1."""
    if require_vector(v, "normalize").width == 1:
        raise RnnbuildError("Layer norm requires at least 2 units: a single unit is always normalised to zero.")
    centred = v - mean(v)
    return centred * (1 / sqrt(mean(centred * centred) + NORMALIZE_EPSILON))


def sort_topologically(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Return `roots` and their dependencies, each after its arguments. The arguments of `leaves` are not visited."""
    visited: dict[Node, None] = {}

    def visit_node(node: Node) -> None:
        if node not in visited:
            for arg in () if node in leaves else node.args:
                visit_node(arg)
            visited[node] = None

    for root in roots:
        visit_node(root)
    return list(visited)
