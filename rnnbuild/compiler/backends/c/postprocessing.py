"""Renders the stages from the logits to the caller's array `out`."""

import numpy as np

from rnnbuild.compiler.backends.c.interface import FLOAT_VARIANT, Interface, Variant
from rnnbuild.compiler.backends.c.literals import (
    Table,
    format_block,
    format_float,
    format_initializer,
    format_struct,
    get_c_type,
)
from rnnbuild.compiler.backends.c.preprocessing import (
    format_count_macros,
    format_window_statistics,
    has_window_scaling,
)
from rnnbuild.compiler.backends.c.workspace import Member, Workspace
from rnnbuild.compiler.ir import Argmax, Fork, Map, Normalize, Unit, Unscale, Viterbi
from rnnbuild.data.text.bio_tags import FORBIDDEN
from rnnbuild.graph.nodes import Op

FORBIDDEN_FIXED_POINT = -(2**28)  # The integer score of a forbidden transition.
MAX_FIXED_POINT_TRANSITION = 2**24


class OutputCode:
    """The code of a program's last stage. In its statements, `LOGITS(w)` is the address of the logits."""

    cost_name: str  # Its key in `costs`.

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._program = interface.program
        self.logit_frac_bits = self._program.frac_bits.get(self._program.logits, 0)
        self.logit_scale = format_float(2.0**-self.logit_frac_bits)
        self.tables: list[Table] = []
        self.macros: list[str] = []

    def render_definitions(self, variant: Variant) -> str:
        """Return the functions and constants that the statements for `variant` need."""
        return ""

    def render_after_step(self, variant: Variant) -> list[str]:
        """Return the statements that follow step `t` of a run. `out` may be NULL."""
        return []

    def render_after_run(self, variant: Variant, run: str = "0", last_row: str = "NULL") -> list[str]:
        """Return the statements that end the run with index `run`. `out` may be NULL."""
        return []

    def render_latest_output(self, variant: Variant) -> list[str]:
        """Return the statements that store the output of a stream's latest step. `out` is not NULL."""
        raise NotImplementedError

    def render_count_declarations(self) -> str:
        """Return the part of the header that explains the outputs of the entry points for counts."""
        return "/* These also output label indices. */"


class RowOutputCode(OutputCode):
    """Defines `write_output`, which converts the logits of a sequence."""

    def render_definitions(self, variant: Variant) -> str:
        parameters = f"const workspace_t *w, int run, const {variant.type} *last_row, {variant.type} *out"
        body = ["(void)run;", "(void)last_row;", self._format_kernel_call(variant)]
        return "\n".join(format_block(f"static void write_output{variant.suffix}({parameters})", body))

    def render_after_run(self, variant: Variant, run: str = "0", last_row: str = "NULL") -> list[str]:
        return [f"if (out) write_output{variant.suffix}(w, {run}, {last_row}, out);"]

    def render_latest_output(self, variant: Variant) -> list[str]:
        return [f"write_output{variant.suffix}(w, 0, NULL, out);"]

    def _format_kernel_call(self, variant: Variant) -> str:
        raise NotImplementedError


class ActivationCode(RowOutputCode):
    def __init__(self, interface: Interface, stage: Map) -> None:
        super().__init__(interface)
        assert stage.output.op in (Op.SOFTMAX, Op.SIGMOID) and stage.output.args == (self._program.logits,)
        self._is_softmax = stage.output.op is Op.SOFTMAX
        self._is_compensated = self._program.output.unit is Unit.TOKEN_PROBABILITY  # Its sum has many small terms.
        self.cost_name = "compensated softmax" if self._is_compensated else f"{stage.output.op} output"

    def render_count_declarations(self) -> str:
        decision = (
            "The label is that of the largest" if self._is_softmax else "A label applies if its logit is positive"
        )
        macro = f"{self._interface.macro_prefix}_SCORE_ONE"
        comment = f"/* These output logits, in which 1 is represented as {macro}. {decision}. */"
        return f"{comment}\n#define {macro} {2**self.logit_frac_bits}"

    def _format_kernel_call(self, variant: Variant) -> str:
        width = self._program.logits.width
        if variant is not FLOAT_VARIANT:
            return f"copy_values(out, LOGITS(w), {width});"
        if self._is_softmax:
            return f"compute_softmax(out, LOGITS(w), {width}, {self.logit_scale}, {int(self._is_compensated)});"
        return f"compute_sigmoid(out, LOGITS(w), {width}, {self.logit_scale});"


