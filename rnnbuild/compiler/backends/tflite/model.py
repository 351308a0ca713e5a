"""Builds the signatures of a TFLite model: one for a complete sequence, and one for a single step."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from rnnbuild.compiler.backends.tflite.builder import DYNAMIC, Subgraph, Tensor, TfliteModel
from rnnbuild.compiler.backends.tflite.stages import LITERT, MICRO, Runtime, StageRenderer
from rnnbuild.compiler.ir import Axis, Program
from rnnbuild.compiler.passes.streaming import build_step_program, build_window_step

DEFAULT_SIGNATURE = "serving_default"
STEP_SIGNATURE = "step"


def build_litert_model(program: Program) -> TfliteModel:
    """Return a model that accepts any sequence length, and has a `step` signature if the program allows one."""
    model = TfliteModel()
    _add_sequence_signature(model, program, LITERT, DYNAMIC)
    if program.is_streaming:
        _add_streaming_signature(model, program, LITERT, STEP_SIGNATURE)
    elif program.no_step_reason is None:
        _add_stored_window_signature(model, program)
    return model


def build_micro_model(program: Program, max_steps: int) -> TfliteModel:
    """Return a model with static shapes and one signature, since TFLite Micro runs only the first subgraph."""
    model = TfliteModel()
    if program.is_streaming:
        _add_streaming_signature(model, program, MICRO, DEFAULT_SIGNATURE)
    else:
        _add_sequence_signature(model, program, MICRO, max_steps)
    return model


def _add_sequence_signature(model: TfliteModel, program: Program, runtime: Runtime, max_steps: int) -> None:
    """Add the default signature. Unless `max_steps` is `DYNAMIC` or always filled, it has the input `steps`."""
    graph = Subgraph(model, "sequence")
    sequence = _add_model_input(graph, program, (1, max_steps))
    inputs = {program.input.name: sequence}
    rows = sequence.reshape(max_steps, program.input.node.width)
    has_step_outputs = program.output.axis is Axis.STEP
    length: Tensor | int
    if max_steps == DYNAMIC:
        length = graph.add_operator("SHAPE", [rows], [2], np.int32, outType=schema.TensorType.INT32).slice_columns(0, 1)
    elif max_steps == program.input.window and not has_step_outputs and not program.has_stored_window_step:
        length = max_steps
    else:
        length = inputs["steps"] = graph.add_input([1], np.int32)

    output = _render_program(StageRenderer(graph, program, runtime, {program.input.node: rows}, length))
    if has_step_outputs:
        if max_steps == DYNAMIC:  # Removes the padding of the last block.
            output = graph.add_operator("SLICE", [output.reshape(DYNAMIC), [0], length], [DYNAMIC])
        output = output.reshape(1, max_steps)
    graph.add_signature(DEFAULT_SIGNATURE, inputs, {program.output.name: output})


def _add_streaming_signature(model: TfliteModel, program: Program, runtime: Runtime, key: str) -> None:
    """Add a signature that updates the recurrent states with one row."""
    graph, step = Subgraph(model, "step"), build_step_program(program)
    step_input = _add_model_input(graph, step, (1,))
    state = graph.add_input((1, step.state.width), np.float32)
    row = step_input.reshape(1, 1) if step.input.tokenizer else step_input
    renderer = StageRenderer(graph, step, runtime, {step.input.node: row, step.state: state}, length=1)
    outputs = {step.output.name: _render_program(renderer), "state": renderer.render_node(step.next_state)}
    graph.add_signature(key, {step.input.name: step_input, "state": state}, outputs)


def _add_stored_window_signature(model: TfliteModel, program: Program) -> None:
    """Add a `step` signature whose state is the latest rows, and which runs the whole program on them."""
    graph, step = Subgraph(model, "step"), build_window_step(program)
    row = _add_model_input(graph, program, (1,))
    state = graph.add_input((1, step.state.width), np.float32)
    update = StageRenderer(graph, program, LITERT, {program.input.node: row, step.state: state}, length=1)
    next_state = update.render_node(step.next_state)
    length = update.render_node(step.length).cast(np.int32).reshape(1)
    feature_count = row.shape[1]
    stored_rows = update.render_node(step.rows).reshape(step.rows.width // feature_count, feature_count)

    window = StageRenderer(graph, program, LITERT, {step.frame.source: stored_rows}, length)
    window.render_stages([step.frame])
    rows = window.values[step.frame.result]
    output = _render_program(StageRenderer(graph, program, LITERT, {program.input.node: rows}, length))
    if program.output.axis is Axis.STEP:
        output = output.reshape(DYNAMIC).gather(length - 1)
    inputs = {program.input.name: row, "state": state}
    graph.add_signature(STEP_SIGNATURE, inputs, {program.output.name: output, "state": next_state})


def _add_model_input(graph: Subgraph, program: Program, leading_shape: tuple[int, ...]) -> Tensor:
    """Return a new input of int32 token ids, or of float32 features with one more axis."""
    if program.input.tokenizer:
        return graph.add_input(leading_shape, np.int32)
    return graph.add_input((*leading_shape, program.input.node.width), np.float32)


def _render_program(renderer: StageRenderer) -> Tensor:
    """Return the output of all the program's stages. Unless it has a row for each step, its first axis is the batch."""
    program = renderer.program
    renderer.render_stages(program.stages)
    output = renderer.values[program.output.node]
    return output.reshape(1, *output.shape) if program.output.axis is Axis.HORIZON else output
