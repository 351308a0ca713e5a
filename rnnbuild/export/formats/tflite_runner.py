"""Runs the model.tflite beside this file. Needs only `pip install ai-edge-litert`.

    python run.py < lines.txt        a text model: a prediction for each line
    python run.py series.csv ...   a series model: a prediction for each recording, or for each of its windows

A CSV file is comma-separated UTF-8, with a header that names the features. The training data's time and group
columns are used if the file has them.

From Python: `Model().predict(text)`, or `Model().predict(rows)` with a row of features for each step.
"""

import csv
import hashlib
import io
import json
import sys
import threading
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from rnnbuild.data.columns.matching import CategoryMatcher
from rnnbuild.data.series.window_bounds import compute_window_bounds
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.export.formats.tflite_runner_csv import Recording, read_recordings, require_separate_series

BESIDE_THIS_FILE = Path(__file__).with_name("model.tflite")
DESCRIPTION = "model.json"  # The metadata, in a ZIP archive at the end of the model file.
TOP_TOKEN_COUNT = 10


class Model:
    """A loaded model, whose metadata is `about`. It is thread-safe: calls are serialised by a lock."""

    def __init__(self, path: str | Path = BESIDE_THIS_FILE) -> None:
        self.metadata, content = _read_model_file(Path(path))
        self.tokenizer = Tokenizer(**self.metadata["tokenizer"]) if self.metadata["tokenizer"] else None
        self.input_name = "ids" if self.tokenizer else "features"
        encoding = self.metadata["encoding"]
        self._matchers = [
            column["categories"] and CategoryMatcher(column["categories"]) for column in encoding["features"]
        ]
        self._feature_offsets, self._target_offsets = (
            np.array([column.get("offset", 0.0) for column in encoding[role]]) for role in ("features", "targets")
        )
        interpreter = Interpreter(model_content=content)
        self.signatures = {name: interpreter.get_signature_runner(name) for name in interpreter.get_signature_list()}
        self._lock = threading.Lock()  # An interpreter has one set of tensors.

        ((self._output_name, output),) = self.signatures["serving_default"].get_output_details().items()
        self._predicts_each_step = self._output_name == "tags"
        # Future values are [batch, horizon, targets]. Other values have no horizon axis.
        self._predicts_future = self._output_name == "values" and len(output["shape"]) == 3
        self._predicts_next_token = self._output_name == "probabilities" and not encoding["labels"]

    def encode(self, raw: Any) -> Any:
        """Return the model's input for a text, a list of tokens or of ids, or rows of features."""
        if self.tokenizer is None:
            return self._encode_rows(raw)
        if isinstance(raw, str):
            if not self.tokenizer.uses_pattern:
                raise ValueError("This model reads word pieces, so it accepts their ids and not text.")
            raw = self.tokenizer.encode(raw)
        elif self.tokenizer.kind != "tagged" and any(isinstance(token, str) for token in raw):
            raise ValueError("Only a tagger accepts a list of tokens. Pass one text to this model.")
        ids = [self.tokenizer.get_token_id(token) if isinstance(token, str) else token for token in raw]
        return np.array(ids or ([0] if self._predicts_next_token else self.tokenizer.empty_text_ids), np.int32)

    def run(self, inputs: Any) -> Any:
        """Return the outputs for a complete sequence from `encode`."""
        (outputs,) = self.invoke("serving_default", inputs).values()
        return self._add_offsets(outputs)

    def step(self, step_input: Any, state: Any = None) -> tuple[Any, Any]:
        """Return the outputs so far and the new state, for one row of `encode` and the previous step's state."""
        if "step" not in self.signatures:
            raise ValueError("This model needs the complete sequence, so it has no step.")
        outputs = self.invoke("step", step_input, state)
        state = outputs.pop("state")[None]
        return self._add_offsets(outputs.popitem()[1]), state

    def invoke(self, signature: str, inputs: Any, state: Any = None) -> dict[str, Any]:
        """Return a signature's output tensors for one example, without their batch axis."""
        runner = self.signatures[signature]
        tensors = {self.input_name: np.asarray(inputs, np.int32 if self.tokenizer else np.float32)[None]}
        with self._lock:
            if signature == "step":
                if state is None:
                    state = np.zeros(runner.get_input_details()["state"]["shape"], np.float32)
                tensors["state"] = state
            return {name: values[0] for name, values in runner(**tensors).items()}

    def predict(self, raw: Any) -> dict[str, Any]:
        """Return what `rnnbuild predict` prints for one text, recording or window."""
        labels, window = self.metadata["labels"], self.metadata["window"]
        if window and not self._predicts_future and len(raw) > window:
            raise ValueError(f"This model reads windows of {window} rows, but got {len(raw)}. Use `predict_windows`.")
        outputs = self.run(self.encode(raw))
        if self._predicts_each_step:
            tags = [labels[tag] for tag in outputs]
            if self.tokenizer is None:
                return {"tags": tags}
            tokens = self.tokenizer.split_for_tagging(raw) if isinstance(raw, str) else list(raw)
            return {"tokens": tokens, "tags": tags[: len(tokens)]}
        if self._output_name == "values":
            return {"values": outputs.tolist(), "columns": self.metadata["targets"]}
        indices = np.argsort(-outputs)[:TOP_TOKEN_COUNT] if self._predicts_next_token else range(len(labels))
        probabilities = {labels[index]: float(outputs[index]) for index in indices}
        if self.metadata["yes_or_no"]:
            positive_labels = [label for label, probability in probabilities.items() if probability > 0.5]
            return {"labels": positive_labels, "probabilities": probabilities}
        return {"label": labels[outputs.argmax()], "probabilities": probabilities}

    def predict_windows(self, rows: Any) -> Iterator[dict[str, Any]]:
        """Yield a prediction for each window of a recording, with its first and last row counted from 1."""
        window, stride = self.metadata["window"] or len(rows), self.metadata["stride"] or 1
        start = max(len(rows) - window, 0) if self._predicts_future else 0
        first_rows, lengths = compute_window_bounds(
            np.array([start]), np.array([len(rows)]), window, stride, self._predicts_each_step, keep_short=True
        )
        for first_row, stop in zip(first_rows.tolist(), (first_rows + lengths).tolist(), strict=True):
            yield self.predict(rows[first_row:stop]) | {"rows": [first_row + 1, stop]}

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Yield the predictions for each recording of a CSV file."""
        recordings = read_recordings(path, self.metadata, self._predicts_future)
        if not (self._predicts_each_step or self._predicts_future) and len(recordings) > 1:
            recordings = self._drop_short_recordings(recordings, path)
        for recording in recordings:
            for prediction in self.predict_windows(recording.rows):
                prediction["rows"] = [recording.row_numbers[position - 1] for position in prediction["rows"]]
                yield prediction if recording.group is None else prediction | {"group": recording.group}

    def predict_files(self, paths: list[str]) -> Iterator[dict[str, Any]]:
        """Yield the predictions for CSV files. Raise ValueError if a series continues from one file to another."""
        require_separate_series(paths, self.metadata, self._predicts_future)
        for path in paths:
            for prediction in self.predict_file(path):
                yield prediction | {"file": path} if len(paths) > 1 else prediction

    def _drop_short_recordings(self, recordings: list[Recording], path: str) -> list[Recording]:
        """Return the recordings that have at least one window, and print a warning for each of the others."""
        retained = []
        for recording in recordings:
            if len(recording.rows) >= (self.metadata["window"] or 0):
                retained.append(recording)
            else:
                print(f"{path}: group {recording.group!r} is shorter than a window, and is unused.", file=sys.stderr)
        return retained

    def _encode_rows(self, rows: Any) -> Any:
        matchers = self._matchers
        if len(rows) and all(len(row) == len(matchers) for row in rows):
            numbers = [[self._parse_value(*pair) for pair in zip(row, matchers, strict=True)] for row in rows]
            inputs = (np.array(numbers) - self._feature_offsets).astype(np.float32)
            if np.isfinite(inputs).all():
                return inputs
        raise ValueError(f"Expected rows of finite values of {self.metadata['features']}.")

    def _parse_value(self, value: Any, matcher: CategoryMatcher | None) -> float:
        if not (matcher and isinstance(value, str)):
            return float(value)
        if (index := matcher.find_index(value)) is None:
            warnings.warn(f"Training never saw the category {value!r}, so it is read as none.", stacklevel=1)
        return self.metadata["unknown_category"] if index is None else index

    def _add_offsets(self, outputs: Any) -> Any:
        return outputs + self._target_offsets if self._target_offsets.any() else outputs


def _read_model_file(path: Path) -> tuple[dict[str, Any], bytes]:
    """Return the file's metadata and its bytes. LiteRT would run corrupt weights, so they are checked here."""
    content = path.read_bytes()
    try:
        metadata = json.loads(zipfile.ZipFile(io.BytesIO(content)).read(DESCRIPTION))
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"{path} is corrupt, or has no metadata: {error}") from None
    flatbuffer = metadata.get("flatbuffer")  # Format 1 has no checksum.
    if flatbuffer and hashlib.sha256(content[: flatbuffer["bytes"]]).hexdigest() != flatbuffer["sha256"]:
        raise ValueError(f"{path} is corrupt: its checksum is not the one that it was exported with.")
    return metadata, content


def predict_inputs(model: Model, paths: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the predictions for the lines of standard input or, for a series model, for the CSV files."""
    if model.tokenizer:
        for line_number, line in enumerate(sys.stdin.buffer, 1):
            yield model.predict(line.decode("utf-8-sig").rstrip("\r\n")) | {"rows": [line_number, line_number]}
    yield from model.predict_files(paths)


def main() -> None:
    try:
        model, paths = Model(), sys.argv[1:]
        if bool(model.tokenizer) == bool(paths):
            sys.exit(__doc__)
        for prediction in predict_inputs(model, paths):
            print(json.dumps(prediction), flush=True)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
