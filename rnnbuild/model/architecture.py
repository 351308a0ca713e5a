"""Builds the ordered layer list from the `model` section of a spec. The order of the layers is written only here."""

from collections.abc import Callable

from rnnbuild.data.encoding import Encoding
from rnnbuild.graph import Equations
from rnnbuild.model.layers import (
    CrfConfig,
    DenseConfig,
    EmbeddingConfig,
    ForecastWindowConfig,
    LayerConfig,
    PatchConfig,
    PoolingConfig,
    RecurrentConfig,
    ScalingConfig,
    TokenLogitsConfig,
    UnscalingConfig,
)
from rnnbuild.spec.model import ModelOptions
from rnnbuild.spec.task import Decoder, OutputAxis, TargetType, Task

# Returns the equations of the recurrent layer with a given index, input width and unit count.
type CellFactory = Callable[[int, int, int], Equations]


def build_layers(
    options: ModelOptions, encoding: Encoding, window: int | None, patch: PatchConfig, create_cell: CellFactory
) -> list[LayerConfig]:
    """Return the layers from raw input to logits. `options` must have every default resolved."""
    task = options.head.get_task(encoding.yes_or_no)
    input_layer, input_width = _build_input_layer(options, task, encoding, window)
    layers: list[LayerConfig] = [input_layer]
    if patch.size > 1:
        layers.append(patch)
    recurrent_layers = _build_recurrent_layers(options, input_width * patch.size, create_cell)
    layers += recurrent_layers
    width = recurrent_layers[-1].output_width
    if task.pool:
        layers.append(PoolingConfig(task.pool, width, recurrent_layers[-1].directions))
    for number, units in enumerate(options.head.dense, 1):
        layers.append(DenseConfig(f"dense_{number}", width, units, "relu"))
        width = units
    return layers + _build_output_layers(task, encoding, width, input_width)


def _build_input_layer(
    options: ModelOptions, task: Task, encoding: Encoding, window: int | None
) -> tuple[LayerConfig, int]:
    """Return the layer that reads raw input, and its output width."""
    if tokenizer := encoding.tokenizer:
        vectors = options.vectors
        embedding = EmbeddingConfig(
            "tokens", tokenizer, vectors.size or 0, vectors.trainable, options.token_dropout or 0
        )
        return embedding, embedding.output_width
    if task.output_axis is not OutputAxis.HORIZON:
        return ScalingConfig(encoding.features, options.jitter or 0), sum(column.width for column in encoding.features)
    assert window is not None
    layer = ForecastWindowConfig(
        encoding.features, encoding.targets, window, task.joint_targets, task.relative_targets, task.window_scaling
    )
    return layer, _count_targets_per_run(task, encoding) + sum(column.width for column in layer.covariates)


def _build_recurrent_layers(options: ModelOptions, width: int, create_cell: CellFactory) -> list[RecurrentConfig]:
    layers = []
    for index, units in enumerate(options.widths):
        equations = create_cell(index, width, units)
        output_width = equations.output.width * (2 if options.bidirectional else 1)
        residual = options.residual and index > 0
        shortcut_name = f"shortcut_{index + 1}" if residual and output_width != width else None
        name = f"recurrent_{index + 1}"
        layers.append(RecurrentConfig(name, equations, units, width, options.bidirectional, residual, shortcut_name))
        width = output_width
    return layers


def _build_output_layers(task: Task, encoding: Encoding, width: int, embedding_width: int) -> list[LayerConfig]:
    if task.target_type is TargetType.TOKEN:
        assert encoding.tokenizer is not None
        token_count = len(encoding.tokenizer.vocabulary)
        if task.tied_embedding and width != embedding_width:
            projection = DenseConfig("to_embedding", width, embedding_width)
            return [projection, TokenLogitsConfig("output", embedding_width, token_count, tied=True)]
        return [TokenLogitsConfig("output", width, token_count, task.tied_embedding)]
    if task.target_type is TargetType.NUMBER:
        output = DenseConfig("output", width, _count_targets_per_run(task, encoding) * task.horizon)
        return [output, UnscalingConfig(encoding.targets, task.horizon)]
    output = DenseConfig("output", width, len(encoding.labels))
    return [output, CrfConfig("crf", encoding.labels)] if task.decoder is Decoder.VITERBI else [output]


def _count_targets_per_run(task: Task, encoding: Encoding) -> int:
    return len(encoding.targets) if task.joint_targets else 1
