"""A `ModelConfig` as built-in Keras layers and as PyTorch modules, each with its training step.

They use no masks: all examples of a batch have one length, as with perfect bucketing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

from rnnbuild.model.config import ModelConfig

Step = Callable[[np.ndarray, np.ndarray], float]  # Accepts a batch's inputs and targets, and returns its loss.


def get_cell_variant(config: ModelConfig) -> str | None:
    """Return the cell's option that PyTorch's built-in layers lack, or None."""
    model = config.model
    options = {"custom": ".py:" in model.cell, "dropout": model.recurrent_dropout} | dict(model.gates)
    return next((name for name in ("custom", "dropout", "peephole", "layer_norm") if options.get(name)), None)


def compute_cell_step(
    variant: str, ops: Any, projected_input: Any, h: Any, c: Any, recurrent: Any, vectors: Any, mask: Any
) -> Any:
    """Return the next `h` and `c`, in either library. `projected_input` includes the bias."""
    units = h.shape[1]
    if variant == "custom":
        f = ops.sigmoid(projected_input[:, :units] + h @ recurrent[0])
        return f * h + (1 - f) * ops.tanh(projected_input[:, units:] + (f * h) @ recurrent[1]), c
    gates = ops.reshape(projected_input + (h * mask if variant == "dropout" else h) @ recurrent[0], (-1, 4, units))
    if variant == "layer_norm" and ops is torch:
        gates = torch.nn.functional.layer_norm(gates, (units,)) * vectors[:4] + vectors[4:]
    elif variant == "layer_norm":
        mean, variance = tf.nn.moments(gates, 2, keepdims=True)
        gates = tf.nn.batch_normalization(gates, mean, variance, vectors[4:], vectors[:4], 1e-5)
    i, f, g, o = gates.unbind(1) if ops is torch else tf.unstack(gates, axis=1)
    if variant == "peephole":
        i, f = i + c * vectors[0], f + c * vectors[1]
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o + c * vectors[2] if variant == "peephole" else o) * ops.tanh(c), c


def get_recurrent_shapes(variant: str, units: int) -> list[tuple[int, int]]:
    return [(units, units)] * 2 if variant == "custom" else [(units, 4 * units)]


class KerasCell(keras.layers.Layer):
    def __init__(self, variant: str, units: int) -> None:
        super().__init__()
        self.variant, self.state_size, self.output_size = variant, [units, units], units
        self.recurrent = [self.add_weight(shape, "orthogonal") for shape in get_recurrent_shapes(variant, units)]
        self.vectors = self.add_weight((8, units), "ones", trainable=variant != "custom")
        self.built = True

    def call(self, projected_input: tf.Tensor, states: list[tf.Tensor]) -> Any:
        h, c = compute_cell_step(self.variant, tf, projected_input, *states, self.recurrent, self.vectors, None)
        return h, [h, c]


def build_keras_layers(config: ModelConfig, units: int, sequences: bool) -> list[keras.Layer]:
    model, variant = config.model, get_cell_variant(config)
    if variant in (None, "dropout"):
        layer_type = {"rnn": keras.layers.SimpleRNN, "gru": keras.layers.GRU, "lstm": keras.layers.LSTM}[model.cell]
        layer = layer_type(units, return_sequences=sequences, recurrent_dropout=model.recurrent_dropout or 0)
        return [keras.layers.Bidirectional(layer) if model.bidirectional else layer]
    gates = sum(shape[1] for shape in get_recurrent_shapes(variant, units))
    return [keras.layers.Dense(gates), keras.layers.RNN(KerasCell(variant, units), return_sequences=sequences)]


def build_keras_model(
    config: ModelConfig, recurrent: Callable[..., list[keras.Layer]] = build_keras_layers
) -> keras.Model:
    model, tokenizer, pool, layers = config.model, config.encoding.tokenizer, config.task.pool, keras.layers
    dropout = [layers.Dropout(model.dropout)] if model.dropout else []
    stack = [keras.Input((None, config.input_width))]
    if tokenizer:
        stack = [keras.Input((None,), dtype="int32"), layers.Embedding(len(tokenizer.vocabulary), model.vectors.size)]
        stack += [layers.Dropout(model.dropout)] if dropout else []
    for number, units in enumerate(model.widths, 1):
        stack += recurrent(config, units, pool != "last" or number < model.layer_count)
    stack += {"mean": [layers.GlobalAveragePooling1D()], "max": [layers.GlobalMaxPooling1D()]}.get(pool, [])
    return keras.Sequential([*stack, *dropout, layers.Dense(config.output_width)])


def compute_keras_loss(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    if logits.shape[1:] == targets.shape[1:] and targets.shape[-1] not in (None, 1):
        return tf.reduce_mean(tf.abs(logits - targets))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(targets, tf.int32), logits))


def build_keras_step(config: ModelConfig, xla: bool) -> Step:
    model, adam = build_keras_model(config), keras.optimizers.Adam(global_clipnorm=1.0)
    adam.build(model.trainable_variables)

    @tf.function(jit_compile=xla, autograph=False, reduce_retracing=not xla)
    def train_step(inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = compute_keras_loss(targets, model(inputs, training=True))
        adam.apply([*map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))])
        return loss

    return lambda inputs, targets: float(train_step(inputs, targets))


class TorchCell(torch.nn.Module):
    def __init__(self, variant: str, inputs: int, units: int, dropout: float) -> None:
        super().__init__()
        shapes, self.variant, self.dropout = get_recurrent_shapes(variant, units), variant, dropout
        self.input_projection = torch.nn.Linear(inputs, sum(shape[1] for shape in shapes))
        self.recurrent = torch.nn.ParameterList(torch.nn.init.orthogonal_(torch.empty(shape)) for shape in shapes)
        self.vectors = torch.nn.Parameter(torch.ones(8, units))

    def forward(self, steps: torch.Tensor) -> Any:
        h = c = torch.zeros(steps.shape[1], self.vectors.shape[1])
        mask, recurrent = torch.nn.functional.dropout(h + 1, self.dropout), list(self.recurrent)
        vectors = self.vectors.unbind() if self.variant == "peephole" else self.vectors
        for projected_input in self.input_projection(steps).unbind():
            h, c = compute_cell_step(self.variant, torch, projected_input, h, c, recurrent, vectors, mask)
        return h[None], None


def build_torch_step(config: ModelConfig) -> Step:
    torch.set_flush_denormal(True)  # As TensorFlow and our kernels do.
    model, tokenizer, pool, nn = config.model, config.encoding.tokenizer, config.task.pool, torch.nn
    inputs, units = config.input_width, model.widths[0]
    if variant := get_cell_variant(config):
        recurrent = TorchCell(variant, inputs, units, model.recurrent_dropout or 0)
    else:
        recurrent = getattr(nn, model.cell.upper())(inputs, units, model.layer_count, bidirectional=model.bidirectional)
    dropout = partial(nn.functional.dropout, p=model.dropout or 0)
    embedding = nn.Embedding(len(tokenizer.vocabulary), inputs) if tokenizer else nn.Identity()
    dense = nn.Linear(config.directions * units, config.output_width)
    weights = list(nn.ModuleList([embedding, recurrent, dense]).parameters())
    adam = torch.optim.Adam(weights, fused=True)
    pools = {"last": lambda steps: steps[-1], "mean": lambda steps: steps.mean(0), "max": lambda steps: steps.amax(0)}

    def train_step(inputs: np.ndarray, targets: np.ndarray) -> float:
        adam.zero_grad()
        steps, torch_targets = (
            torch.from_numpy(inputs).transpose(0, 1).contiguous(),
            torch.from_numpy(targets),
        )  # Time first.
        hidden = recurrent(dropout(embedding(steps)) if tokenizer else steps)[0]
        logits = dense(dropout(pools[pool](hidden) if pool else hidden))
        if torch_targets.is_floating_point():
            loss = nn.functional.l1_loss(logits, torch_targets)
        else:
            loss = nn.functional.cross_entropy(
                logits.flatten(0, -2), (torch_targets if pool else torch_targets.T).flatten().long()
            )
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        adam.step()
        return loss.item()

    return train_step


BASELINES: dict[str, Callable[[ModelConfig], Step]] = {
    "Keras": partial(build_keras_step, xla=False),
    "Keras + XLA": partial(build_keras_step, xla=True),
    "PyTorch": build_torch_step,
}
