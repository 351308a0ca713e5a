"""Assembles the code of a program's stages into a C file and its header."""

from functools import cached_property

import numpy as np

from rnnbuild.compiler.backends.c.interface import (
    COUNT_VARIANT,
    FLOAT_VARIANT,
    SELF_TEST_STEPS,
    SELF_TEST_VALUES,
    Count,
    Interface,
    Variant,
)
from rnnbuild.compiler.backends.c.kernel_headers import FIXED_POINT_PATH, FLOAT_PATH, concatenate_headers
from rnnbuild.compiler.backends.c.literals import Table, format_block
from rnnbuild.compiler.backends.c.network import NetworkCode
from rnnbuild.compiler.backends.c.postprocessing import create_output_code
from rnnbuild.compiler.backends.c.preprocessing import SeriesInputCode, TokenInputCode, list_variants
from rnnbuild.compiler.backends.c.tokenizer import TokenizerCode, get_id_range
from rnnbuild.compiler.backends.c.weights import build_weight_tables
from rnnbuild.compiler.backends.c.workspace import Member, Workspace
from rnnbuild.compiler.interpreter import compute_logits
from rnnbuild.compiler.ir import Program, TokenLookup
from rnnbuild.compiler.synthetic_inputs import generate_synthetic_input

# Of a self-test, relative to the largest logit.
FLOAT_TOLERANCE = 1e-3
QUANTIZED_TOLERANCE = 0.1


