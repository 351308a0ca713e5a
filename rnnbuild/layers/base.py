"""Base classes of the Keras layers that implement the layer configs of a `ModelConfig`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import tensorflow as tf
from pydantic import TypeAdapter

type Shape = Sequence[int | None]


class ConfiguredLayer[Config](keras.layers.Layer):
    """A float32 layer that is built from one layer config, and is serialised with it."""

    config_type: ClassVar[type]

    def __init__(self, config: Config, name: str, **kwargs: Any) -> None:
        super().__init__(name=name, dtype="float32", **kwargs)
        self.config = config
        self.supports_masking = True
        self.built = True

    def get_config(self) -> dict[str, Any]:
        config = TypeAdapter[Config](self.config_type).dump_python(self.config, mode="json")
        return {"config": config, "trainable": self.trainable}

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> Self:
        arguments = stored | {"config": TypeAdapter(cls.config_type).validate_python(stored["config"])}
        return cls(**arguments)


class SequenceInputLayer[Config](ConfiguredLayer[Config]):
    """The first layer of a network. It is called with `[inputs, lengths]`, where `lengths` may be None."""

    def build_mask(self, inputs: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor | None:
        """Return [batch, steps], true at each output step that is not padding, or None if there is no padding."""
        return None if lengths is None else tf.sequence_mask(lengths, tf.shape(inputs)[1])

    def compute_mask(self, inputs: Sequence[Any], previous_mask: Any = None) -> tf.Tensor | None:
        # A functional model recomputes every mask when it runs, so a symbolic call needs none.
        return None if keras.backend.is_keras_tensor(inputs[0]) else self.build_mask(*inputs)
