"""What a head predicts, as one value with no framework in it. Other code reads its fields, not the head's type."""

from dataclasses import dataclass
from enum import StrEnum, auto


class OutputAxis(StrEnum):
    """What the model has one prediction for."""

    SEQUENCE = auto()
    STEP = auto()
    HORIZON = auto()  # Each future step of a series.


class TargetType(StrEnum):
    LABEL = auto()  # One of several classes.
    MULTI_LABEL = auto()  # Any number of independent binary labels.
    NUMBER = auto()
    TOKEN = auto()  # The next token of the input itself.


class Activation(StrEnum):
    """The function from logits to outputs."""

    SOFTMAX = auto()
    SIGMOID = auto()
    LINEAR = auto()


class Decoder(StrEnum):
    """How logits become label indices, in a model that returns those."""

    ARGMAX = auto()
    VITERBI = auto()


class SplitPolicy(StrEnum):
    """How held-out data is taken from the training files."""

    RANDOM = auto()
    STRATIFIED = auto()  # At random within each label.
    CONTIGUOUS = auto()  # In runs of consecutive text.
    CHRONOLOGICAL = auto()  # From the end of each series, so that training never sees a later row.


@dataclass(frozen=True)
class Task:
    output_axis: OutputAxis
    target_type: TargetType
    activation: Activation
    split_policy: SplitPolicy
    primary_metric: str  # Selects the best epoch. A head may refine it from the labels, in `Head.task`.
    higher_is_better: bool  # Of `primary_metric`.
    decoder: Decoder | None = None
    carries_state: bool = False  # Whether a window starts from the final state of the preceding one.
    pool: str | None = None  # How the outputs of all steps become one. None where each step has a prediction.
    horizon: int = 1  # The number of predictions along `OutputAxis.HORIZON`.
    loss: str | None = None  # For `TargetType.NUMBER`: mae, mse or huber.
    label_smoothing: float = 0.0
    sampled_softmax: bool = False
    tied_embedding: bool = False  # Whether the embedding is also the output matrix.
    joint_targets: bool = True  # Whether one run of the network predicts all targets. Otherwise each has its own.
    relative_targets: bool = False  # Whether targets are read and predicted as differences from their last value.
    window_scaling: bool = False  # Whether targets are divided by their variation within the window.

    @property
    def output_name(self) -> str:
        """The name of the output in every export, from which `run.py` and applications know its meaning."""
        if self.decoder:
            return "tags"
        return "values" if self.target_type is TargetType.NUMBER else "probabilities"

    @property
    def predicts_each_step(self) -> bool:
        return self.output_axis is OutputAxis.STEP

    @property
    def has_labels(self) -> bool:
        return self.target_type in (TargetType.LABEL, TargetType.MULTI_LABEL)
