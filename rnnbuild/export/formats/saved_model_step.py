"""The `step` signature of a SavedModel: a program's step graphs as TensorFlow operations on a batch of streams."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rnnbuild.compiler.ir import Argmax, Axis, Map, Program, TokenLookup
from rnnbuild.compiler.passes.streaming import build_step_program, build_window_step
from rnnbuild.graph.nodes import Node, Op, sort_topologically
from rnnbuild.layers import Network
from rnnbuild.layers.backends.tf_ops import evaluate_node
from rnnbuild.layers.outputs import compute_named_outputs, name_outputs
from rnnbuild.utils.arrays import Array

# The ops of a program that no cell has. `evaluate` renders the others.
PROGRAM_OPS: dict[Op, Callable[..., tf.Tensor]] = {
    Op.MINIMUM: tf.minimum,
    Op.EQUAL: lambda left, right: tf.cast(tf.equal(left, right), tf.float32),
    Op.SOFTMAX: tf.nn.softmax,
}
INTEGER_OPS: dict[Op, Callable[..., tf.Tensor]] = {
    Op.ADD: tf.add,
    Op.SUBTRACT: tf.subtract,
    Op.MULTIPLY: tf.multiply,
    Op.DIVIDE: tf.math.floordiv,
    Op.MAXIMUM: tf.maximum,
    Op.MINIMUM: tf.minimum,
}


class Signature(NamedTuple):
    function: Callable[..., dict[str, tf.Tensor]]
    input_specs: list[tf.TensorSpec]


def build_step_signature(network: Network, program: Program, module: tf.Module) -> Signature:
    """Return the signature, and add any variables that it needs to `module.weights`."""
    if program.is_streaming:
        return _build_streaming_signature(network, program, module)
    return _build_stored_window_signature(network, program)


def _build_streaming_signature(network: Network, program: Program, module: tf.Module) -> Signature:
    step = build_step_program(program)
    # A Keras embedding has a row for each token, and a program's has a column. A language model's output matrix
    # stays a copy in columns, since a step with it in rows takes twice as long.
    table_names = dict.fromkeys(node.name for node in program.network_nodes if node.op is Op.LOOKUP)
    matrix_names = {node.name for node in program.network_nodes if node.op is Op.MATMUL}
    tables = {name: _get_or_create_variable(program.weights[name].T, module) for name in table_names}
    arrays = step.arrays | {
        name: _get_or_create_variable(values, module)
        for name, values in program.weights.items()
        if name in matrix_names or name not in tables
    }

    def serve_step(inputs: tf.Tensor, state: tf.Tensor) -> dict[str, tf.Tensor]:
        values = {step.input.node: inputs, step.state: state}
        for stage in step.stages:
            match stage:
                case TokenLookup():
                    assert network.tokens
                    ids = module.strings.encode_step_tokens(inputs)
                    values[stage.result] = tf.cast(network.tokens.get_table_indices(ids), tf.float32)
                case Map():
                    values[stage.result] = _render_graph(stage.output, values, arrays, tables)
                case Argmax():
                    values[stage.result] = tf.argmax(values[stage.source], axis=-1, output_type=tf.int32)
                case _:
                    raise TypeError(f"A step program cannot have a stage of type {type(stage).__name__}.")
        next_state = _render_graph(step.next_state, values, arrays, tables)
        return name_outputs(network, values[step.output.node]) | {"state": next_state}

    return Signature(serve_step, _get_input_specs(program, step.state))


def _build_stored_window_signature(network: Network, program: Program) -> Signature:
    """Return a signature whose state is the latest rows, and which runs the network on them."""
    step, feature_count = build_window_step(program), program.input.node.width
    window = step.rows.width // feature_count

    def serve_step(features: tf.Tensor, state: tf.Tensor) -> dict[str, tf.Tensor]:
        values = {program.input.node: features, step.state: state}
        next_state, stored_rows, row_counts = (
            _render_graph(node, values, program.arrays, {}) for node in (step.next_state, step.rows, step.length)
        )
        lengths = tf.cast(row_counts, tf.int32)
        integers = {step.frame.length: lengths, step.frame.position: tf.range(window)}
        indices = _render_integers(step.frame.row_index, integers)
        rows = tf.gather(tf.reshape(stored_rows, (-1, window, feature_count)), indices, batch_dims=1)
        outputs = compute_named_outputs(network, rows, lengths[:, 0])
        if program.output.axis is Axis.STEP:
            outputs = {name: tf.gather(steps, lengths[:, 0] - 1, batch_dims=1) for name, steps in outputs.items()}
        return outputs | {"state": next_state}

    return Signature(serve_step, _get_input_specs(program, step.state))


def _get_input_specs(program: Program, state: Node) -> list[tf.TensorSpec]:
    state_spec = tf.TensorSpec((None, state.width), tf.float32, "state")
    if program.input.tokenizer:
        return [tf.TensorSpec((None,), tf.string, "tokens"), state_spec]
    return [tf.TensorSpec((None, program.input.node.width), tf.float32, "features"), state_spec]


def _render_graph(
    root: Node, values: dict[Node, Any], arrays: Mapping[str, Any], tables: Mapping[str, tf.Variable]
) -> tf.Tensor:
    """Return `root` as [batch, width]. `values` has its placeholders, and caches what is computed."""
    for node in sort_topologically([root], values):
        if node in values:
            continue
        args = [values[arg] for arg in node.args]
        if node.op is Op.LOOKUP:
            values[node] = tf.gather(tables[node.name], tf.cast(args[0][:, node.offset], tf.int32))
        elif node.op is Op.GATHER:
            values[node] = tf.gather(args[0], arrays[node.name], axis=1)
        elif node.op in PROGRAM_OPS:
            values[node] = PROGRAM_OPS[node.op](*args)
        else:
            evaluate_node(node, values, arrays)
    return values[root]


def _render_integers(node: Node, values: dict[Node, tf.Tensor]) -> tf.Tensor:
    """Return the value of a graph of int32 nodes, whose placeholders are in `values`."""
    if node in values:
        return values[node]
    if node.op is Op.CONSTANT:
        return tf.constant(int(node.value), tf.int32)
    return INTEGER_OPS[node.op](*(_render_integers(arg, values) for arg in node.args))


def _get_or_create_variable(values: Array, module: tf.Module) -> tf.Variable:
    """Return the variable of `module.weights` that equals `values`, so that the SavedModel stores them once."""
    for variable in module.weights:
        if variable.dtype == tf.float32 and variable.shape == values.shape and np.array_equal(variable, values):
            return variable
    module.weights.append(tf.Variable(values.astype(np.float32)))
    return module.weights[-1]
