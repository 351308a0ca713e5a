"""The layer types of a `ModelConfig`. Keras and the compiler each implement every one.

A layer's weights are named `<layer name>/<weight name>`.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal

from rnnbuild.data.encoding import Column
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.graph import Equations

SPELLING_WIDTH = 64
MIN_WINDOW_SCALE = 1e-12  # In training deviations. It only prevents a division by zero in a constant window.
MIN_DIVISOR = 1e-30  # Its reciprocal is finite in float32.


class PartialPatch(StrEnum):
    """How a sequence whose length is not a multiple of the patch size is divided.

    Only `ZEROS` adds synthetic rows, except that a sequence shorter than one patch has its first row repeated.
    """

    OVERLAP_FIRST = auto()  # Patches are aligned with the end, and the first two overlap.
    OVERLAP_LAST = auto()  # Patches are aligned with the start, and the last two overlap.
    ZEROS = auto()  # The last patch is filled with zeros, as in format 1.


@dataclass(frozen=True)
class EmbeddingConfig:
    """Maps token ids to vectors, followed by `SPELLING_WIDTH` affix and shape features if the tokenizer has them."""

    name: str
    tokenizer: Tokenizer
    size: int
    trainable: bool
    token_dropout: float

    @property
    def output_width(self) -> int:
        return self.size + SPELLING_WIDTH * bool(self.tokenizer.suffixes)


@dataclass(frozen=True)
class ScalingConfig:
    """Standardises numeric features and one-hot encodes categorical ones."""

    features: list[Column]
    jitter: float


@dataclass(frozen=True)
class ForecastWindowConfig:
    """Takes the last `window` rows and scales them. Each target has its own run of the later layers, unless `joint`."""

    features: list[Column]
    targets: list[Column]
    window: int
    joint: bool
    relative: bool  # Whether targets are differences from their last value.
    window_scaling: bool  # Whether targets are divided by their variation within the window.

    @property
    def covariates(self) -> list[Column]:
        """The features that are not targets."""
        target_names = {target.name for target in self.targets}
        return [feature for feature in self.features if feature.name not in target_names]


@dataclass(frozen=True)
class PatchConfig:
    """Concatenates `size` consecutive rows into one step."""

    size: int
    partial: PartialPatch


@dataclass(frozen=True)
class DenseConfig:
    name: str
    input_width: int
    output_width: int
    activation: Literal["relu"] | None = None


@dataclass(frozen=True)
class RecurrentConfig:
    name: str
    equations: Equations
    units: int
    input_width: int
    bidirectional: bool
    residual: bool = False  # Whether the input is added to the output.
    shortcut_name: str | None = None  # The projection of that input, without a bias, where the widths differ.

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_width(self) -> int:
        return self.directions * self.equations.output.width


@dataclass(frozen=True)
class PoolingConfig:
    """Reduces the step axis. `last` takes the final step of each of the `directions`."""

    kind: str
    width: int
    directions: int

    @property
    def name(self) -> str:
        return f"{self.kind}_pooling"


@dataclass(frozen=True)
class TokenLogitsConfig:
    """Computes a logit for each token of the vocabulary. If `tied`, the embedding is its matrix."""

    name: str
    input_width: int
    output_width: int
    tied: bool


@dataclass(frozen=True)
class UnscalingConfig:
    """Converts outputs to the targets' units, inverting any `ForecastWindowConfig`, and clamps non-negative targets."""

    targets: list[Column]
    horizon: int


@dataclass(frozen=True)
class CrfConfig:
    """Scores transitions between tags."""

    name: str
    labels: list[str]


type LayerConfig = (
    EmbeddingConfig
    | ScalingConfig
    | ForecastWindowConfig
    | PatchConfig
    | RecurrentConfig
    | PoolingConfig
    | DenseConfig
    | TokenLogitsConfig
    | UnscalingConfig
    | CrfConfig
)