class Source:
    def __init__(self, program: Program, name: str, max_steps: int, counts: list[Count] | None = None) -> None:
        """Without `counts`, firmware must define each feature's count in order to call the entry points for counts."""
        self.program = program
        self.name = name
        self.max_steps = max_steps
        self.counts = counts
        self.interface = Interface(program, name, max_steps)
        self.takes_counts = COUNT_VARIANT in list_variants(program)

        workspace = self.workspace = Workspace(program)
        lookup = program.find_stage(TokenLookup)
        self.input = TokenInputCode(lookup, workspace) if lookup else SeriesInputCode(self.interface, workspace)
        self.network = NetworkCode(program, workspace)
        self.tokenizer_code = TokenizerCode(self.interface)
        if workspace.stored_state_count:
            workspace.add_buffer(Member("clock", np.uint32))
        if self.interface.stores_token_count:
            workspace.add_buffer(Member("steps", np.int32))
        self.output = create_output_code(self.interface, workspace)
        self._run_limits_length = workspace.limits_length
        if self.interface.reads_utf8 and not program.is_streaming:
            workspace.add_buffer(Member("ids", np.int32, is_per_step=True))

    @cached_property
    def tables(self) -> list[Table]:
        """The constant arrays of the stages, other than the scaling of a series."""
        return [*build_weight_tables(self.program), *self._affix_tables, *self.output.tables]

    @property
    def entry_points(self) -> list[str]:
        """The smallest set of functions that firmware calls."""
        if self.interface.reads_utf8:
            return [f"{self.name}_run_text"]
        if self.program.has_firmware_step:
            return [f"{self.name}_reset", f"{self.name}_step"]
        return [self.interface.run_function]

    def render_files(self) -> dict[str, str]:
        """Return the text of the C file and of its header, by file name."""
        return {f"{self.name}.c": self._render_source(), f"{self.name}.h": self._render_header()}

    @property
    def _affix_tables(self) -> list[Table]:
        return self.input.tables if isinstance(self.input, TokenInputCode) else []

    @property
    def _reset_function(self) -> str:
        """It is public only if `step` updates the state that it clears."""
        return f"{self.name}_reset" if self._has_streaming_step else "clear_workspace_memory"

    @property
    def _has_streaming_step(self) -> bool:
        return self.program.is_streaming and self.program.has_firmware_step

    @property
    def _count_aliases(self) -> dict[str, str]:
        """For each entry point for counts, the name that callers link to if they were compiled without the sizes."""
        if self.counts:
            return {}
        functions = ["run"]
        if self.program.has_firmware_step:
            functions.append("step")
        if self.program.stream_plan.has_push:
            functions += ["reset_window", "push"]
        suffix = f"requires_edge_input_scale_or_{self.interface.macro_prefix}_COUNT_SIZE_flags"
        return {function: f"{self.name}_{function}_counts_{suffix}" for function in functions}

    def _render_header(self) -> str:
        def declare_members(members: list[Member]) -> list[str]:
            return [member.format_declaration(self.interface.macro_prefix) for member in members]

        workspace = self.workspace
        scratch = []
        for stage_name, members in workspace.scratch.items():
            scratch += [*format_block("struct", declare_members(members))[:-1], f"}} {stage_name};"]
        count_declarations = ""
        if self.takes_counts:
            count_declarations = self.interface.render_template(
                "counts.h",
                COUNT_VARIANT,
                counts=self.counts,
                aliases=self._count_aliases,
                output_declarations=self.output.render_count_declarations(),
            )
        return self.interface.render_template(
            "model.h",
            workspace=workspace,
            state=declare_members(workspace.state),
            buffers=declare_members(workspace.buffers),
            scratch=scratch,
            has_step=self.program.has_firmware_step,
            count_declarations=count_declarations,
        )

    def _render_source(self) -> str:
        sections = [*map(str, self.tables), self.interface.render_template("name_lists.c"), *self.network.functions]
        sections.append(f"#define LOGITS(w) ({self.network.logits})")
        if isinstance(self.input, TokenInputCode):
            sections += self._render_token_sections(self.input)
        else:
            sections += self._render_series_sections(self.input)
        sections.append(self._render_self_test())
        code = "\n\n".join(section.strip() for section in sections if section.strip())
        macros = [table.type_macro for table in self._affix_tables]
        macros += [*self.tokenizer_code.macros, *self.output.macros]
        kernels = concatenate_headers(code, FIXED_POINT_PATH if self.program.is_quantized else FLOAT_PATH)
        return self.interface.render_template("model.c", macros=macros, kernels=kernels, code=code)

    def _render_reset(self, statements: list[str]) -> str:
        linkage = "int" if self._has_streaming_step else "static int"
        body = [
            "memset(&w->state, 0, sizeof w->state);",
            "memset(&w->scratch, 0, sizeof w->scratch);",
            *statements,
            f"return {self.interface.macro_prefix}_OK;",
        ]
        return "\n".join(format_block(f"{linkage} {self._reset_function}(workspace_t *w)", body))

    def _render_latest_output(self, variant: Variant) -> list[str]:
        return [*self.network.map_calls, *self.output.render_latest_output(variant)]

    def _render_token_sections(self, token_input: TokenInputCode) -> list[str]:
        render_template, tokenizer = self.interface.render_template, self.program.input.tokenizer
        assert tokenizer
        start = []
        if (start_id := token_input.lookup.start_id) is not None:
            start = [f"load_token_id(w, {start_id}); /* The start token. */", self.network.step_call]
        after_step = self.output.render_after_step(FLOAT_VARIANT)
        after_run = self.output.render_after_run(FLOAT_VARIANT)
        run_body = [f"{self._reset_function}(w);"]
        run_body += [*self.network.render_loops("steps", "load_token_id(w, ids[t]);", after_step), *after_run]
        if self.interface.stores_token_count:
            run_body.append("w->steps = steps;")
        sections = [
            token_input.render_definitions(),
            self.output.render_definitions(FLOAT_VARIANT),
            self._render_reset(start),
            render_template("id_range.c", ids=get_id_range(tokenizer)),
            render_template("run_ids.c", body=run_body, limits_length=self._run_limits_length),
        ]
        if self._has_streaming_step:
            latest_output = self._render_latest_output(FLOAT_VARIANT)
            sections.append(render_template("step_id.c", advance=self.network.step_call, latest_output=latest_output))
        if self.interface.reads_utf8:
            sections.append(self.tokenizer_code.render_definitions())
            if self.program.is_streaming:
                finish = [*self.network.map_calls, *after_run, f"return {self.interface.macro_prefix}_OK;"]
                sections.append(render_template("stream_text.c", finish=finish))
            else:
                sections.append(render_template("run_text.c"))
        return sections

    def _render_series_sections(self, series_input: SeriesInputCode) -> list[str]:
        reset = ["memset(w->input, 0, sizeof w->input);"]
        sections = [series_input.render_shared_definitions()]
        if self.workspace.stored_state_count:
            reset.append("w->clock = 0;")
            sections.append(self.interface.render_template("stored_states.c"))
        sections += [self._render_reset(reset), *self._render_variant(series_input, FLOAT_VARIANT)]
        if self.takes_counts:
            sections += [
                f"#ifndef {self.interface.macro_prefix}_NO_COUNT_SIZE",
                *self._render_variant(series_input, COUNT_VARIANT),
                self.interface.render_template("count_aliases.c", aliases=self._count_aliases),
                "#endif",
            ]
        return sections

    def _render_variant(self, series_input: SeriesInputCode, variant: Variant) -> list[str]:
        """Return the entry points of `variant`, after the functions that they call."""
        render_template = self.interface.render_template
        load_frame = f"load_frame{variant.suffix}(w, run, features, steps, t);"
        last_row = f"features + (size_t)(steps - 1) * {self.interface.macro_prefix}_FEATURES"
        run_body = [
            f"{self._reset_function}(w);",
            *series_input.render_run_setup(variant),
            *self.network.render_loops(series_input.step_count, load_frame, self.output.render_after_step(variant)),
            *self.output.render_after_run(variant, "run", last_row),
        ]
        sections = [
            series_input.render_definitions(variant),
            self.output.render_definitions(variant),
            render_template("run.c", variant, body=run_body, limits_length=self._run_limits_length),
        ]
        if self._has_streaming_step:
            step = render_template(
                "step.c",
                variant,
                load_row=series_input.render_stream_load(variant),
                advance=self.network.step_call,
                stores_states=self.workspace.stored_state_count,
                latest_output=self._render_latest_output(variant),
            )
            sections.append(step)
        elif self.program.has_stored_window_step:
            latest_output = self.output.render_latest_output(variant)
            sections.append(render_template("stored_window.c", variant, latest_output=latest_output))
        if self.program.stream_plan.has_push:
            sections.append(render_template("push.c", variant))
        return sections

    def _render_self_test(self) -> str:
        inputs = generate_synthetic_input(self.program, min(self.max_steps, SELF_TEST_STEPS))
        logits = compute_logits(self.program, inputs)
        tolerance = QUANTIZED_TOLERANCE if self.program.is_quantized else FLOAT_TOLERANCE
        return self.interface.render_template(
            "self_test.c",
            inputs=Table("inputs", inputs),
            expected=Table("expected", logits[:SELF_TEST_VALUES].astype(np.float32)),
            logit_scale=self.output.logit_scale,
            tolerance=tolerance * max(np.abs(logits).max(), 1),
        )
