"""The output layer of a language model."""

from types import SimpleNamespace
from typing import Any, Self

import keras
import tensorflow as tf

from rnnbuild.layers.base import ConfiguredLayer, Shape
from rnnbuild.layers.dense import apply_affine
from rnnbuild.layers.embedding import INITIAL_RANGE, Tokens
from rnnbuild.model.layers import TokenLogitsConfig


@keras.saving.register_keras_serializable("rnnbuild")
class TokenScores(ConfiguredLayer[TokenLogitsConfig]):
    """Returns a logit for each token, or only for `token_ids`. If `config.tied`, the matrix is that of `tokens`."""

    config_type = TokenLogitsConfig

    def __init__(
        self,
        config: TokenLogitsConfig,
        tokens: Tokens | None = None,
        seed: int = 0,
        seed_generator: keras.random.SeedGenerator | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, config.name, **kwargs)
        self.seed_generator = seed_generator or keras.random.SeedGenerator()  # For the sampled softmax.
        # As a plain attribute, `tokens` would become a sublayer, and its weights would be listed twice.
        self._untracked = SimpleNamespace(tokens=tokens if config.tied else None)
        self.vectors = None
        if not config.tied:
            initializer = keras.initializers.RandomUniform(-INITIAL_RANGE, INITIAL_RANGE, seed)
            self.vectors = self.add_weight((config.output_width, config.input_width), initializer, name="vectors")
        self.bias = self.add_weight((config.output_width,), "zeros", name="bias")

    def call(self, hidden: tf.Tensor, token_ids: tf.Tensor | None = None) -> tf.Tensor:
        vectors = (self._untracked.tokens.embedding if self.vectors is None else self.vectors).value
        bias = self.bias.value
        if token_ids is not None:
            vectors, bias = tf.gather(vectors, token_ids), tf.gather(bias, token_ids)
        return apply_affine(hidden, tf.convert_to_tensor(vectors), tf.convert_to_tensor(bias), transposed=True)

    def compute_output_shape(self, hidden_shape: Shape) -> Shape:
        return *hidden_shape[:-1], self.config.output_width

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"tokens": keras.saving.serialize_keras_object(self._untracked.tokens)}

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> Self:
        return super().from_config(stored | {"tokens": keras.saving.deserialize_keras_object(stored["tokens"])})
