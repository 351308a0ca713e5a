"""The names and shapes of a model's weights, derived from its layer list without Keras."""

import math

from rnnbuild.data.text.tokenizer import SHAPE_COUNT
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.layers import (
    SPELLING_WIDTH,
    CrfConfig,
    DenseConfig,
    EmbeddingConfig,
    LayerConfig,
    PoolingConfig,
    RecurrentConfig,
    TokenLogitsConfig,
)

type WeightShapes = dict[str, tuple[int, ...]]  # By weight name, in the order in which Keras stores them.


def get_weight_shapes(config: ModelConfig) -> dict[str, WeightShapes]:
    """Return the weight shapes of each Keras layer that has weights, by layer name."""
    return {name: shapes for layer in config.layers for name, shapes in _get_layer_shapes(layer).items()}


def count_layer_weights(config: ModelConfig) -> dict[str, int]:
    """Return the number of scalar weights in each Keras layer that has any, by layer name."""
    return {name: sum(map(math.prod, shapes.values())) for name, shapes in get_weight_shapes(config).items()}


def _get_layer_shapes(layer: LayerConfig) -> dict[str, WeightShapes]:
    shapes: WeightShapes
    match layer:
        case EmbeddingConfig(tokenizer=tokenizer):
            shapes = {"embedding": (len(tokenizer.vocabulary), layer.size)}
            if tokenizer.suffixes:
                shapes["spelling"] = (SHAPE_COUNT + len(tokenizer.suffixes) + len(tokenizer.prefixes), SPELLING_WIDTH)
            if not layer.trainable:  # Keras stores frozen variables after trainable ones.
                shapes["embedding"] = shapes.pop("embedding")
        case RecurrentConfig():
            prefixes = ("forward_", "backward_") if layer.bidirectional else ("",)
            shapes = {prefix + weight.name: weight.shape for prefix in prefixes for weight in layer.equations.weights}
            if layer.shortcut_name:
                return {layer.name: shapes, layer.shortcut_name: {"kernel": (layer.input_width, layer.output_width)}}
        case PoolingConfig(kind="attention"):
            shapes = {"keys": (layer.width, layer.width), "query": (layer.width, 1)}
        case DenseConfig():
            shapes = {"kernel": (layer.input_width, layer.output_width), "bias": (layer.output_width,)}
        case TokenLogitsConfig():
            shapes = {} if layer.tied else {"vectors": (layer.output_width, layer.input_width)}
            shapes["bias"] = (layer.output_width,)
        case CrfConfig():
            shapes = {"transitions": (len(layer.labels) + 1,) * 2}  # The last index is the boundary tag.
        case _:
            return {}
    return {layer.name: shapes}
