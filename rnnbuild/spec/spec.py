"""A complete spec, and the constraints between its sections."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator

from rnnbuild.spec.data import SPLITS, Data, Format, Groups, get_name_key, to_list
from rnnbuild.spec.edge import Edge
from rnnbuild.spec.files import NAMING_SUFFIXES, TABLE_SUFFIXES, get_suffix, list_class_files
from rnnbuild.spec.model import ModelOptions
from rnnbuild.spec.task import Decoder, OutputAxis, TargetType, Task
from rnnbuild.spec.train import Train
from rnnbuild.spec.tune import Space
from rnnbuild.utils.options import Options, ValidationIssue, prefix_issues

SUFFIX_FORMATS: dict[str, Format] = {".ts": "ts", ".conll": "conll", ".conllu": "conll", ".conllup": "conll"}
TEXT_OPTIONS = ("text", "tokens", "lowercase", "vocabulary", "min_count", "spelling", "max_length")
SERIES_OPTIONS = ("features", "time", "missing", "max_gap", "check_interval")
TABLE_OPTIONS = ("separator", "decimal", "columns", "text", "target", "group", "time")
# The table options that apply to each format.
TABLE_OPTIONS_BY_FORMAT: dict[Format, tuple[str, ...]] = {
    "table": TABLE_OPTIONS,
    "conll": ("columns", "text", "target"),
    "folders": ("separator", "decimal", "columns", "time"),
}


class Spec(Options):
    """The data, the model, the training options and the target device."""

    data: Data
    model: ModelOptions = Field(default_factory=ModelOptions)
    train: Train = Field(default_factory=Train)
    edge: Edge = Field(default_factory=Edge)
    tune: Space | None = None
    """For `rnnbuild tune`: dotted keys, each with a list of choices or a range."""

    @field_validator("model", "train", "edge", mode="before")
    @classmethod
    def _accept_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @property
    def head(self) -> str:
        return self.model.head.type

    @property
    def task(self) -> Task:
        return self.model.head.get_task(multi_label=len(self.data.targets) > 1)

    @property
    def format(self) -> Format:
        data, first_path = self.data, self.data.get_paths("train")[0]
        if data.format:
            return data.format
        if Path(first_path).is_dir():
            return "folders"
        if get_suffix(first_path) in TABLE_SUFFIXES:
            return "table"
        if get_suffix(first_path) in SUFFIX_FORMATS:
            return SUFFIX_FORMATS[get_suffix(first_path)]
        formats = self.model.head.formats
        if "conll" in formats and not (data.features or data.window or data.group or data.time):
            return "conll"
        if formats == ("table",) or any(getattr(data, name) for name in (*TABLE_OPTIONS, "features")):
            return "table"
        return "text" if "text" in formats else "labelled"

    @property
    def reads_text(self) -> bool:
        if self.format == "folders":
            if self.data.lowercase is not None:  # Set in every text run, whose directory may no longer exist.
                return True
            if self.data.features or self.data.columns:
                return False
            files = list_class_files(Path(self.data.get_paths("train")[0]))
            return not files or get_suffix(files[0]) not in TABLE_SUFFIXES
        return self.data.text is not None if self.format == "table" else self.format != "ts"

    def override(self, **sections: dict[str, Any]) -> Self:
        """Return a copy with some options set, as in `spec.override(train={"seed": 1})`."""
        explicit = self.model_dump(exclude_unset=True)
        return self.model_validate(
            explicit | {name: explicit.get(name, {}) | options for name, options in sections.items()}
        )

    def dump_resolved(self) -> dict[str, Any]:
        """Return every applicable option with its value. Loading the result returns an equal spec."""
        resolved = self.model_dump(mode="json", exclude={"tune"})
        for issue in self.model_validate(resolved).find_all_issues():
            if issue.is_ignored:
                section: Any = resolved
                for key in issue.keys[:-1]:
                    section = section[key]
                section.pop(issue.keys[-1], None)
        return _remove_null_defaults(resolved)

    def find_issues(self) -> Iterator[ValidationIssue]:
        if self.format not in (formats := self.model.head.formats):
            expected = " or ".join(formats)
            reason = f"is {self.head}, which requires `data.format` to be {expected}, but it is {self.format}"
            yield ValidationIssue(("model", "head"), reason)
            return
        yield from prefix_issues("data", self._find_ignored_data_options())
        yield from prefix_issues("data", self._find_data_conflicts())
        yield from prefix_issues("model", self._find_ignored_model_options())
        yield from prefix_issues("train", self._find_ignored_train_options())

    @property
    def _series_condition(self) -> str:
        return "on a series (for text, name its column in `data.text`)" if self.format == "table" else "on a series"

    def _find_ignored_model_options(self) -> Iterator[ValidationIssue]:
        if self.reads_text:
            return self.model.reject_ignored_options("on text", "patch", "jitter")
        return self.model.reject_ignored_options(self._series_condition, "embedding", "token_dropout")

    def _find_ignored_train_options(self) -> Iterator[ValidationIssue]:
        if not self.task.has_labels:
            yield from self.train.reject_ignored_options(f"with the {self.head} head", "class_weight")
        elif self.task.decoder is Decoder.VITERBI:
            yield from self.train.reject_ignored_options("with a CRF, which scores whole sequences", "class_weight")
        if not self.data.validation:
            yield from self.train.reject_ignored_options("without validation data", "patience", "min_epochs")

    def _find_ignored_data_options(self) -> Iterator[ValidationIssue]:
        data, task, file_format = self.data, self.task, self.format
        table_options = TABLE_OPTIONS_BY_FORMAT.get(file_format, ())
        other_options = [name for name in TABLE_OPTIONS if name not in table_options]
        yield from data.reject_ignored_options(f"on {file_format} files", *other_options)
        if self.reads_text:
            yield from data.reject_ignored_options("on text", *SERIES_OPTIONS, "stride")
            if not task.carries_state:
                yield from data.reject_ignored_options("on text", "window")
            if file_format == "folders":
                yield from data.reject_ignored_options("on directories of text", *table_options)
            elif task.target_type is not TargetType.NUMBER:
                yield from data.reject_ignored_options("where no numbers are read", "decimal")
        else:
            yield from data.reject_ignored_options(self._series_condition, *TEXT_OPTIONS)
            if not data.window and task.output_axis is not OutputAxis.HORIZON:
                yield from data.reject_ignored_options("without `window`", "stride")
        if file_format == "conll":
            yield from data.reject_ignored_options(
                "on conll files, which are already tokenized", "tokens", "max_length"
            )
        if task.target_type is TargetType.TOKEN:
            yield from data.reject_ignored_options("in a language model", "target", "max_length", "group")
        if task.target_type is not TargetType.LABEL or len(data.targets) > 1:
            yield from data.reject_ignored_options("unless one column of labels is predicted", "labels")
        paths = (path for split in SPLITS for path in data.get_paths(split))
        if file_format == "table" and all(get_suffix(path) in NAMING_SUFFIXES for path in paths):
            yield from data.reject_ignored_options("on files that name their own columns", "separator", "columns")

    def _find_data_conflicts(self) -> Iterator[ValidationIssue]:
        data, task = self.data, self.task
        predicts_tokens = task.target_type is TargetType.TOKEN
        predicts_future = task.output_axis is OutputAxis.HORIZON
        if data.spelling and (predicts_tokens or data.tokens in ("chars", "wordpiece")):
            yield ValidationIssue(("spelling",), "requires whole words, and cannot be used in a language model")
        if self.format == "table":
            if not (data.target or predicts_tokens or predicts_future):
                yield ValidationIssue(("target",), "is required: name the column to predict")
            if predicts_tokens and not data.text:
                yield ValidationIssue(("text",), "is required: name the column to learn from")
            if data.text and not predicts_tokens and task.output_axis is not OutputAxis.SEQUENCE:
                yield ValidationIssue(("text",), f"cannot be used: with a table, the {self.head} head reads a series")
        if data.window == 1 and task.relative_targets:
            yield ValidationIssue(("window",), "must be at least 2, since a forecast reads changes from the last value")
        if task.decoder and len(data.targets) > 1:
            yield ValidationIssue(("target",), f"must be one column for the {self.head} head, but got {data.targets}")
        input_keys = {get_name_key(name) for name in (*to_list(data.features), *to_list(data.text))}
        if not predicts_future and (leaks := [name for name in data.targets if get_name_key(name) in input_keys]):
            yield ValidationIssue(("target",), f"is also an input, so the model would read its target: {leaks}")
        for split in ("validation", "test"):
            if isinstance(getattr(data, split), Groups) and self.reads_text and not data.group:
                yield ValidationIssue((split,), "names groups, so `group` must name their column")


def _remove_null_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without each `null` that means the default."""
    return {
        name: _remove_null_defaults(value) if isinstance(value, dict) and name != "labels" else value
        for name, value in options.items()
        if value is not None or name in ("validation", "clipnorm")
    }
