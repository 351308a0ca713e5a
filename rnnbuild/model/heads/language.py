"""The next token."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.text.unicode import format_next_token
from rnnbuild.data.text.vocabulary import encode_all
from rnnbuild.model.heads.base import Head, Metrics, Predictions, flatten
from rnnbuild.model.heads.metrics import compute_perplexity, compute_standard_metrics
from rnnbuild.utils.arrays import Array

MAX_SAMPLE_TEXTS = 200  # Fewer than for other heads, since each output is as long as the vocabulary.


class LanguageHead(Head):
    """Its predictions are the log-probability of each target token. A text is preceded by a line end."""

    baseline_name = "token frequencies"

    def get_initial_bias(self, training: Examples) -> Array:
        """Return the centred log-frequency of each token, which would take many steps to learn."""
        frequencies = self._compute_log_frequencies(training)
        return frequencies - frequencies.mean()

    def compute_metrics(self, predictions: Predictions, examples: Examples) -> Metrics:
        return compute_standard_metrics(self, predictions, examples)

    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        return self._compute_log_frequencies(training)[flatten(examples.targets)]

    def build_records(self, predictions: Predictions, examples: Examples) -> Iterator[dict[str, Any]]:
        assert examples.texts is not None
        sums = np.add.reduceat(predictions.values, predictions.starts, dtype=np.float64)
        rows = zip(examples.texts, sums.tolist(), compute_perplexity(-sums / predictions.lengths), strict=True)
        return (
            {"text": text, "log_probability": log_probability, "perplexity": perplexity}
            for text, log_probability, perplexity in rows
        )

    def select_sample(self, examples: Examples, max_count: int = MAX_SAMPLE_TEXTS) -> Examples:
        """Return prefixes of windows as texts, each with the next token as its target."""
        tokenizer, windows = self.encoding.tokenizer, super().select_sample(examples, max_count)
        assert tokenizer is not None and isinstance(windows.targets, Ragged)
        texts, next_tokens = [], []
        for index, (ids, targets) in enumerate(zip(windows.inputs, windows.targets, strict=True)):
            text, stop = "", len(ids) - index % len(ids)
            for token in ids[:stop]:
                text += format_next_token(text, tokenizer.vocabulary[token], tokenizer.kind)
            texts.append(text)
            next_tokens.append(targets[stop - 1])
        inputs = Ragged.from_sequences(encode_all(tokenizer, texts), np.int32)
        return replace(windows, inputs=inputs, targets=np.array(next_tokens), texts=texts, is_contiguous=False)

    def collect_predictions(self, outputs: list[Array], sample: Examples) -> Predictions:
        return np.log(np.stack(outputs)[np.arange(len(outputs)), flatten(sample.targets)] + np.finfo(np.float32).tiny)

    def _compute_log_frequencies(self, training: Examples) -> Array:
        assert self.encoding.tokenizer is not None
        counts = np.bincount(flatten(training.targets), minlength=len(self.encoding.tokenizer.vocabulary)) + 1
        return np.log(counts / counts.sum())


create_head = LanguageHead
