"""The embedding layer."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from rnnbuild.data.text.tokenizer import SHAPE_COUNT, UNKNOWN_ID
from rnnbuild.data.text.vocabulary import get_affix_rows, get_vocabulary_affix_ids
from rnnbuild.layers import dropout
from rnnbuild.layers.base import SequenceInputLayer, Shape
from rnnbuild.model.layers import SPELLING_WIDTH, EmbeddingConfig

INITIAL_RANGE = 0.1


@keras.saving.register_keras_serializable("rnnbuild")
class Tokens(SequenceInputLayer[EmbeddingConfig]):
    """Returns each token's embedding. If the tokenizer has affixes, the sum of its affix and shape vectors follows."""

    config_type = EmbeddingConfig

    def __init__(self, config: EmbeddingConfig, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(config, config.name, **kwargs)
        tokenizer = config.tokenizer
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.embedding = self._add_table("embedding", (len(tokenizer.vocabulary), config.size), seed, config.trainable)
        self.spelling = None
        if tokenizer.suffixes:
            self._vocabulary_affix_ids = get_vocabulary_affix_ids(tokenizer)
            self._suffix_rows, self._prefix_rows = get_affix_rows(tokenizer)
            row_count = SHAPE_COUNT + len(tokenizer.suffixes) + len(tokenizer.prefixes)
            self.spelling = self._add_table("spelling", (row_count, SPELLING_WIDTH), seed + 1, trainable=True)

    def build_mask(self, inputs: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
        """Return the mask of `lengths`. Without those, the id 0 is padding."""
        return tf.not_equal(inputs, 0) if lengths is None else super().build_mask(inputs, lengths)

    def call(self, inputs: Sequence[Any], training: bool = False) -> tf.Tensor:
        return self.embed_ids(inputs[0], training)

    def embed_ids(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        word_ids, affix_vectors = ids, []
        if self.spelling is not None:
            word_ids, shape_ids, suffix_ids, prefix_ids = tf.unstack(self.get_table_indices(ids), axis=-1)
            # TensorFlow sums, and broadcasts the gradient, fastest along the first axis.
            suffix_rows = tf.gather(self._suffix_rows.T, suffix_ids, axis=1)
            prefix_rows = tf.gather(self._prefix_rows.T, prefix_ids, axis=1)
            table_rows = tf.concat([shape_ids[None], suffix_rows, prefix_rows], axis=0)
            affix_vectors = [tf.reduce_sum(tf.gather(self.spelling.value, table_rows), axis=0)]
        if training and self.config.token_dropout:
            is_dropped = dropout.sample_bernoulli(self.config.token_dropout, tf.shape(ids), self.seed_generator)
            word_ids = tf.where(is_dropped, UNKNOWN_ID, word_ids)
        return tf.concat([tf.gather(self.embedding.value, word_ids), *affix_vectors], axis=-1)

    def get_table_indices(self, ids: tf.Tensor) -> tf.Tensor:
        """Return `ids` with a new last axis: the word's id and, with affixes, those of its shape, suffix and prefix."""
        if self.spelling is None:
            return ids[..., None]
        word_ids = ids // SHAPE_COUNT
        vocabulary_size, prefix_count = len(self.config.tokenizer.vocabulary), len(self._prefix_rows)
        is_in_vocabulary = word_ids < vocabulary_size
        vocabulary_affix_ids = tf.gather(self._vocabulary_affix_ids, tf.minimum(word_ids, vocabulary_size - 1))
        affix_ids = tf.where(is_in_vocabulary, vocabulary_affix_ids, word_ids - vocabulary_size)
        word_ids = tf.where(is_in_vocabulary, word_ids, UNKNOWN_ID)
        return tf.stack([word_ids, ids % SHAPE_COUNT, affix_ids // prefix_count, affix_ids % prefix_count], axis=-1)

    def compute_output_shape(self, inputs_shape: Sequence[Shape]) -> Shape:
        return *inputs_shape[0], self.config.output_width

    def _add_table(self, name: str, shape: Shape, seed: int, trainable: bool) -> keras.Variable:
        initializer = keras.initializers.RandomUniform(-INITIAL_RANGE, INITIAL_RANGE, seed)
        return self.add_weight(shape, initializer, trainable=trainable, name=name)
