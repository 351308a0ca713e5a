"""Converts a `ModelConfig` and its weights to a `Program`, one layer at a time."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import assert_never

import numpy as np

from rnnbuild.compiler import ir
from rnnbuild.compiler.frames import build_patch_frame, build_window_frame
from rnnbuild.compiler.graphs import CONSTANT_OPS, concatenate_nodes, make_placeholder, take_maximum
from rnnbuild.compiler.interpreter import evaluate_node
from rnnbuild.compiler.passes.fuse_stages import fuse_stages
from rnnbuild.compiler.pooling import build_pooling
from rnnbuild.compiler.stream_plan import MIN_STATE_COUNT, StreamPlan
from rnnbuild.data.encoding import Column
from rnnbuild.data.text.bio_tags import build_transition_penalties
from rnnbuild.data.text.tokenizer import LINE_END_ID, SHAPE_COUNT
from rnnbuild.data.text.vocabulary import get_affix_rows, get_vocabulary_affix_ids
from rnnbuild.errors import RnnbuildError
from rnnbuild.graph.nodes import Buffer, Node, Op, apply_binary_op, relu, sigmoid, tanh
from rnnbuild.model import layers
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec.edge import Edge
from rnnbuild.spec.task import Activation, Decoder, OutputAxis, TargetType
from rnnbuild.utils.arrays import Array, ceil_div, round_up

# Pooling and the C back end derive names by appending these.
RESERVED_SUFFIXES = r"_(count|gate|largest|pool|scales|value)\d*$"
MAX_IDENTIFIER_LENGTH = 48
OUTPUT_UNITS = {
    TargetType.LABEL: ir.Unit.CLASS_PROBABILITY,
    TargetType.MULTI_LABEL: ir.Unit.LABEL_PROBABILITY,
    TargetType.NUMBER: ir.Unit.TARGET_VALUE,
    TargetType.TOKEN: ir.Unit.TOKEN_PROBABILITY,
}


def lower_model(
    config: ModelConfig, weights: Mapping[str, Array] | None = None, edge: Edge | None = None
) -> ir.Program:
    """Return the program of an export, with its stages fused. A language model predicts only the token after a line.

    The keys of `weights` are `<layer name>/<weight name>`. Without them, the program is valid only for its sizes.
    """
    predicts_next_token = config.task.target_type is TargetType.TOKEN
    builder = _ProgramBuilder(config, weights, predicts_next_token)
    return fuse_stages(builder.build_program(plan_stream(config, edge or Edge())))


def lower_layers(config: ModelConfig, weights: Mapping[str, Array]) -> ir.Program:
    """Return a program with separate stages for each layer. A language model has an output for every step."""
    return _ProgramBuilder(config, weights, predicts_next_token=False).build_program(plan_stream(config, Edge()))


def plan_stream(config: ModelConfig, edge: Edge) -> StreamPlan:
    """Return the plan that `edge` specifies, or else the cheapest."""
    is_series, patch = bool(config.encoding.features), config.patch
    window = config.window if is_series else None
    if edge.stream_states is not None and window is None:
        raise RnnbuildError("`edge.stream_states` has no effect on a model that is not trained on windows of a series.")
    if edge.stream_functions is not None and not is_series:
        raise RnnbuildError("`edge.stream_functions` has no effect on a text model.")
    functions = ("step", "push") if edge.stream_functions is None else edge.stream_functions
    has_step, has_push = "step" in functions, "push" in functions
    phase_count = patch if config.partial_patch is layers.PartialPatch.OVERLAP_FIRST else 1
    if window is None:
        return StreamPlan(None, patch, 1, phase_count, has_step=has_step)
    if config.find_layer(layers.ForecastWindowConfig):
        return StreamPlan(window, patch, stores_window=True, has_step=False, has_push=has_push)
    # Without `step` in firmware, storing the window lets Micro run full windows with no staggered states.
    if edge.stream_states == "window" or window <= patch or (edge.stream_states is None and not has_step):
        return StreamPlan(window, patch, stores_window=True, has_step=has_step, has_push=has_push)
    state_count = min(edge.stream_states or MIN_STATE_COUNT, ceil_div(window, patch))
    return StreamPlan(window, patch, state_count, phase_count, has_step=has_step, has_push=has_push)


class _ProgramBuilder:
    """Each `_lower_*` method appends the stages of one layer, and returns the layer's output."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Array] | None, predicts_next_token: bool) -> None:
        self._config = config
        self._trained_weights = weights
        self._predicts_next_token = predicts_next_token
        self._preprocessing: list[ir.Stage] = []
        self._network: list[ir.Stage] = []
        self._postprocessing: list[ir.Stage] = []
        self._weights: dict[str, Array] = {}
        self._constants: dict[str, Array] = {}
        self._names: set[str] = set()
        self._window_frame: ir.Frame | None = None
        self._normalization: ir.Normalize | None = None

    def build_program(self, stream_plan: StreamPlan) -> ir.Program:
        config, encoding = self._config, self._config.encoding
        model_input = ir.Input(
            name="ids" if encoding.tokenizer else "features",
            node=make_placeholder("raw_input", len(encoding.features) or 1),
            features=_describe_columns(encoding.features),
            tokenizer=encoding.tokenizer,
            window=config.window if encoding.features else None,
            stride=config.stride if encoding.features else None,
        )
        node = model_input.node
        for layer in self._list_layers():
            node = self._lower_layer(layer, node)
        output = self._describe_output(self._lower_activation(node))
        return ir.Program(
            input=model_input,
            output=output,
            stages=[*self._preprocessing, *self._network, *self._postprocessing],
            network_input=self._preprocessing[-1].result,
            logits=self._network[-1].result,
            weights=self._weights,
            constants=self._constants,
            stream_plan=stream_plan,
        )

    def _list_layers(self) -> list[layers.LayerConfig]:
        """Return the model's layers. To predict only the next token, the last step is selected before the head."""
        layer_list = list(self._config.layers)
        if self._predicts_next_token:
            top = self._config.get_layers(layers.RecurrentConfig)[-1]
            layer_list.insert(layer_list.index(top) + 1, layers.PoolingConfig("last", top.output_width, top.directions))
        return layer_list

    def _describe_output(self, node: Node) -> ir.Output:
        task, encoding = self._config.task, self._config.encoding
        return ir.Output(
            name=task.output_name,
            node=node,
            axis=ir.Axis(OutputAxis.SEQUENCE if self._predicts_next_token else task.output_axis),
            unit=ir.Unit.LABEL_INDEX if task.decoder else OUTPUT_UNITS[task.target_type],
            labels=encoding.labels,
            targets=_describe_columns(encoding.targets),
            horizon=task.horizon,
        )

    def _lower_layer(self, layer: layers.LayerConfig, source: Node) -> Node:
        match layer:
            case layers.EmbeddingConfig():
                return self._lower_embedding(layer, source)
            case layers.ScalingConfig():
                return self._append_scale(source, _build_scaling_table(layer.features, [layer.features]))
            case layers.ForecastWindowConfig():
                return self._lower_forecast_window(layer, source)
            case layers.PatchConfig():
                return self._lower_patch(layer, source)
            case layers.RecurrentConfig():
                return self._lower_recurrent(layer, source)
            case layers.PoolingConfig():
                return self._lower_pooling(layer, source)
            case layers.DenseConfig():
                return self._lower_dense(layer, source)
            case layers.TokenLogitsConfig():
                return self._lower_token_logits(layer, source)
            case layers.UnscalingConfig():
                return self._lower_unscaling(layer, source)
            case layers.CrfConfig():
                return self._lower_crf(layer, source)
            case _:
                assert_never(layer)

    def _lower_embedding(self, layer: layers.EmbeddingConfig, ids: Node) -> Node:
        tokenizer = layer.tokenizer
        tables = [self._get_trained(f"{layer.name}/embedding", len(tokenizer.vocabulary), layer.size)]
        affix_ids = None
        if tokenizer.suffixes:
            affix_ids = get_vocabulary_affix_ids(tokenizer)
            row_count = SHAPE_COUNT + len(tokenizer.suffixes) + len(tokenizer.prefixes)
            spelling = self._get_trained(f"{layer.name}/spelling", row_count, layers.SPELLING_WIDTH)
            tables += [spelling[:SHAPE_COUNT], *(spelling[rows].sum(axis=1) for rows in get_affix_rows(tokenizer))]
        start_id = LINE_END_ID if self._predicts_next_token else None
        indices = make_placeholder("input", len(tables))
        _append_stage(
            self._preprocessing, ir.TokenLookup(layer.name, indices, ids, affix_ids, len(tokenizer.prefixes), start_id)
        )

        vector, *spelling_vectors = (
            Node(Op.LOOKUP, table.shape[1], (indices,), self._add_weight(ir.EMBEDDING_TABLES[index], table.T), index)
            for index, table in enumerate(tables)
        )
        if spelling_vectors:
            shape, suffix, prefix = spelling_vectors
            vector = concatenate_nodes([vector, shape + suffix + prefix])
        return _append_stage(self._network, ir.make_map("embedding", vector))

    def _lower_forecast_window(self, layer: layers.ForecastWindowConfig, source: Node) -> Node:
        self._window_frame = build_window_frame(source, layer.window, round_up(layer.window, self._config.patch))
        rows = _append_stage(self._preprocessing, self._window_frame)
        if layer.relative or layer.window_scaling:
            rows = self._append_normalization(layer, rows)
        targets = [self._normalize_target(target) for target in layer.targets]
        rows = self._append_scale(rows, _build_scaling_table(layer.features, [targets, layer.covariates]))
        target_count = len(layer.targets)
        if layer.joint or target_count == 1:
            return rows
        columns = np.array([[target, *range(target_count, rows.width)] for target in range(target_count)], np.int32)
        return _append_stage(
            self._preprocessing, ir.Fork("fork", make_placeholder("run", columns.shape[1]), rows, columns)
        )

    def _append_normalization(self, layer: layers.ForecastWindowConfig, rows: Node) -> Node:
        mask = np.zeros(rows.width, np.float32)
        min_scales = np.ones(rows.width, np.float32)
        for column, target in zip(_get_target_columns(layer), layer.targets, strict=True):
            if not target.constant:
                mask[column] = 1
                min_scales[column] = max(layers.MIN_WINDOW_SCALE * target.scale, layers.MIN_DIVISOR)
        self._normalization = ir.Normalize(
            "normalize",
            make_placeholder("normalized", rows.width),
            rows,
            mask,
            centered=not layer.relative,
            min_scales=min_scales if layer.window_scaling else None,
            origin=make_placeholder("window_origin", rows.width),
            scale=make_placeholder("window_scale", rows.width) if layer.window_scaling else None,
        )
        return _append_stage(self._preprocessing, self._normalization)

    def _normalize_target(self, target: Column) -> Column:
        """Return `target` with the mean and scale that remain to be applied after any `Normalize`."""
        if self._normalization is None or target.constant:
            return target
        return replace(target, mean=0.0, scale=target.scale if self._normalization.scale is None else 1.0)

    def _append_scale(self, rows: Node, table: ir.ScalingTable) -> Node:
        values = self._gather_columns(rows, "input_columns", table.columns)
        means = self._add_constant("input_means", table.means)
        output = (values - means) * self._add_constant("input_factors", table.factors)
        if not np.isnan(table.categories).all():
            output += apply_binary_op(Op.EQUAL, values, self._add_constant("input_categories", table.categories))
        return _append_stage(
            self._preprocessing, ir.Scale("scale", make_placeholder("input", output.width), output, table)
        )

    def _lower_patch(self, layer: layers.PatchConfig, rows: Node) -> Node:
        row_count = self._window_frame.row_count if self._window_frame else None
        return _append_stage(
            self._preprocessing, build_patch_frame(rows, layer.size, ir.EdgePolicy(layer.partial), row_count)
        )

    def _lower_recurrent(self, layer: layers.RecurrentConfig, source: Node) -> Node:
        name = f"layer{self._config.get_layers(layers.RecurrentConfig).index(layer) + 1}"
        if not layer.bidirectional:
            return self._lower_direction(layer, source, name, f"{layer.name}/", direction=0)
        # The forward scan comes last, so that any later stage on each step can be fused with it.
        backward = self._lower_direction(layer, source, f"{name}_backward", f"{layer.name}/backward_", direction=1)
        forward = self._lower_direction(layer, source, f"{name}_forward", f"{layer.name}/forward_", direction=0)
        return concatenate_nodes([forward, backward])

    def _lower_direction(
        self, layer: layers.RecurrentConfig, source: Node, name: str, weight_prefix: str, direction: int
    ) -> Node:
        output = _append_stage(self._network, self._build_cell_scan(layer, source, name, weight_prefix, direction == 1))
        if not layer.residual:
            return output
        if layer.shortcut_name is None:
            shortcut = source.args[direction] if layer.bidirectional else source
        else:
            kernel = self._get_trained(f"{layer.shortcut_name}/kernel", source.width, layer.output_width)
            kernel = kernel[:, direction * output.width : (direction + 1) * output.width]
            shortcut = Node(Op.MATMUL, output.width, (source,), self._add_weight(f"{name}_shortcut", kernel))
        return _append_stage(self._network, ir.make_map(f"{name}_residual", output + shortcut))

    def _build_cell_scan(
        self, layer: layers.RecurrentConfig, source: Node, name: str, weight_prefix: str, reverse: bool
    ) -> ir.Scan:
        equations = layer.equations.inference_equations
        weight_names = {}
        for weight in equations.weights:
            values = self._get_trained(weight_prefix + weight.name, *weight.shape)
            weight_names[weight.name] = self._add_weight(f"{name}_{weight.name}", values)
        placeholders = {
            state.offset: make_placeholder(self._reserve_name(f"{name}_{state.name}"), state.width)
            for state in equations.states
        }
        lowered: dict[Node, Node] = {}
        for node in equations.nodes:
            if node.op is Op.READ:
                lowered[node] = source if node.reads_buffer(Buffer.INPUT) else placeholders[node.offset]
                continue
            # A slice is named after its gate, which makes generated code readable.
            gate_name = _to_identifier(equations.get_gate_name(node) or "") if node.op is Op.SLICE else ""
            args = tuple(lowered[arg] for arg in node.args)
            lowered[node] = self._fold_constants(
                replace(node, args=args, name=weight_names.get(node.name, gate_name)), name
            )
        states = {placeholders[state.offset]: lowered[state.next_value] for state in equations.states}
        output = lowered[equations.output]
        cell = ir.Cell(equations, source, list(weight_names.values()))
        return ir.Scan(name, make_placeholder(name, output.width), reverse, states, output, cell=cell)

    def _fold_constants(self, node: Node, scan_name: str) -> Node:
        """Return a vector with the value of `node` if all its arguments are constant, and otherwise `node`."""
        if node.args and node.op is not Op.BROADCAST and all(arg.op in CONSTANT_OPS for arg in node.args):
            values = np.broadcast_to(evaluate_node(node, {}, self._weights), node.width)
            return Node(Op.VECTOR, node.width, name=self._add_weight(f"{scan_name}_constants", values))
        return node

    def _lower_pooling(self, layer: layers.PoolingConfig, source: Node) -> Node:
        if layer.kind == "attention":
            keys = tanh(self._multiply_by_weight(source, f"{layer.name}/keys", source.width))
            attention = self._multiply_by_weight(keys, f"{layer.name}/query", 1)
            return self._append_pooling(layer.kind, layer.name, source, attention)
        if layer.directions == 1:
            return self._append_pooling(layer.kind, layer.name, source)
        # Each direction is pooled in its own order, so that a fused scan stores no step.
        forward, backward = source.args
        backward = self._append_pooling(layer.kind, f"{layer.name}_backward", backward, reverse=True)
        forward = self._append_pooling(layer.kind, f"{layer.name}_forward", forward)
        return concatenate_nodes([forward, backward])

    def _append_pooling(
        self, kind: str, name: str, source: Node, attention: Node | None = None, reverse: bool = False
    ) -> Node:
        scan = next((stage for stage in self._network if stage.result is source), None)
        if isinstance(scan, ir.Scan) and attention is None:  # Then no executor needs to store the cell's outputs.
            scan.pooling = build_pooling(kind, scan.name, scan.output, None, scan.states)
            return scan.result
        pooling = build_pooling(kind, name, source, attention, {})
        return _append_stage(
            self._network, ir.Scan(name, make_placeholder(name, source.width), reverse, {}, source, pooling)
        )

    def _lower_dense(self, layer: layers.DenseConfig, source: Node) -> Node:
        output = self._multiply_by_weight(source, f"{layer.name}/kernel", layer.output_width)
        output = self._add_bias(output, f"{layer.name}/bias")
        return _append_stage(
            self._network, ir.make_map(layer.name, relu(output) if layer.activation == "relu" else output)
        )

    def _lower_token_logits(self, layer: layers.TokenLogitsConfig, source: Node) -> Node:
        matrix_name = ir.EMBEDDING_TABLES[0]
        if not layer.tied:
            vectors = self._get_trained(f"{layer.name}/vectors", layer.output_width, source.width)
            matrix_name = self._add_weight(f"{layer.name}_kernel", vectors.T)
        output = self._add_bias(Node(Op.MATMUL, layer.output_width, (source,), matrix_name), f"{layer.name}/bias")
        return _append_stage(self._network, ir.make_map(layer.name, output))

    def _lower_unscaling(self, layer: layers.UnscalingConfig, logits: Node) -> Node:
        target_count = len(layer.targets)
        columns = np.zeros(target_count, np.int32)
        if window_layer := self._config.find_layer(layers.ForecastWindowConfig):
            columns = _get_target_columns(window_layer)
            merge = ir.Merge("merge", make_placeholder("horizon", target_count), logits, layer.horizon)
            logits = _append_stage(self._postprocessing, merge)
        targets = [self._normalize_target(target) for target in layer.targets]
        table = ir.UnscalingTable(
            columns,
            means=np.array([target.mean for target in targets], np.float32),
            factors=np.array([target.scale for target in targets], np.float32),
            lower_bounds=_get_lower_bounds(targets),
        )
        output = logits * self._add_constant("target_factors", table.factors)
        output += self._add_constant("target_means", table.means)
        if normalization := self._normalization:
            if normalization.scale is not None:
                output *= self._gather_columns(normalization.scale, "target_columns", columns)
            output += self._gather_columns(normalization.origin, "target_columns", columns)
        if table.lower_bounds is not None:
            output = take_maximum(output, self._add_constant("target_minimums", table.lower_bounds))
        return _append_stage(
            self._postprocessing, ir.Unscale("unscale", make_placeholder("values", target_count), output, table)
        )

    def _lower_crf(self, layer: layers.CrfConfig, logits: Node) -> Node:
        penalties = build_transition_penalties(layer.labels)
        transitions = self._get_trained(f"{layer.name}/transitions", *penalties.shape) + penalties
        return _append_stage(
            self._postprocessing, ir.Viterbi(layer.name, make_placeholder("labels", 1), logits, transitions)
        )

    def _lower_activation(self, source: Node) -> Node:
        """Return the task's output, from that of the last layer."""
        task = self._config.task
        if task.decoder is Decoder.ARGMAX:
            return _append_stage(self._postprocessing, ir.Argmax("argmax", make_placeholder("labels", 1), source))
        if task.decoder or task.activation is Activation.LINEAR:
            return source
        output = sigmoid(source) if task.activation is Activation.SIGMOID else Node(Op.SOFTMAX, source.width, (source,))
        return _append_stage(self._postprocessing, ir.make_map("activation", output))

    def _gather_columns(self, source: Node, name: str, columns: Array) -> Node:
        if np.array_equal(columns, np.arange(source.width)):
            return source
        self._constants[name] = columns
        return Node(Op.GATHER, len(columns), (source,), name)

    def _multiply_by_weight(self, source: Node, path: str, width: int) -> Node:
        return Node(Op.MATMUL, width, (source,), self._add_weight(path, self._get_trained(path, source.width, width)))

    def _add_bias(self, source: Node, path: str) -> Node:
        return source + Node(
            Op.VECTOR, source.width, name=self._add_weight(path, self._get_trained(path, source.width))
        )

    def _get_trained(self, path: str, *shape: int) -> Array:
        """Return the trained weight at `path`, or ones of `shape` if there are no trained weights."""
        return np.broadcast_to(np.float32(1), shape) if self._trained_weights is None else self._trained_weights[path]

    def _add_constant(self, name: str, values: Array) -> Node:
        self._constants[name] = values
        return Node(Op.VECTOR, len(values), name=name)

    def _add_weight(self, preferred_name: str, values: Array) -> str:
        """Store `values` as a weight of the program, and return its name."""
        name = self._reserve_name(preferred_name)
        self._weights[name] = values
        return name

    def _reserve_name(self, preferred_name: str) -> str:
        """Return a unique C identifier."""
        name = _to_identifier(preferred_name)
        while name in self._names or re.search(RESERVED_SUFFIXES, name):
            name += "_0"
        self._names.add(name)
        return name


