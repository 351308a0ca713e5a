"""Runs an exported SavedModel or TFLite file in its runtime."""

import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.text import wordpiece
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.formats.base import LoadedExport, extract_outputs
from rnnbuild.export.formats.tflite import open_tflite
from rnnbuild.export.formats.tflite_runner import DESCRIPTION
from rnnbuild.export.metadata import parse_metadata
from rnnbuild.inference.engine import BatchChain, BatchResult, BatchRunner, Engine, TokenStepper
from rnnbuild.inference.sampling import MIN_PROBABILITY
from rnnbuild.model.heads import create_head
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import Array

MAX_BATCH_STEPS = 20_000


class ExportEngine(Engine):
    def __init__(self, path: Path) -> None:
        try:
            if path.is_dir():
                self._loaded = self._load_saved_model(path)
            else:
                self._read_metadata(zipfile.Path(path, DESCRIPTION))
                self._loaded = open_tflite(path, self.head)
        except Exception as error:  # A corrupt file can raise any exception inside the runtime that reads it.
            hint = "The --micro file has no metadata: use that of --tflite." if path.parent.name == "micro" else error
            raise RnnbuildError(f"{path} is not a complete export of rnnbuild. {hint}") from error

    def split_batches(self, examples: Examples) -> list[BatchChain]:
        if self.head.task.target_type is not TargetType.TOKEN:
            return [[indices] for indices in examples.sort_into_batches(MAX_BATCH_STEPS)]
        batches = list(np.arange(len(examples))[:, None])  # Only `step` returns a probability for every token.
        return [batches] if examples.is_contiguous else [[indices] for indices in batches]

    def create_batch_runner(self, examples: Examples) -> BatchRunner:
        if self.head.task.target_type is TargetType.TOKEN:
            return partial(_score_tokens, self.create_stepper(), examples)
        return lambda indices, _: self._run_batch(examples[indices])

    def create_stepper(self) -> TokenStepper:
        stepper = self._loaded.stepper
        assert stepper

        def step_token(token: int, state: Any) -> tuple[Array, Any]:
            outputs, state = stepper.step(token, stepper.create_state() if state is None else state)
            return outputs["probabilities"], state

        return step_token

    def _read_metadata(self, file: Path | zipfile.Path) -> None:
        metadata = json.loads(file.read_text("utf-8"))
        self.spec, encoding = parse_metadata(metadata)
        self.weights_digest = metadata["weights_sha256"]
        self.head = create_head(self.spec.model, encoding)

    def _load_saved_model(self, path: Path) -> LoadedExport:
        from rnnbuild.export.formats.saved_model import (  # A TFLite file needs no TensorFlow.
            METADATA_PATH,
            open_saved_model,
        )

        self._read_metadata(path / METADATA_PATH)
        if (tokenizer := self.head.encoding.tokenizer) and tokenizer.kind == "wordpiece":
            wordpiece.build_splitter(tokenizer)  # Loads the ops that the SavedModel uses.
        return open_saved_model(path, self.head)

    def _run_batch(self, batch: Examples) -> BatchResult:
        if self._loaded.run_batch:
            named_outputs = self._loaded.run_batch(batch)
        else:
            named_outputs = [self._loaded.run_one(batch[np.array([index])]) for index in range(len(batch))]
        outputs = extract_outputs(named_outputs, self.head)
        if self.head.task.predicts_each_step:
            return BatchResult(Ragged.from_sequences(outputs, np.int32).to_padded())
        return BatchResult(np.stack(outputs))


def _score_tokens(step_token: TokenStepper, examples: Examples, indices: Array, state: Any) -> BatchResult:
    """Return the log-probability of each target of the one example in `indices`."""
    ids, _, targets = examples.get_batch(indices)
    assert targets is not None
    target_probabilities = []
    for token, target in zip(ids[0], targets[0], strict=True):
        # Each text begins with a line end, which the export's initial state already includes.
        probabilities, state = step_token(0 if state is None else token, state)
        target_probabilities.append(probabilities[target])
    return BatchResult(np.log(np.array([target_probabilities]) + MIN_PROBABILITY), state)
