"""Renders the C++ wrapper that gives a TFLite Micro model the entry points of the C export."""

from typing import NamedTuple

import numpy as np

from rnnbuild.compiler.backends.c.interface import Interface
from rnnbuild.compiler.backends.c.kernel_headers import COMMON_PATH, concatenate_headers
from rnnbuild.compiler.backends.c.literals import Table, format_float
from rnnbuild.compiler.backends.c.tokenizer import TokenizerCode, get_id_range
from rnnbuild.compiler.passes.streaming import STOPPED_CLOCK
from rnnbuild.utils.arrays import Array

# A step of padding changes no state, and stores the output for the input so far.
PADDING_ID = "const int32_t padding_id = 0;"
PADDING_STEP = "advance_graph(w, &padding_id, out)"


class MicroGraph(NamedTuple):
    """What the wrapper needs to know of the TFLite file."""

    content: bytes
    ops: list[str]
    state_width: int  # 0 if the graph runs a whole sequence.
    has_fixed_length: bool  # Whether it runs a sequence and has no input for its length.
    arena_bytes: int | None  # None if it was not measured.


class SelfTest(NamedTuple):
    inputs: Array
    expected: Array  # The first values of the trained model's output.
    tolerance: float
    max_mismatches: int


def render_wrapper(interface: Interface, graph: MicroGraph, self_test: SelfTest) -> dict[str, str]:
    """Return the text of the header, the wrapper and the model's bytes, by file name."""
    program, render_template = interface.program, interface.render_template
    tokenizer_code = TokenizerCode(interface)
    sections = _render_entry_points(interface, graph, tokenizer_code)
    inputs, expected = Table("inputs", self_test.inputs), Table("expected", self_test.expected)
    sections.append(render_template("micro_self_test.cc", inputs=inputs, expected=expected, test=self_test))
    code = "\n\n".join(section.strip() for section in sections)
    kernels = concatenate_headers(code, COMMON_PATH)
    has_step = program.has_firmware_step or program.is_streaming  # A streaming graph runs a sequence by its steps.
    content = Table("content", np.frombuffer(graph.content, np.uint8))
    return {
        f"{interface.name}.h": render_template("micro.h", graph=graph, has_step=has_step, is_cpp=True),
        f"{interface.name}.cc": render_template(
            "micro.cc", graph=graph, macros=tokenizer_code.macros, kernels=kernels, code=code
        ),
        f"{interface.name}_data.cc": render_template("micro_data.cc", content=content),
    }


def _render_entry_points(interface: Interface, graph: MicroGraph, tokenizer_code: TokenizerCode) -> list[str]:
    program, render_template = interface.program, interface.render_template
    tokenizer = program.input.tokenizer
    sections = [render_template("micro_validation.cc", ids=get_id_range(tokenizer) if tokenizer else None)]
    if program.is_streaming:
        sections.append(_render_streaming_functions(interface, graph))
    else:
        sections.append(render_template("micro_sequence.cc", graph=graph))
    if program.has_stored_window_step:
        latest_output = ["*out = (float)((const int32_t *)get_output(w, 0))[w->stored_count - 1];"]
        sections.append(render_template("stored_window.c", latest_output=latest_output))
    if program.stream_plan.has_push:
        sections.append(render_template("push.c"))
    if interface.reads_utf8:
        sections.append(tokenizer_code.render_definitions())
        if program.is_streaming:
            sections.append(render_template("stream_text.c", finish=[PADDING_ID, f"return {PADDING_STEP};"]))
        else:
            sections.append(render_template("micro_text.cc"))
    return sections


def _render_streaming_functions(interface: Interface, graph: MicroGraph) -> str:
    before_run, after_run = [], []
    if interface.program.stream_plan.state_count > 1:
        clock = f"w->state[{graph.state_width - 1}]"
        before_run = [
            f"{clock} = {format_float(STOPPED_CLOCK)}; /* No state restarts, so a run may have any length. */"
        ]
        after_run = [f"{clock} = 0;"]
    elif interface.stores_token_count:
        before_run = ["w->steps = steps;"]
    elif interface.min_steps == 0:
        after_run = [PADDING_ID, f"if (steps == 0) status = {PADDING_STEP};"]
    return interface.render_template("micro_stream.cc", before_run=before_run, after_run=after_run)
