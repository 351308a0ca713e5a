"""Decides which options `tune` may search. Scores can be compared only if every trial has the same task."""

from collections.abc import Mapping
from typing import Any

from rnnbuild.spec.spec import Spec
from rnnbuild.spec.task import OutputAxis, TargetType
from rnnbuild.spec.tune import Range

# Every other key of `data` decides which examples exist, how they are split, or what their targets are.
SERIES_INPUT_KEYS = ("features", "window", "stride")
TEXT_INPUT_KEYS = ("text", "tokens", "lowercase", "vocabulary", "min_count", "spelling", "max_length")
TASK_KEYS = ("model.head.type", "model.head.horizon", "model.head.scaling", "train.class_weight")


def changes_task(spec: Spec, dotted_key: str, choices: list[Any] | Range) -> bool:
    """Return whether searching `dotted_key` would change the validation targets or the meaning of the score."""
    section, _, option = dotted_key.partition(".")
    if section not in ("data", "model", "train") or not option or dotted_key.startswith(TASK_KEYS):
        return True
    if dotted_key == "model.head":
        return not isinstance(choices, Range) and any(_is_other_head(spec, choice) for choice in choices)
    if section != "data":
        return False
    if spec.task.target_type is TargetType.TOKEN:  # Its targets are the tokens themselves.
        return option != "window"
    if spec.task.output_axis is OutputAxis.HORIZON and option == "features":  # By default its targets are the features.
        return not spec.data.target
    return option not in (*SERIES_INPUT_KEYS, *TEXT_INPUT_KEYS)


def _is_other_head(spec: Spec, choice: Any) -> bool:
    options = choice if isinstance(choice, Mapping) else {"type": choice}
    head = spec.model.head
    expected = head.type, str(spec.task.horizon), getattr(head, "scaling", None)
    return (options.get("type"), str(options.get("horizon", 1)), options.get("scaling")) != expected
