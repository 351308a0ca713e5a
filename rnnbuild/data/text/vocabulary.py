"""Learns a tokenizer from the training texts."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import polars as pl

from rnnbuild.data.examples import Ragged
from rnnbuild.data.text import wordpiece
from rnnbuild.data.text.tokenizer import (
    LINE_END,
    MAX_PREFIX_LENGTH,
    MAX_SUFFIX_LENGTH,
    PADDING,
    SHAPE_COUNT,
    UNKNOWN,
    Tokenizer,
)
from rnnbuild.data.text.unicode import build_accent_table, build_case_table, build_token_pattern, get_invisible_pattern
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import MAX_STEPS, Array

MAX_SUFFIXES, MAX_PREFIXES = 4096, 8192  # With the shapes, an unknown word's id must fit 31 bits.
AFFIX_MIN_WORDS = 2
MIN_TEXTS_FOR_LOOKUP = 100  # For fewer texts, a lookup table costs more than it saves.
TAGGER_PREFIX = 3  # A longer prefix indicates a word's meaning, but not its part of speech.


def learn_tokenizer(texts: Collection[str] | pl.Series, spec: Spec) -> Tokenizer:
    """Return a tokenizer with the vocabulary of `texts`. For a tagger, each text is one token."""
    data = spec.data
    assert data.lowercase is not None and data.vocabulary and data.min_count
    predicts_tokens = spec.task.target_type is TargetType.TOKEN
    labels_tokens = spec.task.predicts_each_step and spec.task.has_labels
    kind = "tagged" if labels_tokens else data.tokens
    pattern = build_token_pattern(data.tokens, keeps_line_ends=predicts_tokens, joins_compounds=labels_tokens)
    tokenizer = Tokenizer(kind, pattern, *build_case_table(), data.lowercase, data.max_length)
    if not predicts_tokens:
        require_token_limit(texts, tokenizer)
    tokenizer = replace(tokenizer, invisible=get_invisible_pattern())
    visible_texts = (tokenizer.remove_invisible(text) for text in texts if not text.isascii())
    tokenizer, counts = replace(tokenizer, accents=build_accent_table(visible_texts)), Counter[str]()
    for text in texts:
        counts.update([tokenizer.fold_case(tokenizer.normalize(text))] if labels_tokens else tokenizer.tokenize(text))
    special = [PADDING, UNKNOWN, LINE_END] if predicts_tokens else [PADDING, UNKNOWN]
    for token in special:
        del counts[token]
    capacity = data.vocabulary - len(special)
    if data.tokens == "wordpiece":
        return replace(tokenizer, vocabulary=special + wordpiece.learn_pieces(counts, capacity, data.min_count))
    tokenizer = replace(tokenizer, vocabulary=special + _select_most_frequent(counts, capacity, data.min_count))
    if not data.spelling:
        return tokenizer
    suffixes = Counter(word[-n:] for word in counts for n in range(1, min(len(word), MAX_SUFFIX_LENGTH) + 1))
    max_prefix_length = TAGGER_PREFIX if labels_tokens else MAX_PREFIX_LENGTH
    prefixes = Counter(word[:n] for word in counts for n in range(1, min(len(word), max_prefix_length) + 1))
    return replace(
        tokenizer,
        suffixes=["", *_select_most_frequent(suffixes, MAX_SUFFIXES - 1, AFFIX_MIN_WORDS)],
        prefixes=["", *_select_most_frequent(prefixes, MAX_PREFIXES - 1, AFFIX_MIN_WORDS)],
    )


def require_token_limit(texts: Iterable[str], tokenizer: Tokenizer) -> None:
    """Raise RnnbuildError for a text of over MAX_STEPS tokens, at a cost that does not grow with its length."""
    for text in texts if tokenizer.max_length is None else ():
        if len(text) > MAX_STEPS and any(islice(re.finditer(tokenizer.pattern, text), MAX_STEPS, MAX_STEPS + 1)):
            raise RnnbuildError(
                f"The text that starts {text[:30]!r} has {len(text):,} characters, and the limit is {MAX_STEPS:,} "
                "tokens. `data.max_length` truncates a text."
            )


def encode_all(tokenizer: Tokenizer, texts: Iterable[str]) -> list[list[int]]:
    return wordpiece.encode_all(tokenizer, texts) if tokenizer.kind == "wordpiece" else [*map(tokenizer.encode, texts)]


def encode_batch(tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    """Return the ids of `encode_all` as a ragged array. Each distinct word or character is encoded only once."""
    if tokenizer.max_length is None and len(texts) >= MIN_TEXTS_FOR_LOOKUP:
        if tokenizer.kind in ("words", "spaces"):
            return _encode_unique_words(tokenizer, texts)
        concatenated = "".join(texts)
        if (
            tokenizer.kind == "chars"
            and UNKNOWN not in concatenated.lower()
            and tokenizer.normalize(concatenated) == concatenated
        ):
            return Ragged.from_lengths(
                _encode_unique_characters(tokenizer, concatenated), np.fromiter(map(len, texts), int)
            )
    return Ragged.from_id_lists(encode_all(tokenizer, texts))


def _encode_unique_words(tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    rows, kind = pl.DataFrame({"text": texts}).lazy().select(pl.col("text").str.split(" ")), pl.Categories.random()
    pieces = rows.select(pl.first().cast(pl.List(pl.Categorical(kind)))).collect(engine="streaming").to_series()
    unique_ids = Ragged.from_id_lists(encode_all(tokenizer, kind.to_series()))
    encoded, counts = unique_ids[pieces.explode().to_physical().to_numpy()], pieces.list.len().to_numpy().astype(int)
    return Ragged.from_lengths(encoded.flatten(), np.add.reduceat(encoded.lengths, counts.cumsum() - counts))


def _encode_unique_characters(tokenizer: Tokenizer, text: str) -> Array:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)
    ids = np.bincount(codes).astype(np.int32)
    ids[ids > 0] = [tokenizer.encode(chr(code))[0] for code in np.flatnonzero(ids)]
    return ids[codes]


def get_vocabulary_affix_ids(tokenizer: Tokenizer) -> Array:
    """Return the affix id of each vocabulary word, since a known word's id does not encode its affixes."""
    return np.array([tokenizer.get_affix_id(word) for word in tokenizer.vocabulary], np.int32)


def get_affix_rows(tokenizer: Tokenizer) -> tuple[Array, Array]:
    """Return, for each suffix and prefix, the spelling table's rows for it and for the shorter affixes within it."""
    suffixes = {suffix: row for row, suffix in enumerate(tokenizer.suffixes, SHAPE_COUNT)}
    prefixes = {prefix: row for row, prefix in enumerate(tokenizer.prefixes, SHAPE_COUNT + len(suffixes))}
    suffix_rows = [[suffixes[s[-n:] * (n <= len(s))] for n in range(1, MAX_SUFFIX_LENGTH + 1)] for s in suffixes]
    prefix_rows = [[prefixes[p[:n] * (n <= len(p))] for n in range(1, MAX_PREFIX_LENGTH + 1)] for p in prefixes]
    return np.array(suffix_rows, np.int32), np.array(prefix_rows, np.int32)


def _select_most_frequent(counts: Counter[str], max_count: int, min_count: int) -> list[str]:
    frequent = (word for word, count in counts.items() if count >= min_count)
    return sorted(frequent, key=lambda word: (-counts[word], len(word), word))[:max_count]
