"""Splits a step's graph into stages: matmuls, and the fused elementwise loops between them.

A sequence is processed in chunks of a few steps. Matmuls that do not depend on the state run once per chunk, before
its steps. Matmuls that the state's gradient does not depend on run once per chunk, after its steps.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from rnnbuild.graph.nodes import Buffer, Node, Op, sort_topologically

MATMUL_OPS = (Op.MATMUL, Op.MATMUL_TRANSPOSED, Op.ADD_TO_MATRIX)
ELEMENTWISE_EFFECT_OPS = (Op.WRITE, Op.ADD_TO_VECTOR)
REMATERIALIZED_OPS = (Op.CONSTANT, Op.VECTOR, Op.SLICE, Op.BROADCAST)  # As cheap to recompute as to load.


class Phase(IntEnum):
    PROLOGUE = auto()  # Once per chunk, before its forward steps.
    FORWARD = auto()
    BACKWARD = auto()
    EPILOGUE = auto()  # Once per chunk, after its backward steps.


class Level(NamedTuple):
    phase: Phase
    depth: int = 0  # The number of matmuls, reductions and broadcasts on the longest path to it within the phase.


class Stage(NamedTuple):
    """Stages sort into a valid execution order."""

    level: Level
    loop_width: int  # 0 for the level's matmuls, which run before its loops.


EARLIEST_LEVEL_BY_BUFFER = {
    Buffer.STATE: Level(Phase.FORWARD),
    Buffer.OUTPUT: Level(Phase.FORWARD),
    Buffer.D_STATE: Level(Phase.BACKWARD),
    Buffer.D_OUTPUT: Level(Phase.BACKWARD),
    Buffer.D_INPUT: Level(Phase.BACKWARD),
}


@dataclass
class KernelSchedule:
    nodes_by_stage: dict[Stage, list[Node]] = field(default_factory=lambda: defaultdict(list))
    # The nodes whose values are stored in memory, with the phases that write or read them.
    stored_nodes: dict[Node, set[Phase]] = field(default_factory=dict)

    def get_stages(self, phase: Phase) -> list[Stage]:
        """Return the stages of `phase` in execution order."""
        return sorted(stage for stage in self.nodes_by_stage if stage.level.phase is phase)


@dataclass(eq=False, kw_only=True)
class ConcatWrite(Node):
    """The effect that writes one argument of `concatenation` at `offset` within it."""

    concatenation: Node


def schedule_effects(effects: tuple[Node, ...]) -> KernelSchedule:
    """Return a schedule that computes each value in the first stage that reads it, and stores it if others do too."""
    nodes = sort_topologically(effects)
    levels = _compute_earliest_levels(nodes, effects)
    memory_operands = {arg for node in nodes if node.op in (*MATMUL_OPS, Op.BROADCAST) for arg in node.args}
    readers: dict[Node, set[Stage]] = defaultdict(set)
    schedule = KernelSchedule()

    def assign_stage(node: Node, stage: Stage) -> None:
        schedule.nodes_by_stage[stage].insert(0, node)
        for arg in node.args:
            readers[arg].add(stage)

    def is_on_tape(node: Node) -> bool:
        return any(stage.level.phase > Phase.FORWARD for stage in readers[node])

    def is_rematerialized(node: Node) -> bool:
        if node.op in REMATERIALIZED_OPS or node.reads_buffer(Buffer.DROPOUT) or node.reads_buffer(Buffer.ZONEOUT):
            return True
        # A sum is faster to recompute than to store on the tape, if its terms are on the tape anyway.
        is_forward_sum = node.op in (Op.ADD, Op.SUBTRACT) and levels[node].phase is Phase.FORWARD
        return is_forward_sum and all(map(is_on_tape, (node, *node.args)))

    for node in reversed(nodes):
        if node.op is Op.SLICE or (is_rematerialized(node) and node not in memory_operands):
            for arg in node.args:
                readers[arg] |= readers[node]
            continue
        if node.op is Op.CONCAT:
            offset = 0
            for arg in node.args:
                write = ConcatWrite(Op.WRITE, arg.width, (arg,), offset=offset, concatenation=node)
                assign_stage(write, Stage(max(levels[arg], Level(Phase.BACKWARD)), arg.width))
                offset += arg.width
            schedule.stored_nodes[node] = {Phase.BACKWARD, *(reader.level.phase for reader in readers[node])}
            continue
        # The carry must be read before any stage overwrites it.
        reads_carry = node.reads_buffer(Buffer.STATE) or node.reads_buffer(Buffer.D_STATE)
        if node.op in MATMUL_OPS:
            stage = Stage(levels[node], 0)
        elif node.op is Op.REDUCE_SUM:
            stage = Stage(levels[node.args[0]], node.args[0].width)
        elif node.op in ELEMENTWISE_EFFECT_OPS or node in memory_operands or reads_carry:
            stage = Stage(levels[node], node.width)
        else:
            stage = min(readers[node])
        assign_stage(node, stage)
        if readers[node] - {stage}:
            schedule.stored_nodes[node] = {accessor.level.phase for accessor in (stage, *readers[node])}
    return schedule


def _compute_earliest_levels(nodes: list[Node], effects: tuple[Node, ...]) -> dict[Node, Level]:
    state_gradient_writes = [effect for effect in effects if effect.op is Op.WRITE and effect.name == Buffer.D_STATE]
    state_gradient_dependencies = set(sort_topologically(state_gradient_writes))
    levels: dict[Node, Level] = {}
    for node in nodes:
        earliest = Level(Phase.PROLOGUE)
        if node.op in (Op.READ, Op.WRITE):
            earliest = EARLIEST_LEVEL_BY_BUFFER.get(Buffer(node.name), earliest)
        elif node.op in (Op.CONCAT, Op.ADD_TO_VECTOR):
            earliest = Level(Phase.BACKWARD)
        elif node.op is Op.ADD_TO_MATRIX or (
            node.op is Op.MATMUL_TRANSPOSED and node not in state_gradient_dependencies
        ):
            earliest = Level(Phase.EPILOGUE)
        phase, depth = max([earliest, *(levels[arg] for arg in node.args)])
        if node.op in (*MATMUL_OPS, Op.REDUCE_SUM, Op.BROADCAST):
            depth += 1
        levels[node] = Level(phase, depth)
    return levels
