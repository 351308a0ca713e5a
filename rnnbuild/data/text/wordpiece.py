"""Word pieces, learnt and applied by tensorflow-text. It is imported only when they are used."""

from collections import Counter
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from rnnbuild.data.text.tokenizer import LINE_END, UNKNOWN, UNKNOWN_ID, Tokenizer
from rnnbuild.errors import RnnbuildError


def learn_pieces(counts: Counter[str], size: int, min_count: int) -> list[str]:
    learner = _import_dependency("tensorflow_text.tools.wordpiece_vocab.wordpiece_tokenizer_learner_lib")
    characters = len({character for word in counts for character in word})
    pieces = learner.learn(
        sorted(counts.items()),
        size,
        reserved_tokens=[],
        lower_thresh=max(min_count, 2),
        max_unique_chars=min(characters, size // 2),  # Each is kept both as a start and as a continuation.
    )
    return [piece for piece in dict.fromkeys(pieces) if piece not in (UNKNOWN, LINE_END)][:size]


def build_splitter(tokenizer: Tokenizer) -> Any:
    """Return a TensorFlow tokenizer that maps each word to its piece ids."""
    text, tf = _import_dependency("tensorflow_text"), _import_dependency("tensorflow")
    ids = tf.range(len(tokenizer.vocabulary), dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tokenizer.vocabulary, ids), UNKNOWN_ID)
    return text.WordpieceTokenizer(table, unknown_token=UNKNOWN)


def encode_all(tokenizer: Tokenizer, texts: Iterable[str]) -> list[list[int]]:
    sentences = [tokenizer.tokenize(text) for text in texts]
    words = list({word for sentence in sentences for word in sentence})
    pieces = dict(zip(words, build_splitter(tokenizer).tokenize(words).to_list() if words else [], strict=True))
    return [[piece for word in sentence for piece in pieces[word]][: tokenizer.max_length] for sentence in sentences]


def _import_dependency(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise RnnbuildError(
            "`tokens: wordpiece` requires tensorflow-text, which is not installed. It has no build for Windows."
        ) from None
