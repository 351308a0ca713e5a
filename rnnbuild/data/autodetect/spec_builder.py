"""Collects the inferred options of a spec, and renders them as YAML with a comment for each."""

from dataclasses import dataclass, field
from typing import Any

from rnnbuild.spec.document import format_value
from rnnbuild.spec.heads import HEAD_OPTIONS
from rnnbuild.spec.task import OutputAxis, TargetType, Task

HEADER_COMMENT = "# Omitted options have defaults. `rnnbuild check` shows how this spec reads the data."
MODEL_COMMENTS = {"cell": "or rnn, gru, lstm, fastgrnn, file.py:function", "bidirectional": "reads from both ends"}


@dataclass
class SpecBuilder:
    head: str | None  # None until it is given or inferred.
    data: dict[str, Any]
    comments: dict[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Task | None:
        if self.head is None:
            return None
        return HEAD_OPTIONS[self.head].model_validate({"type": self.head}).get_task(multi_label=False)

    @property
    def output_axis(self) -> OutputAxis | None:
        return self.task.output_axis if self.task else None

    @property
    def target_type(self) -> TargetType | None:
        return self.task.target_type if self.task else None

    def suggest_option(self, option: str, value: Any, comment: str) -> None:
        """Set an option of `data`, unless the user has set it."""
        if option not in self.data:
            self.data[option] = value
            self.comments[option] = comment

    def render_yaml(self, model: dict[str, Any]) -> str:
        comments = MODEL_COMMENTS | self.comments
        lines = [HEADER_COMMENT]
        for section, options in (("data", self.data), ("model", model)):
            lines.append(f"{section}:")
            for name, value in options.items():
                comment = f"  # {comments[name]}" if name in comments else ""
                lines.append(f"  {name}: {format_value(value)}{comment}")
        return "\n".join(lines) + "\n"
