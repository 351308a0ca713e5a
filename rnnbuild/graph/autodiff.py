"""Reverse-mode differentiation of a step. Gradients are additional nodes in the same graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from operator import add

from rnnbuild.graph.nodes import Node, Op, broadcast, make_constant, reduce_sum, sort_topologically

# Each rule maps a node `y`, its gradient `dy` and its arguments to the gradients of those arguments.
GRADIENT_RULES: dict[Op, Callable[..., tuple[Node, ...]]] = {
    Op.ADD: lambda y, dy, a, b: (dy, dy),
    Op.SUBTRACT: lambda y, dy, a, b: (dy, -dy),
    Op.MULTIPLY: lambda y, dy, a, b: (dy * b, dy * a),
    Op.DIVIDE: lambda y, dy, a, b: (dy / b, -(dy * y / b)),
    Op.MAXIMUM: lambda y, dy, a, b: _differentiate_maximum(dy, a, b),
    Op.TANH: lambda y, dy, a: (dy * (1 - y * y),),
    Op.SIGMOID: lambda y, dy, a: (dy * (y - y * y),),
    Op.RELU: lambda y, dy, a: (Node(Op.IF_POSITIVE, y.width, (y, dy)),),
    Op.EXP: lambda y, dy, a: (dy * y,),
    Op.SQRT: lambda y, dy, a: (dy * 0.5 / y,),
    Op.MATMUL: lambda y, dy, a: (Node(Op.MATMUL_TRANSPOSED, a.width, (dy,), y.name),),
    Op.REDUCE_SUM: lambda y, dy, a: (broadcast(dy, a.width),),
    Op.BROADCAST: lambda y, dy, a: (reduce_sum(dy),),
}


def compute_gradients(seeds: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Return the gradient of every node that the seeded nodes depend on. `seeds` has (node, gradient) pairs."""
    terms: dict[Node, list[Node]] = defaultdict(list)
    for node, seed in seeds:
        terms[node].append(seed)
    slice_gradients: dict[Node, dict[int, Node]] = defaultdict(dict)  # By matmul, then by offset.
    concatenations: dict[tuple[Node, ...], Node] = {}
    gradients = {}
    for node in reversed(sort_topologically(terms)):
        if node in slice_gradients:
            slices = _fill_missing_slices(slice_gradients[node], node.width)
            concatenation = slices[0] if len(slices) == 1 else Node(Op.CONCAT, node.width, slices)
            # Matmuls that are summed have the same slice gradients. Sharing their concatenation saves a copy.
            terms[node].append(concatenations.setdefault(slices, concatenation))
        gradient = gradients[node] = reduce(add, terms[node])
        if node.op is Op.SLICE:
            slice_gradients[node.args[0]][node.offset] = gradient
        elif node.args:
            for arg, term in zip(node.args, GRADIENT_RULES[node.op](node, gradient, *node.args), strict=True):
                terms[arg].append(term)
    return gradients


def _differentiate_maximum(gradient: Node, left: Node, right: Node) -> tuple[Node, Node]:
    """Return the gradients of `left` and `right`. Where they are equal, `left` receives the gradient."""
    right_gradient = Node(Op.IF_POSITIVE, gradient.width, (right - left, gradient))
    return gradient - right_gradient, right_gradient


def _fill_missing_slices(slices_by_offset: dict[int, Node], width: int) -> tuple[Node, ...]:
    """Return slices that cover `width` columns in order, with zeros for each gate that the cell does not use."""
    slices: list[Node] = []
    offset = 0
    while offset < width:
        next_offset = min((start for start in slices_by_offset if start >= offset), default=width)
        slices.append(slices_by_offset[offset] if next_offset == offset else make_constant(0, next_offset - offset))
        offset += slices[-1].width
    return tuple(slices)
