"""Functions that build and rewrite the node graphs of a program."""

from dataclasses import replace

from rnnbuild.graph.nodes import Node, Op, apply_binary_op, sort_topologically

CONSTANT_OPS = (Op.CONSTANT, Op.VECTOR)
WEIGHT_OPS = (Op.VECTOR, Op.MATMUL, Op.LOOKUP)  # Their `name` is that of an array.


def make_placeholder(name: str, width: int) -> Node:
    """Return a node whose value is defined by a stage, a state or the caller."""
    return Node(Op.READ, width, name=name)


def concatenate_nodes(nodes: list[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    return Node(Op.CONCAT, sum(node.width for node in nodes), tuple(nodes))


def slice_node(node: Node, offset: int, width: int) -> Node:
    return node if width == node.width else Node(Op.SLICE, width, (node,), offset=offset)


def take_maximum(left: Node, right: Node | float) -> Node:
    return apply_binary_op(Op.MAXIMUM, left, right)


def take_minimum(left: Node, right: Node | float) -> Node:
    return apply_binary_op(Op.MINIMUM, left, right)


def substitute_nodes(root: Node, substitutions: dict[Node, Node]) -> Node:
    """Return `root` with `substitutions` applied. Nodes that depend on them are copied, and added to that mapping."""
    for node in sort_topologically([root], substitutions):
        if node not in substitutions and any(arg in substitutions for arg in node.args):
            substitutions[node] = replace(node, args=tuple(substitutions.get(arg, arg) for arg in node.args))
    return substitutions.get(root, root)
