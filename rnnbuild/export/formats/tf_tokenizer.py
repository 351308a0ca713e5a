"""A `Tokenizer` as TensorFlow string operations, driven by the same stored rules as the Python implementation."""

from typing import Any

import tensorflow as tf

from rnnbuild.data.text import wordpiece
from rnnbuild.data.text.tokenizer import (
    MAX_ACCENTS,
    MAX_PREFIX_LENGTH,
    MAX_SUFFIX_LENGTH,
    SHAPE_COUNT,
    UNKNOWN_ID,
    Tokenizer,
)

CODE_POINT_COUNT = 0x110000
TOKEN_DELIMITER = b"\xff"  # This byte never occurs in valid UTF-8.


class TfTokenizer(tf.Module):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._lowercase_table = _create_table([*map(ord, tokenizer.capitals)], [*map(ord, tokenizer.small_letters)])
        self._vocabulary_table = _create_table(tokenizer.vocabulary)
        if tokenizer.accents:
            pair_keys = [ord(pair[0]) * CODE_POINT_COUNT + ord(pair[1]) for pair in tokenizer.accents]
            composed_letters = [*map(ord, tokenizer.accents.values())]
            self._accent_table = _create_table(tf.constant(pair_keys, tf.int64), composed_letters)
        if tokenizer.kind == "wordpiece":
            self._wordpiece_splitter = wordpiece.build_splitter(tokenizer)
        if tokenizer.suffixes:
            self._suffix_table = _create_table(tokenizer.suffixes)
            self._prefix_table = _create_table(tokenizer.prefixes)

    def encode_texts(self, texts: tf.Tensor, may_be_empty: bool) -> tf.Tensor:
        """Return the ids of `texts` as [batch, steps], padded with 0 to at least one step.

        Unless `may_be_empty`, a text with no tokens is encoded as one unknown token.
        """
        tokenizer = self._tokenizer
        normalized = self._fold_case(self._compose_accents(self._remove_invisible(texts)))
        delimited = tf.strings.regex_replace(normalized, f"({tokenizer.pattern})|(?s:.)", b"\\1" + TOKEN_DELIMITER)
        substrings = tf.strings.split(delimited, TOKEN_DELIMITER)
        tokens = tf.ragged.boolean_mask(substrings, substrings.with_values(tf.not_equal(substrings.values, "")))
        if tokenizer.kind == "wordpiece":
            ids = tf.cast(self._wordpiece_splitter.tokenize(tokens).merge_dims(1, 2), tf.int32)
        else:
            ids = tokens.with_values(self.encode_tokens(tokens.values))
        padded_ids = ids.to_tensor()[:, : tokenizer.max_length]
        first_ids = tf.pad(padded_ids[:, :1], [[0, 0], [0, 1]])[:, :1]
        if not may_be_empty:
            first_ids = tf.maximum(first_ids, tokenizer.empty_text_ids)
        return tf.concat([first_ids, padded_ids[:, 1:]], axis=1)

    def encode_step_tokens(self, tokens: tf.Tensor) -> tf.Tensor:
        """Return the ids of `tokens` that the caller split, after the normalisation that their text would have had."""
        if self._tokenizer.kind == "tagged":  # These are normalised later, since their case is a feature.
            return self.encode_tokens(tokens)
        tokens = self._compose_accents(self._remove_invisible(tokens))
        if self._tokenizer.kind == "wordpiece":
            return _look_up_keys(self._vocabulary_table, tokens, UNKNOWN_ID)
        return self.encode_tokens(self._fold_case(tokens))

    def encode_tokens(self, tokens: tf.Tensor) -> tf.Tensor:
        """Return the id of each token, as `Tokenizer.get_token_id` does."""
        tokenizer = self._tokenizer
        flat_tokens = words = tf.reshape(tokens, [-1])
        if tokenizer.kind == "tagged":
            visible = self._remove_invisible(flat_tokens)
            flat_tokens = tf.where(tf.equal(visible, ""), flat_tokens, visible)  # An empty token would be padding.
            words = self._compose_accents(flat_tokens)
        words = self._fold_case(words)
        if tokenizer.suffixes:
            unknown_ids = len(tokenizer.vocabulary) + self._compute_affix_ids(words)
            ids = _look_up_keys(self._vocabulary_table, words, unknown_ids) * SHAPE_COUNT + self._compute_shape_ids(
                flat_tokens
            )
        else:
            ids = _look_up_keys(self._vocabulary_table, words, UNKNOWN_ID)
        return tf.reshape(ids, tf.shape(tokens))

    def _compute_affix_ids(self, words: tf.Tensor) -> tf.Tensor:
        """Return one id for the longest suffix and prefix of each word that are in the tables."""
        lengths = tf.strings.length(words, "UTF8_CHAR")
        zeros = tf.zeros_like(lengths)

        def get_substrings(starts: tf.Tensor, length: int) -> tf.Tensor:
            return tf.strings.substr(words, starts, tf.fill(tf.shape(starts), length), "UTF8_CHAR")

        suffix_ids = prefix_ids = zeros
        for length in range(1, MAX_SUFFIX_LENGTH + 1):
            suffixes = get_substrings(tf.maximum(lengths - length, 0), length)
            suffix_ids = _look_up_keys(self._suffix_table, suffixes, suffix_ids)
        for length in range(1, MAX_PREFIX_LENGTH + 1):
            prefix_ids = _look_up_keys(self._prefix_table, get_substrings(zeros, length), prefix_ids)
        return suffix_ids * len(self._tokenizer.prefixes) + prefix_ids

    def _compute_shape_ids(self, tokens: tf.Tensor) -> tf.Tensor:
        """Return a bit mask of the shape patterns that each token matches."""
        shape_ids = tf.zeros_like(tokens, tf.int32)
        for bit, pattern in enumerate(self._tokenizer.shape_patterns):
            is_match = tf.strings.regex_full_match(tokens, f"(?s:.*)(?:{pattern})(?s:.*)")
            shape_ids += 2**bit * tf.cast(is_match, tf.int32)
        return shape_ids

    def _remove_invisible(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.regex_replace(texts, self._tokenizer.invisible, "") if self._tokenizer.invisible else texts

    def _compose_accents(self, texts: tf.Tensor) -> tf.Tensor:
        """Return `texts` with each letter and its combining marks replaced by the precomposed letter."""
        if not self._tokenizer.accents:
            return texts
        characters = tf.strings.unicode_decode(texts, "UTF-8")
        for _ in range(MAX_ACCENTS):
            code_points, text_indices = tf.cast(characters.values, tf.int64), characters.value_rowids()
            letters = self._accent_table.lookup(code_points * CODE_POINT_COUNT + tf.roll(code_points, -1, 0))
            next_indices = tf.range(tf.size(text_indices, tf.int64)) + 1
            has_next = next_indices < tf.gather(characters.row_limits(), text_indices)
            absorbs_next = (letters >= 0) & has_next
            composed = characters.with_values(tf.where(absorbs_next, letters, characters.values))
            characters = tf.ragged.boolean_mask(composed, composed.with_values(~tf.roll(absorbs_next, 1, 0)))
        return tf.strings.unicode_encode(characters, "UTF-8")

    def _fold_case(self, texts: tf.Tensor) -> tf.Tensor:
        """Return `texts` with invalid UTF-8 replaced, and in lower case if the tokenizer specifies that."""
        characters = tf.strings.unicode_decode(texts, "UTF-8")
        if self._tokenizer.lowercase:
            characters = characters.with_values(
                _look_up_keys(self._lowercase_table, characters.values, characters.values)
            )
        return tf.strings.unicode_encode(characters, "UTF-8")


def _create_table(keys: Any, values: list[int] | None = None) -> tf.lookup.StaticHashTable:
    """Return a table from `keys` to `values`, which default to the keys' indices. An absent key maps to -1."""
    initializer = tf.lookup.KeyValueTensorInitializer(keys, values or [*range(len(keys))])
    return tf.lookup.StaticHashTable(initializer, -1)


def _look_up_keys(table: tf.lookup.StaticHashTable, keys: tf.Tensor, defaults: tf.Tensor | int) -> tf.Tensor:
    """Return the value of each key, or its element of `defaults` if it is absent."""
    values = table.lookup(keys)
    return tf.where(values < 0, defaults, values)
