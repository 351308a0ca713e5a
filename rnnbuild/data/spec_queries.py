"""What a spec's data options and `Task` imply about how its data is read."""

from rnnbuild.data.columns.frame import LABEL_NAME, TEXT_NAME
from rnnbuild.spec import Spec
from rnnbuild.spec.task import OutputAxis, TargetType


def predicts_one_label(spec: Spec) -> bool:
    """Return whether the target is one column of class names."""
    return spec.task.target_type is TargetType.LABEL


def predicts_next_token(spec: Spec) -> bool:
    """Return whether the targets are the tokens of the input text itself."""
    return spec.task.target_type is TargetType.TOKEN


def predicts_future_rows(spec: Spec) -> bool:
    """Return whether the targets are the rows that follow the input."""
    return spec.task.output_axis is OutputAxis.HORIZON


def has_target_per_row(spec: Spec) -> bool:
    """Return whether each input row is one step with a target. For text, each row is then a token."""
    return spec.task.predicts_each_step and not predicts_next_token(spec)


def is_windowed_series(spec: Spec) -> bool:
    """Return whether the examples are windows of a series, as opposed to texts or complete recordings."""
    return not spec.reads_text and (predicts_future_rows(spec) or spec.data.window is not None)


def get_text_name(spec: Spec) -> str:
    """Return the name of the text column."""
    return spec.data.text or TEXT_NAME


def get_target_names(spec: Spec) -> list[str]:
    """Return the names of the target columns. There is no default where the targets are the input's continuation."""
    if spec.data.targets or predicts_next_token(spec) or predicts_future_rows(spec):
        return spec.data.targets
    return [LABEL_NAME]
