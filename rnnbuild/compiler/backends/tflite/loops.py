"""A loop over the steps of sequences, as TFLite's WHILE operator.

A sequence tensor is [steps, width] or, if it can have any length, [blocks, BLOCK_SIZE, width]. WHILE copies all its
tensors at each iteration, so an outer loop then passes one short block at a time to an inner loop.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rnnbuild.compiler.backends.tflite.builder import Subgraph, Tensor

BLOCK_SIZE = 32


class LoopValues(NamedTuple):
    """The result of one iteration, or of a whole loop."""

    states: list[Tensor]
    output: Tensor | None  # One row for an iteration, and the sequence of those rows for a loop.


# Adds one step to the subgraph, from a row of each sequence and the states.
type StepBuilder = Callable[[Subgraph, list[Tensor], list[Tensor]], LoopValues]
# Adds one iteration to the subgraph, from its index, the sequences and the states.
type BodyBuilder = Callable[[Subgraph, Tensor, list[Tensor], list[Tensor]], LoopValues]


def build_scan(
    build_step: StepBuilder, sequences: list[Tensor], initial_states: list[Tensor], step_count: Tensor, reverse: bool
) -> LoopValues:
    """Return the final states after `step_count` steps, and the outputs in the layout of `sequences`."""

    def build_row_body(graph: Subgraph, index: Tensor, sequences: list[Tensor], states: list[Tensor]) -> LoopValues:
        return build_step(graph, [sequence.gather(index) for sequence in sequences], states)

    def build_block_body(graph: Subgraph, index: Tensor, sequences: list[Tensor], states: list[Tensor]) -> LoopValues:
        total_step_count, *states = states
        blocks = [sequence.gather(index).reshape(*sequence.shape[1:]) for sequence in sequences]
        block_step_count = (total_step_count + index * -BLOCK_SIZE).apply_binary("MINIMUM", BLOCK_SIZE)
        states, outputs = _build_loop(build_row_body, blocks, states, block_step_count, reverse)
        return LoopValues([total_step_count, *states], None if outputs is None else outputs.reshape(1, *outputs.shape))

    if len(sequences[0].shape) == 2:
        return _build_loop(build_row_body, sequences, initial_states, step_count, reverse)
    block_count = divide_rounding_up(step_count, BLOCK_SIZE)
    states, outputs = _build_loop(build_block_body, sequences, [step_count, *initial_states], block_count, reverse)
    return LoopValues(states[1:], outputs)


def divide_rounding_up(dividend: Tensor, divisor: int) -> Tensor:
    """Return the int32 quotient of a non-negative `dividend`, rounded up."""
    return dividend if divisor == 1 else (dividend + (divisor - 1)).apply_binary("DIV", divisor)


def _build_loop(
    build_body: BodyBuilder,
    sequences: list[Tensor],
    initial_states: list[Tensor],
    iteration_count: Tensor,
    reverse: bool,
) -> LoopValues:
    """Add one WHILE, whose variables are the index, its stop value, the sequences, the states and any outputs."""
    graph = iteration_count.graph
    condition, body = Subgraph(graph.model, "test"), Subgraph(graph.model, "body")
    bounds = [iteration_count - 1, graph.to_int_tensor(-1)] if reverse else [graph.to_int_tensor(0), iteration_count]
    initial_values = [*bounds, *sequences, *initial_states]

    index, stop, *variables = (body.add_input(tensor.shape, tensor.dtype) for tensor in initial_values)
    body_sequences, states = variables[: len(sequences)], variables[len(sequences) :]
    next_states, output = build_body(body, index, body_sequences, states)
    next_values = [*body_sequences, *next_states]
    if output is not None:
        is_block = len(output.shape) == 3
        initial_outputs = graph.add_zeros(iteration_count if is_block else sequences[0].shape[0], *output.shape[1:])
        initial_values.append(initial_outputs)
        outputs = body.add_input(initial_outputs.shape, np.float32)
        start = body.concatenate([index, body.add_constant(np.zeros(len(output.shape) - 1, np.int32))])
        next_values.append(body.add_operator("DYNAMIC_UPDATE_SLICE", [outputs, output, start], outputs.shape))
    for tensor in (index + (-1 if reverse else 1), stop, *next_values):
        body.add_output(tensor)

    index, stop, *_ = [condition.add_input(tensor.shape, tensor.dtype) for tensor in initial_values]
    condition.add_output(index.compare("NOT_EQUAL", stop))

    results = graph.add_while_loop(condition, body, initial_values)[len(bounds) + len(sequences) :]
    return LoopValues(results[: len(initial_states)], None if output is None else results[-1])
