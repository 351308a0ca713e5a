"""The prediction methods that a run and an exported file share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.prediction import in_memory
from rnnbuild.data.prediction.files import load_prediction_files
from rnnbuild.errors import RnnbuildError, format_list, logger
from rnnbuild.spec import Spec
from rnnbuild.spec.data import Data
from rnnbuild.spec.document import Document
from rnnbuild.spec.files import match_files
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.forks import check_fork_safety

if TYPE_CHECKING:
    from rnnbuild.inference.engine import Engine

READ_OPTIONS = (
    "data.encoding",
    "data.separator",
    "data.decimal",
    "data.columns",
    "data.time_format",
    "data.missing",
    "data.max_gap",
    "data.check_interval",
    "data.format",
)

type FilePath = str | os.PathLike[str]


class Predictor(ABC):
    path: Path
    spec: Spec
    _explicit_format: str | None = None  # From `data.format`: whether the lines of a text file are unlabelled texts.

    @property
    @abstractmethod
    def engine(self) -> Engine:
        """The engine that runs the model."""

    @abstractmethod
    def load_held_out(self) -> tuple[str, Examples]:
        """Return the name and the examples of the test split, or else of the validation split."""

    def apply_read_settings(self, settings: Iterable[str]) -> None:
        """Apply overrides such as `data.encoding=utf-8`, for files whose format differs from the training data's."""
        overrides = Document("--set", {"data": {}})
        for setting in settings:
            if setting.partition("=")[0].strip() not in READ_OPTIONS:
                raise RnnbuildError(f"A trained model accepts only {format_list(READ_OPTIONS)}, but got {setting!r}.")
            overrides.override(setting)
        data_options = overrides.content["data"]
        if "format" in data_options:
            self._set_format(data_options.pop("format"))
        if not data_options:
            return
        Data.parse_arguments(self.spec.data.model_dump(exclude_unset=True) | data_options)
        self.spec = self.spec.override(data=data_options)
        for keys, reason, _ in self.spec.find_issues():
            if keys in overrides.overridden:
                raise RnnbuildError(f"data.{keys[1]} {reason}.")

    def predict(self, data: FilePath | Iterable[Any]) -> list[dict[str, Any]]:
        """Return a prediction for each example in a file, or in some texts, token lists, arrays or DataFrames."""
        check_fork_safety()
        encoding = self.engine.head.encoding
        if isinstance(data, str) and self.spec.reads_text and not match_files(os.path.abspath(data)):  # noqa: PTH100
            raise RnnbuildError(f"There is no file {data:.200}. If that is a text, put it in a list.")
        if isinstance(data, str | os.PathLike):
            return self._predict_examples(self._read_examples(data, with_targets=False))
        if not (inputs := in_memory.list_inputs(data, encoding)):
            return []
        if encoding.tokenizer:
            return self._predict_examples(in_memory.encode_texts(inputs, self.spec, encoding))
        warnings: list[str] = []
        batches = list(in_memory.encode_series(inputs, self.spec, encoding, warnings))
        _log_warnings(warnings)
        return [prediction for examples in batches for prediction in self._predict_examples(examples)]

    def evaluate(self, data: FilePath | None = None) -> dict[str, Any]:
        """Return the metrics on a file. The default is the test split, or else the validation split."""
        check_fork_safety()
        if not isinstance(data, str | os.PathLike | None):
            raise RnnbuildError(
                f"data must be the path of a file with targets, or a glob, but got a {type(data).__name__}."
            )
        if data is not None:
            return self.engine.evaluate(self._read_examples(data, with_targets=True))
        split, examples = self.load_held_out()
        return {"part": split} | self.engine.evaluate(examples)

    def score(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Return the log-probability and perplexity of each text, as a complete line, under a language model."""
        self._require_language_model("score")
        return self.predict([texts] if isinstance(texts, str) else texts)

    def sample(self, prompt: str = "", **options: Any) -> str:
        """Return the prompt and its continuation. Options: `length`, `temperature`, `top_k`, `top_p`, `seed`."""
        return "".join(self.stream_sample(prompt, **options))

    def stream_sample(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Return an iterator over the prompt and then each generated token."""
        check_fork_safety()
        self._require_language_model("sample")
        from rnnbuild.inference.sampling import SamplingOptions, generate_text

        return generate_text(self.engine, SamplingOptions.parse_arguments(options | {"prompt": prompt}))

    def _predict_examples(self, examples: Examples) -> list[dict[str, Any]]:
        engine = self.engine
        outputs = engine.predict(examples).predictions
        if not np.isfinite(outputs.values if isinstance(outputs, Ragged) else outputs).all():
            raise RnnbuildError("Some inputs are so far from the training data that the prediction is not finite.")
        predictions = list(engine.head.build_records(engine.head.encoding.add_target_offsets(outputs), examples))
        for name, values in examples.origins.items():
            for prediction, value in zip(predictions, values.tolist(), strict=True):
                prediction[name] = value
        return predictions

    def _read_examples(self, *files: FilePath, with_targets: bool) -> Examples:
        encoding = self.engine.head.encoding
        examples, warnings = load_prediction_files(files, self.spec, encoding, with_targets, self._explicit_format)
        _log_warnings(warnings)
        return examples

    def _set_format(self, file_format: str) -> None:
        if not self.spec.reads_text:
            raise RnnbuildError("data.format has no effect on a trained model that reads a series.")
        if file_format not in (allowed := dict.fromkeys(["text", self.spec.format])):
            raise RnnbuildError(f"data.format must be one of {format_list(allowed)}, but got {file_format!r}.")
        self._explicit_format = file_format

    def _require_language_model(self, action: str) -> None:
        if self.spec.task.target_type is not TargetType.TOKEN:
            raise RnnbuildError(f"Only a language model can {action} text, but `model.head` is {self.spec.head}.")


def _log_warnings(warnings: list[str]) -> None:
    for warning in dict.fromkeys(warnings):
        logger.warning(warning)
