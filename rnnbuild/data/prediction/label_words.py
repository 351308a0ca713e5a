"""Decides whether the first word of each line is a label or part of the text, as in `5 stars from me`."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from rnnbuild.data.columns.labels import rename_label
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.readers.csv_table import NUMBER
from rnnbuild.data.readers.text import FASTTEXT_PREFIX
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.spec.task import TargetType

SAMPLE_LINES = 1000
MIN_LABELLED_FRACTION = 0.75  # A labelled file may have some labels that training lacked.
RATE_LIMITS = (0.05, 0.95)  # New texts differ from the training texts, so no word is certain or impossible.
MIN_FIRST_WORD_RATE = 0.3  # A user's test inputs start with a label word far more often than training texts do.
UNSEEN_LABEL_RATE = 0.05
MIN_LOG_ODDS = 9.0


def measure_label_word_rates(texts: pl.Series, spec: Spec, encoding: Encoding) -> tuple[float, float]:
    """Return the fractions of `texts` whose first word, and whose second word, looks like a label."""
    sample = texts.gather_every(len(texts) // SAMPLE_LINES + 1).str.head(200)
    first_count, second_count = _count_leading_labels(sample.to_list(), spec, encoding)
    return first_count / len(sample), second_count / len(sample)


def starts_with_labels(path: Path, lines: list[str], spec: Spec, encoding: Encoding) -> bool:
    """Return whether `lines` are in the `labelled` format. Raise RnnbuildError if that is ambiguous."""
    tokenizer, line_count = encoding.tokenizer, len(lines)
    assert tokenizer is not None
    if all(line.startswith(FASTTEXT_PREFIX) for line in lines):
        return True
    first_fields = (line.partition("\t")[0].strip() for line in lines if "\t" in line)
    if count_label_words(first_fields, spec, encoding) > MIN_LABELLED_FRACTION * line_count:
        return True
    first_count, second_count = _count_leading_labels(lines, spec, encoding)
    if first_count <= MIN_LABELLED_FRACTION * line_count:
        return False
    first_rate, second_rate = encoding.conventions.label_word_rates
    vocabulary, first_words = set(tokenizer.vocabulary), {line.split(maxsplit=1)[0] for line in lines}
    are_text_words = any(vocabulary.issuperset(tokenizer.tokenize(word)) for word in first_words)
    if first_rate < RATE_LIMITS[0] and not are_text_words:
        return True  # As text, they would be unknown tokens.

    labelled_log_likelihood = (line_count - first_count) * math.log(UNSEEN_LABEL_RATE)
    labelled_log_likelihood += _compute_log_likelihood(second_count, line_count, first_rate)
    plain_log_likelihood = _compute_log_likelihood(first_count, line_count, max(first_rate, MIN_FIRST_WORD_RATE))
    plain_log_likelihood += _compute_log_likelihood(second_count, line_count, second_rate)
    if 0 < labelled_log_likelihood - plain_log_likelihood < MIN_LOG_ODDS:
        raise RnnbuildError(
            f"{path}: the first word of a line, such as {min(first_words)!r}, could be a label or part of the text. "
            "Set `data.format` to labelled or to text, as in --set data.format=text."
        )
    return labelled_log_likelihood > plain_log_likelihood


def count_label_words(words: Iterable[str], spec: Spec, encoding: Encoding) -> int:
    """Return how many of `words` are valid targets: numbers, or labels that the model has or `data.labels` drops."""
    if spec.task.target_type is TargetType.NUMBER:
        return sum(re.fullmatch(NUMBER, word) is not None for word in words)
    labels = (rename_label(word, spec.data.labels or {}) for word in words)
    return sum(label is None or label in encoding.labels for label in labels)


def _count_leading_labels(lines: list[str], spec: Spec, encoding: Encoding) -> tuple[int, int]:
    """Return the number of `lines` whose first word, and whose second word, looks like a label."""
    word_lists = [line.split(maxsplit=2) for line in lines]
    first_words = (words[0] for words in word_lists if words)
    second_words = (words[1] for words in word_lists if len(words) > 1)
    return count_label_words(first_words, spec, encoding), count_label_words(second_words, spec, encoding)


def _compute_log_likelihood(successes: int, trials: int, rate: float) -> float:
    """Return the log-likelihood of a sequence of Bernoulli trials, with `rate` clipped to `RATE_LIMITS`."""
    rate = min(max(rate, RATE_LIMITS[0]), RATE_LIMITS[1])
    return successes * math.log(rate) + (trials - successes) * math.log(1 - rate)
