"""A cell's equations as TensorFlow ops, which run on any device, under XLA and in exports."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from keras import ops

from rnnbuild.graph.nodes import Buffer, Node, Op, sort_topologically
from rnnbuild.layers.backends.call import RecurrenceCall, RecurrenceResult
from rnnbuild.layers.backends.loops import Tensors, scan_steps

MASK_KEY = "mask"

OP_FUNCTIONS: dict[Op, Callable[..., tf.Tensor]] = {
    Op.ADD: ops.add,
    Op.SUBTRACT: ops.subtract,
    Op.MULTIPLY: ops.multiply,
    Op.DIVIDE: ops.divide,
    Op.MAXIMUM: ops.maximum,
    Op.TANH: ops.tanh,
    Op.SIGMOID: ops.sigmoid,
    Op.RELU: ops.relu,
    Op.EXP: ops.exp,
    Op.SQRT: ops.sqrt,
    Op.REDUCE_SUM: lambda values: ops.sum(values, axis=-1, keepdims=True),
    Op.BROADCAST: lambda values: values,  # The next op broadcasts implicitly.
}


def evaluate_node(node: Node, values: dict[Node, Any], weights: Mapping[str, tf.Tensor]) -> Any:
    """Return the value of `node`. `values` must contain every read and lookup, and caches each computed node."""
    if node not in values:
        operands = [evaluate_node(arg, values, weights) for arg in node.args]
        match node.op:
            case Op.CONSTANT:
                values[node] = node.value
            case Op.VECTOR:
                values[node] = _slice_columns(weights[node.name], node)
            case Op.SLICE:
                values[node] = _slice_columns(operands[0], node)
            case Op.MATMUL:
                values[node] = ops.matmul(operands[0], weights[node.name])
            case Op.CONCAT:
                batched = next(value for value in operands if tf.is_tensor(value) and value.shape.rank == 2)
                shapes = [(tf.shape(batched)[0], arg.width) for arg in node.args]
                values[node] = tf.concat(list(map(tf.broadcast_to, operands, shapes, strict=True)), axis=1)
            case _:
                values[node] = OP_FUNCTIONS[node.op](*operands)
    return values[node]


def run_portable(call: RecurrenceCall) -> RecurrenceResult:
    if call.mask is not None:
        # Masked steps are computed and then discarded, but a NaN in one would still reach the gradients.
        call = call._replace(inputs=tf.where(call.mask[:, :, None], call.inputs, tf.ones((), call.inputs.dtype)))
    results = [_run_direction(call, direction) for direction in range(call.directions)]
    outputs, final_states = zip(*results, strict=True)
    return RecurrenceResult(tf.concat(outputs, axis=-1), tf.stack(final_states) if call.return_state else None)


def _run_direction(call: RecurrenceCall, direction: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the outputs and the concatenated final states of one direction."""
    equations, dtype = call.equations, call.inputs.dtype
    start = direction * len(equations.weights)
    weights = {weight.name: call.weights[start + index] for index, weight in enumerate(equations.weights)}
    invariants = _evaluate_loop_invariants(call, direction, weights)
    sequences = _evaluate_sequences(call, direction, weights, invariants)

    carried_nodes = [state.next_value for state in equations.states]
    initial_carry = _build_initial_states(call, direction)
    # A fully masked sequence must output zeros, so a state is also the output only if it starts as zeros.
    is_output_a_state = equations.output in carried_nodes and call.initial_state is None and not call.last_state_start
    if not call.return_sequences and not is_output_a_state:
        carried_nodes.append(equations.output)
        initial_carry.append(tf.zeros((tf.shape(call.inputs)[0], equations.output.width), dtype))

    def run_step(step: dict[Any, tf.Tensor], carry: Tensors) -> tuple[Tensors, tf.Tensor]:
        states_by_offset = {state.offset: value for state, value in zip(equations.states, carry, strict=False)}
        values = invariants | {node: value for node, value in step.items() if isinstance(node, Node)}
        values |= {node: states_by_offset[node.offset] for node in equations.nodes if node.reads_buffer(Buffer.STATE)}
        new_carry = [evaluate_node(node, values, weights) for node in carried_nodes]
        output = evaluate_node(equations.output, values, weights)
        if call.mask is not None:
            new_carry = [tf.where(step[MASK_KEY], new, old) for new, old in zip(new_carry, carry, strict=True)]
            if call.return_sequences:
                output = tf.where(step[MASK_KEY], output, tf.zeros((), dtype))
        return new_carry, output

    output_width = equations.output.width if call.return_sequences else None
    final_carry, outputs = scan_steps(
        run_step, sequences, initial_carry, tf.shape(call.inputs)[1], output_width, reverse=direction == 1
    )
    if outputs is None:
        outputs = dict(zip(carried_nodes, final_carry, strict=True))[equations.output]
    return outputs, tf.concat(final_carry[: len(equations.states)], axis=-1)