class UnscaleCode(RowOutputCode):
    """Also renders any `Merge` before the stage, and inverts any `Normalize`."""

    def __init__(self, interface: Interface, stage: Unscale) -> None:
        super().__init__(interface)
        self.cost_name = "window" if self._program.window_frame else "unscale"
        self._table = table = stage.table
        normalize = self._program.find_stage(Normalize)
        self._is_normalized = normalize.mask[table.columns] > 0 if normalize else np.zeros(len(table.columns), bool)
        self._is_window_scaled = self._is_normalized & has_window_scaling(self._program)
        self._needs_clamping = table.lower_bounds is not None or has_window_scaling(self._program)
        arrays = {
            "means": table.means,
            "factors": table.factors,
            "lower_bounds": table.lower_bounds,
            "columns": np.where(self._is_normalized, table.columns, -1).astype(np.int16) if normalize else None,
        }
        self.tables = [Table(f"target_{name}", values) for name, values in arrays.items() if values is not None]
        fork = self._program.find_stage(Fork)
        self._fields: dict[str, object] = {
            "target_count": len(table.columns),
            "targets_per_run": len(table.columns) // (len(fork.columns) if fork else 1),
            "horizon": self._program.output.horizon,
            **{name: "NULL" if values is None else f"target_{name}" for name, values in arrays.items()},
        }

    def render_definitions(self, variant: Variant) -> str:
        function = super().render_definitions(variant)
        if variant is FLOAT_VARIANT:
            return f"{format_struct('output_scaling_t', 'output_scaling', self._fields)}\n\n{function}"
        if not self._needs_clamping:
            return function
        targets = "".join(f"    {self._format_count_target(index)},\n" for index in range(len(self._table.columns)))
        return f"static const count_target_t count_target_table[] = {{\n{targets}}};\n\n{function}"

    def render_count_declarations(self) -> str:
        sizes = [format_float(factor / 2.0**self.logit_frac_bits) for factor in self._table.factors]
        zeros = [format_float(mean) for mean in self._table.means]
        for index in np.flatnonzero(self._is_window_scaled).tolist():
            sizes[index], zeros[index] = (f"(float){value}" for value in self._format_target_count(index))
        return self._interface.render_template(
            "count_values.h",
            sizes=sizes,
            zeros=zeros,
            is_window_scaled=self._is_window_scaled.any(),
            is_relative=self._is_normalized.any(),
        ).rstrip()

    def _format_kernel_call(self, variant: Variant) -> str:
        window = f"last_row, {format_window_statistics(self._program, variant)}"
        if variant is FLOAT_VARIANT:
            return f"unscale_logits(out, &output_scaling, run, LOGITS(w), {self.logit_scale}, {window});"
        targets = "count_target_table" if self._needs_clamping else "NULL"
        logits = f"LOGITS(w), {self.logit_frac_bits}"
        return f"unscale_count_logits(out, &output_scaling, {targets}, run, {logits}, {window});"

    def _format_target_count(self, index: int) -> tuple[str, str]:
        """Return the size and the zero of the counts of target `index`, the latter without the target's offset."""
        size, zero = format_count_macros(self._interface, self._table.columns[index])
        return size, f"({zero} - ({self._program.output.targets[index].offset!r}))"

    def _format_count_target(self, index: int) -> str:
        """Return the `count_target_t` of target `index`, as constant expressions of the count macros."""
        target = self._program.output.targets[index]
        size, zero = self._format_target_count(index)
        outputs_per_unit = 2.0**self.logit_frac_bits / float(self._table.factors[index])
        if self._is_window_scaled[index]:
            offset = f"TO_COUNT_FIXED_POINT({zero} / {size})" if target.non_negative else 0
            return format_initializer([0, offset, f"{size} < 0 ? -1 : 1", int(target.non_negative)])
        if not target.non_negative:
            return format_initializer([0, 0, 1, 0])
        if self._is_normalized[index]:
            gain, offset = (f"TO_COUNT_FIXED_POINT({value} * {outputs_per_unit!r})" for value in (size, zero))
            return format_initializer([gain, offset, 1, 1])
        return format_initializer([0, f"TO_COUNT_FIXED_POINT({target.mean * outputs_per_unit!r})", 1, 1])