def _append_stage(stages: list[ir.Stage], stage: ir.Stage) -> Node:
    """Append `stage` to `stages`, and return its result."""
    stages.append(stage)
    return stage.result


def _build_scaling_table(features: list[Column], groups: list[list[Column]]) -> ir.ScalingTable:
    """Return the units of each group in turn: its numeric columns, and then the categories of the others.

    A column that was constant in training becomes zero, since the weights that read it were never trained.
    """
    indices = {feature.name: index for index, feature in enumerate(features)}
    units: list[tuple[float, float, float, float]] = []
    for group in groups:
        for column in group:
            if column.categories is None:
                units.append((indices[column.name], column.mean, 0 if column.constant else 1 / column.scale, np.nan))
        for column in group:
            units += ((indices[column.name], 0, 0, category) for category in range(len(column.categories or ())))
    columns, means, factors, categories = np.array(units, np.float32).T.copy()
    return ir.ScalingTable(columns.astype(np.int32), means, factors, categories)


def _get_target_columns(layer: layers.ForecastWindowConfig) -> Array:
    """Return the index of each target among the features."""
    feature_names = [feature.name for feature in layer.features]
    return np.array([feature_names.index(target.name) for target in layer.targets], np.int32)


def _get_lower_bounds(targets: list[Column]) -> Array | None:
    """Return the minimum prediction of each target, or None if no target has one."""
    is_bounded = [target.non_negative for target in targets]
    return np.where(is_bounded, 0, np.finfo(np.float32).min).astype(np.float32) if any(is_bounded) else None


def _describe_columns(columns: list[Column]) -> list[ir.ColumnInfo]:
    return [
        ir.ColumnInfo(
            column.name,
            column.mean,
            column.scale,
            column.offset,
            column.constant,
            column.non_negative,
            column.categories,
        )
        for column in columns
    ]


def _to_identifier(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name, flags=re.ASCII)[:MAX_IDENTIFIER_LENGTH]
