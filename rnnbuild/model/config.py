"""The whole model as an ordered list of layers, with no framework. Keras and the compiler both read it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import TypeAdapter

from rnnbuild.data.encoding import Encoding
from rnnbuild.errors import RnnbuildError
from rnnbuild.graph import Equations
from rnnbuild.graph.cells import trace_cell
from rnnbuild.model.architecture import build_layers
from rnnbuild.model.layers import (
    DenseConfig,
    EmbeddingConfig,
    LayerConfig,
    PartialPatch,
    PatchConfig,
    RecurrentConfig,
    TokenLogitsConfig,
)
from rnnbuild.spec import Spec
from rnnbuild.spec.model import ModelOptions
from rnnbuild.spec.task import OutputAxis, Task

MAX_WEIGHTS = 500_000_000
STORED_KEYS = {"model", "encoding", "window", "stride", "layers", "partial_patch"}


@dataclass
class ModelConfig:
    layers: list[LayerConfig]
    model: ModelOptions  # The spec section that `layers` was built from, with every default resolved.
    encoding: Encoding
    window: int | None
    stride: int | None
    partial_patch: PartialPatch

    @classmethod
    def from_spec(cls, spec: Spec, encoding: Encoding) -> Self:
        model, window = spec.model, spec.data.window
        # The last output depends on the exact lags of recent rows. Other pools do not, and can use the division that
        # is cheaper to stream: OVERLAP_FIRST needs a state for each position in a patch.
        pools_last = spec.task.output_axis is OutputAxis.SEQUENCE and spec.task.pool == "last"
        patch = PatchConfig(model.patch or 1, PartialPatch.OVERLAP_FIRST if pools_last else PartialPatch.OVERLAP_LAST)

        def create_cell(index: int, input_width: int, units: int) -> Equations:
            return trace_cell(model.cell, model.gates, input_width, units, model.recurrent_dropout or 0, model.zoneout)

        layers = build_layers(model, encoding, window, patch, create_cell)
        if (count := sum(map(_count_matrix_weights, layers))) > MAX_WEIGHTS:
            raise RnnbuildError(f"This model has over {count:,} weights, and the limit is {MAX_WEIGHTS:,}.")
        return cls(layers, model, encoding, window, spec.data.stride, patch.partial)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if unknown_keys := stored.keys() - STORED_KEYS:
            raise RnnbuildError(f"The model's configuration has the unknown keys {sorted(unknown_keys)}.")
        model = ModelOptions.model_validate(stored["model"])
        encoding = TypeAdapter(Encoding).validate_python(stored["encoding"])
        patch = PatchConfig(model.patch or 1, PartialPatch(stored.get("partial_patch", PartialPatch.ZEROS)))
        cells = [Equations.from_json(cell) for cell in stored["layers"]]
        layers = build_layers(model, encoding, stored["window"], patch, lambda index, *_: cells[index])
        return cls(layers, model, encoding, stored["window"], stored["stride"], patch.partial)

    def to_json(self) -> dict[str, Any]:
        """Return what `from_json` needs. Equations are stored, so that a custom cell loads without its source."""
        return {
            "model": self.model.model_dump(mode="json"),
            "encoding": TypeAdapter(Encoding).dump_python(self.encoding, mode="json"),
            "window": self.window,
            "stride": self.stride,
            "layers": [equations.to_json() for equations in self.cells],
            "partial_patch": self.partial_patch.value,
        }

    def get_layers[T](self, layer_type: type[T]) -> list[T]:
        """Return the layers of `layer_type`, in order."""
        return [layer for layer in self.layers if isinstance(layer, layer_type)]

    def find_layer[T](self, layer_type: type[T]) -> T | None:
        """Return the first layer of `layer_type`, or None."""
        return next(iter(self.get_layers(layer_type)), None)

    @cached_property
    def task(self) -> Task:
        return self.model.head.get_task(self.encoding.yes_or_no)

    @property
    def cells(self) -> list[Equations]:
        return [layer.equations for layer in self.get_layers(RecurrentConfig)]

    @property
    def directions(self) -> int:
        return self.get_layers(RecurrentConfig)[-1].directions

    @property
    def patch(self) -> int:
        layer = self.find_layer(PatchConfig)
        return layer.size if layer else 1

    @property
    def horizon(self) -> int:
        return self.task.horizon

    @property
    def input_width(self) -> int:
        """The input width of the first recurrent layer."""
        return self.get_layers(RecurrentConfig)[0].input_width

    @property
    def output_width(self) -> int:
        """The number of logits in one run."""
        return (self.find_layer(TokenLogitsConfig) or self.get_layers(DenseConfig)[-1]).output_width

    @property
    def runs_per_example(self) -> int:
        """How often the recurrent layers run for one example: once for each target that is forecast separately."""
        return 1 if self.task.joint_targets else len(self.encoding.targets)

    @property
    def training_floats(self) -> float:
        """An estimate of the floats that the backward pass stores for each token or row of a batch."""
        gate_width = sum(weight.width for equations in self.cells for weight in equations.weights if weight.rows)
        head_width = self.output_width + sum(self.model.head.dense) if self.task.predicts_each_step else 0
        float_count = self.directions * gate_width + 3 * (self.input_width + head_width)
        return float_count * self.runs_per_example / self.patch


def _count_matrix_weights(layer: LayerConfig) -> int:
    """Return a lower bound of the layer's weight count."""
    match layer:
        case EmbeddingConfig():
            return len(layer.tokenizer.vocabulary) * layer.size
        case RecurrentConfig():
            return layer.directions * sum(math.prod(weight.shape) for weight in layer.equations.weights)
        case DenseConfig() | TokenLogitsConfig(tied=False):
            return layer.input_width * layer.output_width
    return 0