def _evaluate_loop_invariants(
    call: RecurrenceCall, direction: int, weights: Mapping[str, tf.Tensor]
) -> dict[Node, Any]:
    """Return the value of each node that is the same at every step."""
    values: dict[Node, Any] = {}
    for node in call.equations.nodes:
        if node.reads_buffer(Buffer.DROPOUT):
            assert call.dropout is not None
            values[node] = _slice_columns(call.dropout[direction], node)
        elif not _find_source_buffers(node):
            evaluate_node(node, values, weights)
    return values


def _evaluate_sequences(
    call: RecurrenceCall, direction: int, weights: Mapping[str, tf.Tensor], invariants: dict[Node, Any]
) -> dict[Any, tf.Tensor]:
    """Return the tensors that the loop reads one step of: the input and its matmuls, the zoneout and the mask."""
    equations = call.equations
    values = {node: call.inputs for node in equations.nodes if node.reads_buffer(Buffer.INPUT)} | invariants
    input_nodes = {
        node
        for node in equations.nodes
        if node.op in (Op.MATMUL, Op.READ) and _find_source_buffers(node) == {Buffer.INPUT}
    }
    roots = [equations.output, *(state.next_value for state in equations.states)]
    loop_nodes = sort_topologically(roots, leaves=input_nodes)
    sequences: dict[Any, Any] = {
        node: evaluate_node(node, values, weights) for node in loop_nodes if node in input_nodes
    }
    for node in equations.nodes:
        if node.reads_buffer(Buffer.ZONEOUT):
            assert call.zoneout is not None
            sequences[node] = _slice_columns(call.zoneout[direction], node)
    if call.mask is not None:
        sequences[MASK_KEY] = call.mask[:, :, None]
    return sequences


def _build_initial_states(call: RecurrenceCall, direction: int) -> Tensors:
    states = call.equations.states
    if call.initial_state is not None:
        return [call.initial_state[direction, :, state.offset : state.offset + state.width] for state in states]
    fill_values = [*[0.0] * (len(states) - 1), call.last_state_start]
    return [
        tf.fill((tf.shape(call.inputs)[0], state.width), tf.constant(value, call.inputs.dtype))
        for state, value in zip(states, fill_values, strict=True)
    ]


def _slice_columns(tensor: tf.Tensor, node: Node) -> tf.Tensor:
    """Return `node.width` elements of the last axis of `tensor`, from `node.offset`."""
    if node.width == tensor.shape[-1]:
        return tensor
    leading_axis_count = len(tensor.shape) - 1
    return tf.slice(tensor, [0] * leading_axis_count + [node.offset], [-1] * leading_axis_count + [node.width])


def _find_source_buffers(node: Node) -> set[str]:
    """Return the names of the buffers that `node` depends on."""
    return {source.name for source in sort_topologically([node]) if source.op is Op.READ}
