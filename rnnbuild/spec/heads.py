"""The options of each head, and the `Task` that they define."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field

from rnnbuild.spec.data import Format, Steps
from rnnbuild.spec.task import Activation, Decoder, OutputAxis, SplitPolicy, TargetType, Task
from rnnbuild.utils.options import Options, Rate, Width

MAX_DEPTH = 64

LossName = Literal["mae", "mse", "huber"]


class HeadOptions(Options):
    """The options that every head has."""

    formats: ClassVar[tuple[Format, ...]]  # The values of `data.format` that the head can learn from.

    dense: Annotated[list[Width], Field(max_length=MAX_DEPTH)] = Field(default=[])
    """The widths of ReLU layers before the output."""

    @abstractmethod
    def get_task(self, multi_label: bool) -> Task:
        """Return the task. `multi_label` is whether the data has several label columns."""


class PooledOptions(HeadOptions):
    pool: Literal["last", "mean", "max", "attention"] | None = None
    """How step outputs are pooled. By default `max` for text, for multi-label targets and for classes that differ by
    brief peaks; otherwise `mean`, or `last` to regress."""


class ClassifyOptions(PooledOptions):
    """A label for each sequence, or several binary labels."""

    formats = ("table", "ts", "labelled", "folders")

    type: Literal["classify"]
    smoothing: Rate = 0.0
    """Label smoothing: the fraction of each target that is distributed uniformly. It helps with noisy labels,
    and lowers the model's confidence."""

    def get_task(self, multi_label: bool) -> Task:
        return Task(
            OutputAxis.SEQUENCE,
            TargetType.MULTI_LABEL if multi_label else TargetType.LABEL,
            Activation.SIGMOID if multi_label else Activation.SOFTMAX,
            SplitPolicy.RANDOM if multi_label else SplitPolicy.STRATIFIED,
            primary_metric="macro_f1" if multi_label else "accuracy",  # Rare labels make accuracy uninformative.
            higher_is_better=True,
            pool=self.pool,
            label_smoothing=self.smoothing,
        )


class RegressOptions(PooledOptions):
    """One or more numbers for each sequence."""

    formats = ("table", "ts", "labelled")

    type: Literal["regress"]
    loss: LossName | None = None
    """`mse`, the default, predicts the mean and `mae` the median. `huber` is quadratic within one training deviation
    and linear beyond it. The validation loss selects the epoch."""

    def get_task(self, multi_label: bool) -> Task:
        return Task(
            OutputAxis.SEQUENCE,
            TargetType.NUMBER,
            Activation.LINEAR,
            SplitPolicy.RANDOM,
            primary_metric="scaled_mse",
            higher_is_better=False,
            pool=self.pool,
            loss=self.loss or "mse",
        )


class TagOptions(HeadOptions):
    """A label for each token or row."""

    formats = ("table", "conll")

    type: Literal["tag"]
    crf: bool | None = None
    """Decode with a conditional random field, which excludes invalid tag sequences. By default, on for BIO and BIOES
    tags, unless there are class weights."""

    def get_task(self, multi_label: bool) -> Task:
        return Task(
            OutputAxis.STEP,
            TargetType.LABEL,
            Activation.SOFTMAX,
            SplitPolicy.RANDOM,
            primary_metric="accuracy",
            higher_is_better=True,
            decoder=Decoder.VITERBI if self.crf else Decoder.ARGMAX,
        )


class LanguageOptions(HeadOptions):
    """The next token."""

    formats = ("table", "text", "labelled", "folders")

    type: Literal["language"]
    tied: bool | None = None
    """Use the embedding as the output matrix too. By default yes, except for a small vocabulary."""
    sampled: bool | None = None
    """Train with a sampled softmax over at most about 3,000 tokens. Evaluation is always exact.
    By default, on above 4,000 tokens."""

    def get_task(self, multi_label: bool) -> Task:
        return Task(
            OutputAxis.STEP,
            TargetType.TOKEN,
            Activation.SOFTMAX,
            SplitPolicy.CONTIGUOUS,
            primary_metric="loss",
            higher_is_better=False,
            carries_state=True,
            sampled_softmax=bool(self.sampled),
            tied_embedding=bool(self.tied),
        )


class ForecastOptions(HeadOptions):
    """The next values of a series."""

    formats = ("table",)

    type: Literal["forecast"]
    horizon: Steps = 1
    """How many steps ahead to predict."""
    loss: LossName | None = None
    """As for `regress`. By default `mae`, which resists spikes; or `mse` where forecasts of the median would not
    sum to the actual total: where a series often rests at a bound, such as zero, or its noise is skewed."""
    relative: bool | None = None
    """Read and predict each target as a change from its last value. By default yes, except for intermittent series,
    such as mostly-zero demand."""
    scaling: Literal["global", "window"] | None = None
    """`window` divides each target by its variation within the window, so that series of any magnitude share one
    model, and weighs all groups alike in the loss. `global` uses the training deviation. By default `window` where
    one group's deviation is under a quarter of another's, or of the training deviation."""
    joint: bool = False
    """Read all targets together. Otherwise one network forecasts each from its own past and the other features."""

    def get_task(self, multi_label: bool) -> Task:
        return Task(
            OutputAxis.HORIZON,
            TargetType.NUMBER,
            Activation.LINEAR,
            SplitPolicy.CHRONOLOGICAL,
            primary_metric="scaled_mse",
            higher_is_better=False,
            pool="last",
            horizon=self.horizon,
            loss=self.loss or "mae",
            joint_targets=self.joint,
            relative_targets=bool(self.relative),
            window_scaling=self.scaling == "window",
        )


def _expand_head_name(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


# Each has a module in `rnnbuild.model.heads`, named after its `type`.
AnyHeadOptions = ClassifyOptions | RegressOptions | TagOptions | LanguageOptions | ForecastOptions

HEAD_OPTIONS: dict[str, type[HeadOptions]] = {
    get_args(options.model_fields["type"].annotation)[0]: options for options in get_args(AnyHeadOptions)
}
_HeadMapping = Annotated[AnyHeadOptions, Field(discriminator="type")]
_HeadName: Any = Literal[*HEAD_OPTIONS]
HeadField = Annotated[_HeadMapping, BeforeValidator(_expand_head_name, json_schema_input_type=_HeadName | _HeadMapping)]
