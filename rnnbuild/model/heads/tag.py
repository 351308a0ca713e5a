"""A label for each token or row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.text.bio_tags import extract_spans, is_span_scheme
from rnnbuild.model.heads.base import Head, Metrics, Predictions, flatten
from rnnbuild.model.heads.metrics import compute_label_metrics, compute_metrics_from_counts, compute_standard_metrics
from rnnbuild.spec.task import Task
from rnnbuild.utils.arrays import Array


class TaggingHead(Head):
    baseline_name = "most frequent tag"
    tolerance = 1e-3  # The fraction of tags that differ. Rounding can decide a near tie either way.

    def __init__(self, encoding: Encoding, task: Task) -> None:
        super().__init__(encoding, replace(task, primary_metric="span_f1") if is_span_scheme(encoding.labels) else task)

    def compute_metrics(self, predictions: Predictions, examples: Examples) -> Metrics:
        accuracy = compute_standard_metrics(self, predictions, examples)
        if not is_span_scheme(self.encoding.labels):
            return accuracy
        predicted, true = (
            _extract_example_spans(predictions, examples),
            _extract_example_spans(examples.targets, examples),
        )
        return {
            "span_f1": 2 * len(predicted & true) / (len(predicted) + len(true)) if predicted or true else 1.0
        } | accuracy

    def compute_class_metrics(self, predictions: Predictions, examples: Examples) -> dict[str, Metrics]:
        if not is_span_scheme(self.encoding.labels):
            return compute_label_metrics(examples.labels, flatten(predictions), flatten(examples.targets))
        predicted, true = (
            _extract_example_spans(predictions, examples),
            _extract_example_spans(examples.targets, examples),
        )
        counts = [Counter(kind for _, _, kind in spans) for spans in (predicted & true, predicted, true)]
        kinds = sorted({*counts[1], *counts[2]})
        return compute_metrics_from_counts(kinds, *(np.array([count[kind] for kind in kinds]) for count in counts))

    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        """Return each token's most frequent tag, or for a series the most frequent tag overall."""
        assert isinstance(examples.targets, Ragged)
        tags = flatten(training.targets)
        baseline_tags = np.full(len(examples.targets.values), np.bincount(tags).argmax())
        if self.encoding.tokenizer:
            pairs = Counter(zip(training.inputs.flatten().tolist(), tags.tolist(), strict=True))
            most_frequent_tags = dict(pair for pair, _ in reversed(pairs.most_common()))
            baseline_tags = np.array(
                [most_frequent_tags.get(token, baseline_tags[0]) for token in examples.inputs.values.tolist()]
            )
        return replace(examples.targets, values=baseline_tags)

    def build_records(self, predictions: Predictions, examples: Examples) -> Iterator[dict[str, Any]]:
        for index, tags in enumerate(predictions):
            tokens = {} if examples.texts is None else {"tokens": examples.texts[index]}
            yield tokens | {"tags": [self.encoding.labels[tag] for tag in tags]}

    def compute_difference(self, actual: list[Array], expected: list[Array]) -> float:
        return float(np.mean(np.concatenate(actual) != np.concatenate(expected)))


def _extract_example_spans(tags: Predictions, examples: Examples) -> set[tuple[int, int, str]]:
    is_first_step = np.zeros(tags.lengths.sum() + 1, bool)
    is_first_step[tags.lengths.cumsum()] = True
    return extract_spans([examples.labels[tag] for tag in tags.flatten().tolist()], is_first_step[:-1].tolist())


create_head = TaggingHead
