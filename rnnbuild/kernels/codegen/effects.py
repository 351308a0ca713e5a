"""The side effects of one step, forward and backward. They are the roots of the graph that is scheduled."""

from dataclasses import dataclass
from enum import Enum, auto

from rnnbuild.graph.autodiff import compute_gradients
from rnnbuild.graph.equations import Equations
from rnnbuild.graph.nodes import Buffer, Node, Op, make_constant


class GradientMode(Enum):
    """The gradients that a kernel computes. Every mode but NONE includes the gradient of the initial state."""

    NONE = auto()
    WEIGHTS = auto()
    WEIGHTS_AND_INPUT = auto()


@dataclass(frozen=True)
class StepEffects:
    effects: tuple[Node, ...]
    carry_width: int  # The carry is the states, followed by the last output unless the full sequence is returned.


def build_step_effects(equations: Equations, return_sequences: bool, gradient_mode: GradientMode) -> StepEffects:
    """Return the writes and gradient accumulations of one step of `equations`."""
    output = equations.output
    carry_by_offset = {state.offset: state.next_value for state in equations.states}
    if not return_sequences:
        carry_by_offset[equations.state_width] = output
    effects = [_make_write(value, Buffer.STATE, offset) for offset, value in carry_by_offset.items()]
    seeds = [
        (value, Node(Op.READ, value.width, name=Buffer.D_STATE, offset=offset))
        for offset, value in carry_by_offset.items()
    ]
    if return_sequences:
        effects.append(_make_write(output, Buffer.OUTPUT))
        seeds.append((output, Node(Op.READ, output.width, name=Buffer.D_OUTPUT)))

    if gradient_mode is not GradientMode.NONE:
        gradients = compute_gradients(seeds)
        for offset, value in carry_by_offset.items():
            state_gradient = _find_read_gradient(gradients, Buffer.STATE, offset, value.width)
            effects.append(_make_write(state_gradient, Buffer.D_STATE, offset))
        if gradient_mode is GradientMode.WEIGHTS_AND_INPUT:
            input_gradient = _find_read_gradient(gradients, Buffer.INPUT, 0, equations.input_width)
            effects.append(_make_write(input_gradient, Buffer.D_INPUT))
        for node, gradient in gradients.items():
            if node.op is Op.VECTOR:
                effects.append(Node(Op.ADD_TO_VECTOR, node.width, (gradient,), node.name, node.offset))
            elif node.op is Op.MATMUL:
                effects.append(Node(Op.ADD_TO_MATRIX, node.width, (node.args[0], gradient), node.name))
    return StepEffects(tuple(effects), sum(value.width for value in carry_by_offset.values()))


def _find_read_gradient(gradients: dict[Node, Node], buffer: Buffer, offset: int, width: int) -> Node:
    """Return the gradient of the node that reads `buffer` at `offset`, or zeros if no node does."""
    for node, gradient in gradients.items():
        if node.reads_buffer(buffer) and node.offset == offset:
            return gradient
    return make_constant(0, width)


def _make_write(value: Node, buffer: Buffer, offset: int = 0) -> Node:
    return Node(Op.WRITE, value.width, (value,), buffer, offset)
