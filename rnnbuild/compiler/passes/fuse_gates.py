"""Computes the sums of all gates with one op and slices the result, for runtimes that have a cost for each op."""

from dataclasses import replace
from functools import cache

from rnnbuild.compiler.ir import Program, Scan, Stage
from rnnbuild.compiler.pooling import build_pooling
from rnnbuild.graph.nodes import Node, Op


def fuse_gates(program: Program) -> Program:
    """Return `program` with each sum of slices replaced by a slice of a sum. It must not be quantised yet."""
    assert not program.is_quantized

    @cache
    def add_nodes(left: Node, right: Node) -> Node:
        if right.op is Op.VECTOR and left.op is Op.ADD:  # A bias that directly follows a matmul needs no op.
            return add_nodes(left.args[0], right) + left.args[1]
        return left + right

    @cache
    def get_vector(name: str, width: int) -> Node:
        return Node(Op.VECTOR, width, name=name)

    def fuse_sum(node: Node) -> Node:
        left, right = node.args
        if left.op is not Op.SLICE or left.offset != right.offset:
            return node
        left_source = left.args[0]
        if right.op is Op.SLICE and right.args[0].width == left_source.width:
            right_source = right.args[0]
        elif right.op is Op.VECTOR and len(program.weights[right.name]) >= left_source.width:
            right_source = get_vector(right.name, left_source.width)
        else:
            return node
        return Node(Op.SLICE, node.width, (add_nodes(left_source, right_source),), offset=left.offset)

    def rewrite_stage(stage: Stage) -> Stage:
        if not isinstance(stage, Scan):
            return stage
        for node in stage.nodes:
            if node not in rewritten:
                copy = replace(node, args=tuple(rewritten[arg] for arg in node.args)) if node.args else node
                rewritten[node] = fuse_sum(copy) if node.op is Op.ADD else copy
        states = {old: rewritten[new] for old, new in stage.states.items()}
        output, pooling = rewritten[stage.output], stage.pooling
        if pooling:
            attention = None if pooling.attention is None else rewritten[pooling.attention]
            pooling = build_pooling(pooling.kind, stage.name, output, attention, states)
        return Scan(stage.name, stage.result, stage.reverse, states, output, pooling)

    rewritten: dict[Node, Node] = {}
    return replace(program, stages=[rewrite_stage(stage) for stage in program.stages])
