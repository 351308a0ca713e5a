"""Finds the values of a quantised program that need a floating-point format.

Fixed point suits a value whose absolute error matters. In a quotient or a square root the relative error matters: a
variance of 1e-5 needs as many significant digits as one of 10.
"""

from functools import cache

from rnnbuild.compiler.graphs import CONSTANT_OPS
from rnnbuild.compiler.ir import Program
from rnnbuild.graph.nodes import Node, Op

ARITHMETIC_OPS = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.SQRT, Op.EXP, Op.RELU, Op.REDUCE_SUM, Op.BROADCAST)


def find_floating_nodes(program: Program) -> frozenset[Node]:
    """Return quotients and roots, and the arithmetic and states that lead to them from where small values arise."""
    states = {old: (new,) for scan in program.scans for old, new in scan.states.items()}
    sources = {node: node.args for node in program.network_nodes if node.op in ARITHMETIC_OPS} | states

    @cache
    def has_quotient_factor(node: Node) -> bool:
        """Return whether `node` is, or is a multiple of, a quotient. The reciprocal of a small value is large."""
        return node.op is Op.DIVIDE or (
            node.op in (Op.MULTIPLY, Op.BROADCAST) and any(map(has_quotient_factor, node.args))
        )

    ancestors: set[Node] = set()
    frontier = {node for node in sources if node.op is Op.SQRT or (has_quotient_factor(node) and _exceeds_format(node))}
    while frontier:
        ancestors |= frontier
        frontier = {source for node in frontier for source in sources[node] if source in sources} - ancestors

    floating: set[Node] = set()
    frontier = set(filter(_exceeds_format, ancestors))
    while frontier:
        floating |= frontier
        frontier = {node for node in ancestors.union(states) - floating if floating.intersection(sources[node])}
    return frozenset(floating)


def _exceeds_format(node: Node) -> bool:
    """Return whether `node` can have finer digits than its 16-bit arguments. A sum can only if it adds an epsilon."""
    has_constant = any((arg.args[0] if arg.op is Op.BROADCAST else arg).op in CONSTANT_OPS for arg in node.args)
    if node.op in (Op.ADD, Op.SUBTRACT):
        return has_constant
    return node.op in (Op.DIVIDE, Op.SQRT, Op.EXP) or (node.op is Op.MULTIPLY and not has_constant)
