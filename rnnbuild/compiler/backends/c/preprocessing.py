"""Renders the stages from raw input to `w->input`."""

import numpy as np

from rnnbuild.compiler.backends.c.interface import COUNT_VARIANT, FLOAT_VARIANT, Interface, Variant
from rnnbuild.compiler.backends.c.literals import (
    Table,
    format_block,
    format_float,
    format_initializer,
    to_smallest_unsigned,
)
from rnnbuild.compiler.backends.c.workspace import Member, Workspace
from rnnbuild.compiler.ir import EdgePolicy, Fork, Frame, Normalize, Program, Scale, TokenLookup
from rnnbuild.graph.nodes import Node, Op, sort_topologically

INPUT_SCALING_BYTES = 12  # sizeof(input_scaling_t)
INDEX_OPERATORS = {Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*", Op.DIVIDE: "/"}
INDEX_KERNELS = {Op.MAXIMUM: "select_max_index", Op.MINIMUM: "select_min_index"}


class TokenInputCode:
    """Defines `load_token_id`, which stores a token's embedding indices."""

    def __init__(self, lookup: TokenLookup, workspace: Workspace) -> None:
        self.lookup = lookup
        workspace.add_buffer(Member("input", np.int32, lookup.result.width))
        self.tables = []
        if lookup.affix_ids is not None:
            suffixes, prefixes = np.divmod(lookup.affix_ids, lookup.prefix_count)
            self.tables.append(Table("word_suffixes", to_smallest_unsigned(suffixes)))
            self.tables.append(Table("word_prefixes", to_smallest_unsigned(prefixes)))

    def render_definitions(self) -> str:
        statement = "w->input[0] = id;"
        if self.lookup.affix_ids is not None:
            sizes = f"{len(self.lookup.affix_ids)}, {self.lookup.prefix_count}"
            statement = f"split_token_id(w->input, id, {sizes}, word_suffixes, word_prefixes);"
        return "\n".join(format_block("static void load_token_id(workspace_t *w, int32_t id)", [statement]))


class SeriesInputCode:
    """Defines `load_row`, which scales one row, and `load_frame`, which selects and loads the rows of one step."""

    def __init__(self, interface: Interface, workspace: Workspace) -> None:
        program = self._program = interface.program
        self._interface = interface
        scale, fork = program.find_stage(Scale), program.find_stage(Fork)
        assert scale
        self._table = scale.table
        self._normalize = program.find_stage(Normalize)
        self._unit_indices = fork.columns if fork else np.arange(scale.result.width)[None]  # [runs, units]
        self._input_one = 2.0 ** program.frac_bits.get(program.network_input, 0)
        self.run_count = len(self._unit_indices)
        self.table_bytes = INPUT_SCALING_BYTES * self._unit_indices.size
        self._targets_per_run = len(program.output.targets) // self.run_count

        workspace.add_buffer(workspace.make_array("input", program.network_input.width))
        if has_window_scaling(program):
            dtypes = {FLOAT_VARIANT: np.float32, COUNT_VARIANT: np.int64}
            for variant in list_variants(program):
                for name in ("window_shifts", "window_scales"):
                    workspace.add_buffer(Member(name + variant.suffix, dtypes[variant], self._targets_per_run))

    @property
    def step_count(self) -> str:
        """An expression of `steps`, the number of rows, for the number of steps of the network."""
        frame = self._program.patch_frame or self._program.window_frame
        return _format_index(frame.step_count, {frame.length: "steps"}) if frame else "steps"

    def render_shared_definitions(self) -> str:
        """Return the tables and the index functions that all variants use."""
        return self._interface.render_template(
            "input_tables.c",
            run_count=self.run_count,
            row_width=self._unit_indices.shape[1],
            scalings=[self._format_scaling(index) + "," for index in self._unit_indices.ravel().tolist()],
            frames=[_render_frame(frame) for frame in self._program.get_stages(Frame)],
        )

    def render_definitions(self, variant: Variant) -> str:
        """Return the functions that read rows of `variant`."""
        patch = self._program.patch_frame
        row_index = "position"
        for frame in reversed(self._program.get_stages(Frame)):
            row_index = f"select_{frame.name}_row(steps, {row_index})"
        definitions = [self._render_count_table()] if variant is COUNT_VARIANT else []
        if has_window_scaling(self._program):
            assert self._normalize and self._program.window_frame
            definitions.append(
                self._interface.render_template(
                    "normalize.c",
                    variant,
                    frame=self._program.window_frame,
                    centered=int(self._normalize.centered),
                    target_count=self._targets_per_run,
                )
            )
        definitions.append(
            self._interface.render_template(
                "load.c",
                variant,
                scale_call=self._format_scale_call(variant),
                row_index=row_index,
                pads_with_zeros=patch and patch.edge is EdgePolicy.ZEROS and not self._program.window_frame,
            )
        )
        return "\n".join(definitions)

    def render_run_setup(self, variant: Variant) -> list[str]:
        """Return the statements that precede the scans of each run."""
        if not has_window_scaling(self._program):
            return []
        return [f"measure_targets{variant.suffix}(w, run, features, steps);"]

    def render_stream_load(self, variant: Variant) -> list[str]:
        """Return the statements that add `row` to the patch in `w->input`."""
        load_row = f"load_row{variant.suffix}(w, 0, {{}}, row, row);"
        patch = self._program.patch_frame
        if patch is None:
            return [load_row.format(0)]
        if patch.edge is EdgePolicy.ZEROS:
            clear = "if (w->clock % PATCH_SIZE == 0) memset(w->input, 0, sizeof w->input);"
            return [clear, load_row.format("(int)(w->clock % PATCH_SIZE)")]
        return [
            "/* The patch is the latest rows. The first row of a stream fills all of it. */",
            "shift_patch(w->input, PATCH_SIZE, ROW_WIDTH);",
            f"for (int k = w->clock ? PATCH_SIZE - 1 : 0; k < PATCH_SIZE; k++) {load_row.format('k')}",
        ]

    def _format_scale_call(self, variant: Variant) -> str:
        last_row = "last_row" if self._normalize else "NULL"
        rows = f"row, {last_row}, {format_window_statistics(self._program, variant)}"
        if variant is FLOAT_VARIANT:
            has_categories, one = int(not np.isnan(self._table.categories).all()), format_float(self._input_one)
            return f"scale_row(out, input_scalings + first, ROW_WIDTH, {has_categories}, {one}, {rows});"
        one_q8 = int(self._input_one * 256)
        return f"scale_count_row(out, input_scalings + first, count_scalings + first, ROW_WIDTH, {one_q8}, {rows});"

    def _get_origin(self, index: int) -> str | None:
        """Return the origin of unit `index` as `include/scaling.h` names it, or None for a category."""
        if not np.isnan(self._table.categories[index]):
            return None
        if self._normalize is None or not self._normalize.mask[self._table.columns[index]]:
            return "FROM_MEAN"
        return "FROM_LAST_ROW" if self._normalize.min_scales is None else "FROM_WINDOW"

    def _format_scaling(self, index: int) -> str:
        """Return the `input_scaling_t` of unit `index`."""
        feature, mean, factor, category = (values[index].item() for values in self._table)
        origin = self._get_origin(index)
        if origin == "FROM_WINDOW":
            assert self._normalize and self._normalize.min_scales is not None
            mean = self._normalize.min_scales[feature]
        fields = feature, origin or int(category), format_float(mean), format_float(factor * self._input_one)
        return format_initializer(fields)

    def _format_count_scaling(self, index: int) -> str:
        """Return the `count_scaling_t` of unit `index`, as constant expressions of the count macros."""
        feature, mean, factor, _ = (values[index].item() for values in self._table)
        size, zero = format_count_macros(self._interface, feature)
        factor *= self._input_one
        gain = f"TO_COUNT_FIXED_POINT({size} * {factor!r})"
        match self._get_origin(index):
            case "FROM_MEAN":
                mean += self._program.input.features[feature].offset
                return format_initializer([gain, f"TO_COUNT_FIXED_POINT(({zero} - ({mean!r})) * {factor!r})"])
            case "FROM_LAST_ROW":
                return format_initializer([gain, 0])
            case "FROM_WINDOW":
                return format_initializer([f"{size} < 0 ? -1 : 1", 0])
        return format_initializer([0, 0])

    def _render_count_table(self) -> str:
        scalings = [self._format_count_scaling(index) + "," for index in self._unit_indices.ravel().tolist()]
        return self._interface.render_template("count_table.c", scalings=scalings)


def list_variants(program: Program) -> list[Variant]:
    """Return the families of entry points. A quantised model of a series also accepts sensor counts."""
    return [FLOAT_VARIANT, COUNT_VARIANT] if program.is_quantized and program.input.features else [FLOAT_VARIANT]


def has_window_scaling(program: Program) -> bool:
    """Return whether the program divides targets by their variation within the window."""
    return any(stage.min_scales is not None for stage in program.get_stages(Normalize))


def format_window_statistics(program: Program, variant: Variant) -> str:
    """Return the kernel arguments `window_shifts` and `window_scales`."""
    if not has_window_scaling(program):
        return "NULL, NULL"
    return f"w->window_shifts{variant.suffix}, w->window_scales{variant.suffix}"


def format_count_macros(interface: Interface, feature: int) -> tuple[str, str]:
    """Return the expressions for the size and the zero of the counts of `feature`."""
    return f"({interface.macro_prefix}_COUNT_SIZE_{feature})", f"({interface.macro_prefix}_COUNT_ZERO_{feature})"


def _render_frame(frame: Frame) -> str:
    """Return the function from a position in the frames to a row of their source."""
    names = {frame.length: "length", frame.position: "position"}
    nodes = sort_topologically([frame.row_index])
    body = [] if frame.length in nodes else ["(void)length;"]
    for node in nodes:
        if node.args and sum(user.args.count(node) for user in nodes) > 1:
            name = f"index{len(body)}"
            body.append(f"const int {name} = {_format_index(node, names)};")
            names[node] = name
    body.append(f"return {_format_index(frame.row_index, names)};")
    return "\n".join(format_block(f"static int select_{frame.name}_row(int length, int position)", body))


def _format_index(node: Node, names: dict[Node, str]) -> str:
    """Return a graph of integers as a C expression. `names` has the variable of each placeholder."""
    if node in names:
        return names[node]
    if node.op is Op.CONSTANT:
        return str(int(node.value))
    left, right = (_format_index(arg, names) for arg in node.args)
    if node.op in INDEX_KERNELS:
        return f"{INDEX_KERNELS[node.op]}({left}, {right})"
    return f"({left} {INDEX_OPERATORS[node.op]} {right})"