class ArgmaxCode(OutputCode):
    cost_name = "label indices"

    def render_after_step(self, variant: Variant) -> list[str]:
        return [f"if (out) out[t] = {self._format_label_index(variant)};"]

    def render_latest_output(self, variant: Variant) -> list[str]:
        return [f"*out = {self._format_label_index(variant)};"]

    def _format_label_index(self, variant: Variant) -> str:
        return f"({variant.type})find_argmax(LOGITS(w), {self._program.logits.width})"


class ViterbiCode(OutputCode):
    cost_name = "label indices"

    def __init__(self, interface: Interface, stage: Viterbi, workspace: Workspace) -> None:
        super().__init__(interface)
        self._tag_count = stage.source.width
        transitions, forbidden = stage.transitions, int(FORBIDDEN)
        if self._program.is_quantized:
            scaled = np.rint(np.ldexp(transitions, self.logit_frac_bits))
            scaled = np.clip(scaled, -MAX_FIXED_POINT_TRANSITION, MAX_FIXED_POINT_TRANSITION)
            forbidden = FORBIDDEN_FIXED_POINT
            transitions = np.where(transitions < FORBIDDEN / 2, forbidden, scaled)
        self._min_score = 2 * forbidden
        self.tables = [Table("transitions", transitions.astype(workspace.accumulator_type))]
        backpointer_type = np.min_scalar_type(self._tag_count)
        self.macros = [f"#define BACKPOINTER_TYPE {get_c_type(backpointer_type)}"]
        workspace.add_buffer(Member("path_scores", workspace.accumulator_type, 2 * self._tag_count))
        workspace.add_buffer(Member("backpointers", backpointer_type, self._tag_count, is_per_step=True))

    def render_definitions(self, variant: Variant) -> str:
        if variant is not FLOAT_VARIANT:
            return ""
        return self._interface.render_template("viterbi.c", tag_count=self._tag_count, min_score=self._min_score)

    def render_after_step(self, variant: Variant) -> list[str]:
        return ["advance_viterbi(w, t);"]

    def render_after_run(self, variant: Variant, run: str = "0", last_row: str = "NULL") -> list[str]:
        traceback = [
            "int tag = find_best_predecessor(w->path_scores, transitions, TAG_COUNT, TAG_COUNT);",
            f"for (int t = steps - 1; t >= 0; tag = w->backpointers[t--][tag]) out[t] = ({variant.type})tag;",
        ]
        return format_block("if (out && steps)", traceback)


def create_output_code(interface: Interface, workspace: Workspace) -> OutputCode:
    """Return the code for the program's last stage."""
    match stage := interface.program.stages[-1]:
        case Argmax():
            return ArgmaxCode(interface)
        case Viterbi():
            return ViterbiCode(interface, stage, workspace)
        case Unscale():
            return UnscaleCode(interface, stage)
        case Map():
            return ActivationCode(interface, stage)
    raise NotImplementedError(f"The C back end cannot render the output stage {stage.name!r}.")
