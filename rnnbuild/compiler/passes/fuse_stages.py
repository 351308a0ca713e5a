"""Merges the stages of the network into as few loops as possible, so that few values are stored for each step."""

from dataclasses import dataclass, field, replace

from rnnbuild.compiler.graphs import WEIGHT_OPS, substitute_nodes
from rnnbuild.compiler.ir import Map, Program, Scan, Stage, iterate_nodes
from rnnbuild.compiler.pooling import build_pooling
from rnnbuild.graph.nodes import Node

ONLY_SCAN_NAME = "layers"
HEAD_NAME = "head"


@dataclass
class _Group:
    """Stages that become one: a scan and what follows it on each step, or the maps after pooling."""

    stages: list[Stage] = field(default_factory=list)
    is_read_elsewhere: bool = False  # Then the result of its last stage must remain its result.

    def can_append(self, stage: Stage) -> bool:
        first, last = self.stages[0], self.stages[-1]
        if self.is_read_elsewhere or (isinstance(last, Scan) and last.pooling):
            return False
        return isinstance(stage, Map) or (
            isinstance(first, Scan) and isinstance(stage, Scan) and first.reverse == stage.reverse
        )


def fuse_stages(program: Program) -> Program:
    """Return `program` with each stage of the network merged, where possible, into the last one that it reads."""
    groups: list[_Group] = []
    inlined: dict[Node, Node] = {}
    for stage in program.network:
        nodes = set(iterate_nodes(stage))
        sources = [group for group in groups if any(member.result in nodes for member in group.stages)]
        if isinstance(stage, Map) and not sources:  # Each scan repeats an embedding lookup, rather than store it.
            inlined[stage.result] = stage.output
            continue
        if sources and sources[-1].can_append(stage):
            sources.pop().stages.append(stage)
        else:
            groups.append(_Group([stage]))
        for group in sources:
            group.is_read_elsewhere = True

    has_one_scan = sum(isinstance(group.stages[0], Scan) for group in groups) == 1
    network = [_merge_stages(group.stages, dict(inlined), has_one_scan) for group in groups]
    fused = replace(program, stages=[*program.preprocessing, *network, *program.postprocessing])
    # Constant folding may have left weights that no node names.
    weights = {node.name: program.weights[node.name] for node in fused.network_nodes if node.op in WEIGHT_OPS}
    return replace(fused, weights=weights)


def _merge_stages(stages: list[Stage], substitutions: dict[Node, Node], is_only_scan: bool) -> Stage:
    states: dict[Node, Node] = {}
    for stage in stages:
        assert isinstance(stage, Map | Scan)
        if isinstance(stage, Scan):
            states |= {old: substitute_nodes(new, substitutions) for old, new in stage.states.items()}
        output = substitutions[stage.result] = substitute_nodes(stage.output, substitutions)

    first, last = stages[0], stages[-1]
    if not isinstance(first, Scan):
        return Map(HEAD_NAME, last.result, output)
    name = ONLY_SCAN_NAME if is_only_scan else first.name
    pooling = last.pooling if isinstance(last, Scan) else None
    if pooling:
        attention = None if pooling.attention is None else substitute_nodes(pooling.attention, substitutions)
        pooling = build_pooling(pooling.kind, name, output, attention, states)
    return Scan(name, last.result, first.reverse, states, output, pooling)
