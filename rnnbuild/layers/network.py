"""A `ModelConfig` as a Keras model."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from rnnbuild.errors import RnnbuildError
from rnnbuild.layers.backends.dispatch import run_recurrence
from rnnbuild.layers.crf import Crf
from rnnbuild.layers.dense import Dense
from rnnbuild.layers.dropout import Dropout
from rnnbuild.layers.embedding import Tokens
from rnnbuild.layers.pooling import Pooling
from rnnbuild.layers.preprocessing import ForecastScaling, ForecastWindow, Patching, Scaling, Unscaling, join_patches
from rnnbuild.layers.recurrent import Recurrent
from rnnbuild.layers.token_logits import TokenScores
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.heads import Head, create_head
from rnnbuild.model.layers import (
    CrfConfig,
    DenseConfig,
    EmbeddingConfig,
    ForecastWindowConfig,
    LayerConfig,
    PatchConfig,
    PoolingConfig,
    RecurrentConfig,
    ScalingConfig,
    TokenLogitsConfig,
    UnscalingConfig,
)
from rnnbuild.utils.arrays import Array


class Encoded(NamedTuple):
    hidden: tf.Tensor  # [batch, steps, width], or [batch, width] after pooling.
    mask: tf.Tensor | None  # [batch, steps], false at padding. None if there is no padding.
    forecast_scaling: ForecastScaling | None = None
    state: tf.Tensor | None = None
    row_indices: tf.Tensor | None = None  # See `RecurrenceCall.row_indices`.


@dataclass(frozen=True)
class _Block:
    """A layer with the dropout of its input and its residual connection, if it has those."""

    layer: keras.layers.Layer
    dropout: Dropout | None = None
    shortcut: keras.layers.Dense | None = None
    residual_sum: keras.layers.Add | None = None

    def apply_dropout(self, inputs: tf.Tensor, training: bool) -> tf.Tensor:
        return self.dropout.call(inputs, training) if self.dropout else inputs

    def add_residual(self, outputs: Any, inputs: Any) -> Any:
        if self.residual_sum is None:
            return outputs
        return self.residual_sum([outputs, self.shortcut(inputs) if self.shortcut else inputs])

    def connect_layers(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        """Return the block's symbolic output."""
        return self.add_residual(self.layer(self.dropout(inputs) if self.dropout else inputs), inputs)


class _SymbolicGraph(NamedTuple):
    inputs: keras.KerasTensor
    lengths: keras.KerasTensor
    output: keras.KerasTensor


@keras.saving.register_keras_serializable("rnnbuild")
class Network(keras.Model):
    """Maps token ids or raw rows to logits, or to values in the targets' units.

    It takes `inputs`, `inputs, lengths`, `[inputs, lengths]` or `{"inputs": ..., "lengths": ...}`. Padding follows
    each sequence. Without `lengths`, the id 0 is padding, and a series has none.

    The layers are also connected symbolically, which defines `inputs` and each layer's `output`. `call` computes the
    same function in three stages that training and inference also run separately: `embed`, `run_recurrent_layers`
    and `decode`.

    Keras derives the paths in `model.weights.h5` from class names, from the order of `layers`, and from the public
    attributes whose names sort before "layers". Those must remain `crf`, `feed_forward` and `last_layer`.
    """

    def __init__(self, config: ModelConfig, seed: int = 0, name: str = "network") -> None:
        super().__init__(name=name, dtype="float32")
        self.config = config
        self.tokens: Tokens | None = None
        self.patching: Patching | None = None
        self.recurrent_layers: list[Recurrent] = []
        self.pooling: Pooling | None = None
        self.feed_forward: list[Dense] = []
        self.last_layer: Dense | None = None
        self.token_scores: TokenScores | None = None
        self.unscaling: Unscaling | None = None
        self.crf: Crf | None = None
        self._recurrent_blocks: list[_Block] = []
        self._output_blocks: list[_Block] = []
        self._auxiliary_layers: list[keras.layers.Layer] = []  # So that Keras tracks the other layers of each block.
        self._pools_in_recurrence = False

        seeds = count(seed * 1000 % 2**30, 2)
        seed_generator = keras.random.SeedGenerator(next(seeds))
        for layer_config in config.layers:
            self._add_layer(layer_config, seeds, seed_generator)
        self._graph = self._connect_layers()
        self.built = True

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        """The symbolic inputs and lengths. A model that is built from them also accepts None as the lengths."""
        return [self._graph.inputs, self._graph.lengths]

    @property
    def input(self) -> list[keras.KerasTensor]:
        return self.inputs

    @property
    def input_shape(self) -> list[tuple[int | None, ...]]:
        return [tensor.shape for tensor in self.inputs]

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return [self._graph.output]

    @property
    def output(self) -> keras.KerasTensor:
        return self._graph.output

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        return self._graph.output.shape

    @property
    def state_width(self) -> int:
        """The width of the state that is carried from one window to the next, or 0."""
        return (
            sum(layer.equations.state_width for layer in self.recurrent_layers) if self.config.task.carries_state else 0
        )

    @property
    def head(self) -> Head:
        return create_head(self.config.model, self.config.encoding)

    def set_output_bias(self, bias: Array) -> None:
        self._output_blocks[-1].layer.bias.assign(bias)

    def compute_digest(self) -> str:
        """Return the SHA-256 of all weights, in hexadecimal."""
        return hashlib.sha256(b"".join(weight.tobytes() for weight in self.get_weights())).hexdigest()

    def get_named_weights(self) -> dict[str, Array]:
        """Return the weights by `<layer name>/<weight name>`."""
        return {f"{layer.name}/{weight.name}": weight.numpy() for layer in self.layers for weight in layer.weights}

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, lengths: Any = None, **kwargs: Any) -> Any:
        # Keras passes only the first argument to `compute_mask`, so that argument must contain the lengths.
        return super().__call__(self._standardize_inputs(inputs, lengths), **kwargs)

    def call(self, inputs: Any, lengths: Any = None, training: bool = False, mask: Any = None) -> tf.Tensor:
        inputs, lengths = self._standardize_inputs(inputs, lengths)
        if lengths is None and any(tensor is not None for tensor in tf.nest.flatten(mask)):
            warnings.warn(f"{self.name} ignores the Keras mask of its input. Pass `lengths` instead.", stacklevel=2)
        return self.decode(self.encode(inputs, lengths, training=training), training)

    def compute_mask(self, inputs: Sequence[Any], previous_mask: Any = None) -> tf.Tensor | None:
        """Return the mask of a per-step output, with which Keras excludes padding from losses and metrics."""
        return None if self.pooling else self._input_layer.compute_mask(inputs)

    def encode(
        self, inputs: tf.Tensor, lengths: tf.Tensor | None, state: tf.Tensor | None = None, training: bool = False
    ) -> Encoded:
        """Return the result of `embed` and then `run_recurrent_layers`."""
        return self.run_recurrent_layers(self.embed(inputs, lengths, training), state, training)

    def embed(self, inputs: tf.Tensor, lengths: tf.Tensor | None, training: bool = False) -> Encoded:
        """Return the input of the first recurrent layer."""
        layer, scaling = self._input_layer, None
        mask = layer.build_mask(inputs, lengths)
        if isinstance(layer, Tokens):
            hidden = layer.embed_ids(tf.cast(inputs, tf.int32), training)
        elif isinstance(layer, Scaling):
            hidden = layer.scale_rows(inputs, mask, training)
        else:
            hidden, scaling = layer.scale_window(inputs, lengths)
        if self.patching:
            hidden, mask = join_patches(hidden, mask, self.patching.config)
        return Encoded(hidden, mask, scaling)

    def embed_unique_tokens(self, inputs: tf.Tensor, lengths: tf.Tensor | None) -> Encoded:
        """Return `embed` with one row for each distinct token, which is faster but has no gradient.

        Only `lengths` marks padding.
        """
        if self.tokens is None:
            return self.embed(inputs, lengths)
        ids, row_indices = tf.unique(tf.reshape(inputs, [-1]))
        mask = None if lengths is None else self.tokens.build_mask(inputs, lengths)
        return Encoded(self.tokens.embed_ids(ids[None]), mask, None, None, tf.reshape(row_indices, tf.shape(inputs)))

    def run_recurrent_layers(
        self,
        embedded: Encoded,
        state: tf.Tensor | None = None,
        training: bool = False,
        layer_inputs: list[tf.Tensor] | None = None,
    ) -> Encoded:
        """Return the output of the recurrent layers and any pooling. Append each one's input to `layer_inputs`.

        `state` is [batch, `state_width`], or None for zeros.
        """
        hidden, mask, scaling, _, row_indices = embedded
        carries_state = self.config.task.carries_state
        initial_states = [None] * len(self.recurrent_layers)
        if carries_state and state is not None:
            initial_states = tf.split(
                state[None], [layer.equations.state_width for layer in self.recurrent_layers], axis=2
            )
        final_states = []
        for block, initial_state in zip(self._recurrent_blocks, initial_states, strict=True):
            inputs = block.apply_dropout(hidden, training)
            if layer_inputs is not None:
                layer_inputs.append(inputs)
            call = block.layer.build_call(inputs, mask, training)
            call = call._replace(initial_state=initial_state, return_state=carries_state, row_indices=row_indices)
            if self.pooling and self._pools_in_recurrence and block.layer is self.recurrent_layers[-1]:
                return Encoded(self.pooling.run_in_recurrence(call), mask, scaling, state)
            outputs, final_state = run_recurrence(call)
            final_states.append(final_state)
            hidden, row_indices = block.add_residual(outputs, hidden), None
        if self.pooling:
            hidden = self.pooling.call(hidden, mask)
        return Encoded(hidden, mask, scaling, tf.concat(final_states, axis=2)[0] if carries_state else state)

    def decode(self, encoded: Encoded, training: bool = False, token_ids: tf.Tensor | None = None) -> tf.Tensor:
        """Return the logits or values. With `token_ids`, a language model returns only the logits of those."""
        hidden = encoded.hidden
        for block in self._output_blocks:
            hidden = block.apply_dropout(hidden, training)
            if isinstance(block.layer, TokenScores):
                hidden = block.layer.call(hidden, token_ids)
            else:
                hidden = block.layer.call(hidden)
        return self.unscaling.call(hidden, encoded.forecast_scaling, training) if self.unscaling else hidden

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Export as Keras does. By default, a SavedModel's `serve` accepts each input form of `predict`."""
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name) for tensor in self.inputs]
        if format != "tf_saved_model" or input_signature is not None:
            super().export(filepath, format, verbose, input_signature or [specs], **kwargs)
            return
        # The forms with lengths share one trace of the network. The first form is the `serving_default` signature.
        call_network = tf.function(self.__call__, autograph=False)
        serve = tf.function(lambda batch: call_network(*self._standardize_inputs(batch, None)), autograph=False)
        for batch_spec in (specs, tuple(specs), {spec.name: spec for spec in specs}, specs[0]):
            serve.get_concrete_function(batch_spec)
        archive = keras.export.ExportArchive()
        archive.track(self)
        archive.add_endpoint("serve", serve, **kwargs)
        archive.write_out(filepath, verbose=verbose is None or verbose)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "blueprint": self.config.to_json()}

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> Self:
        return cls(ModelConfig.from_json(stored["blueprint"]), name=stored["name"])

    def _add_layer(self, config: LayerConfig, seeds: Iterator[int], seed_generator: keras.random.SeedGenerator) -> None:
        """Create the Keras layer of `config`. The order in which layers consume `seeds` determines their weights."""
        self._input_layer: Tokens | Scaling | ForecastWindow
        match config:
            case EmbeddingConfig():
                self._input_layer = self.tokens = Tokens(config, next(seeds))
            case ScalingConfig():
                self._input_layer = Scaling(config, seed_generator)
            case ForecastWindowConfig():
                self._input_layer = ForecastWindow(config, self.config.patch)
            case PatchConfig():
                self.patching = Patching(config)
            case RecurrentConfig():
                self._add_recurrent_block(config, seeds, seed_generator)
            case PoolingConfig():
                is_residual = self._recurrent_blocks[-1].residual_sum is not None
                self._pools_in_recurrence = config.kind != "attention" and not is_residual
                self.pooling = Pooling(config) if self._pools_in_recurrence else Pooling(config, next(seeds))
            case DenseConfig():
                dropout = self._add_dropout(config.name, seed_generator)
                layer = _build_dense(Dense, config, next(seeds))
                if config.activation:
                    self.feed_forward.append(layer)
                else:
                    self.last_layer = layer
                self._output_blocks.append(_Block(layer, dropout))
            case TokenLogitsConfig():
                # The input of a linear projection to the embedding's width has already had dropout.
                dropout = None if self.last_layer else self._add_dropout(config.name, seed_generator)
                self.token_scores = TokenScores(config, self.tokens, next(seeds), seed_generator)
                self._output_blocks.append(_Block(self.token_scores, dropout))
            case UnscalingConfig():
                self.unscaling = Unscaling(config)
            case CrfConfig():
                self.crf = Crf(config)

    def _add_recurrent_block(
        self, config: RecurrentConfig, seeds: Iterator[int], seed_generator: keras.random.SeedGenerator
    ) -> None:
        reads_series = not self.recurrent_layers and self.tokens is None
        dropout = None if reads_series else self._add_dropout(config.name, seed_generator)
        layer = Recurrent(
            config.equations,
            config.units,
            bidirectional=config.bidirectional,
            return_sequences=True,
            zero_output_for_mask=True,
            recurrent_dropout=config.equations.recurrent_dropout,
            zoneout=config.equations.zoneout,
            seed=next(seeds),
            name=config.name,
            dtype="float32",
        )
        layer.build((None, None, config.input_width))
        self.recurrent_layers.append(layer)
        shortcut = residual_sum = None
        if config.shortcut_name:
            shortcut_config = DenseConfig(config.shortcut_name, config.input_width, config.output_width)
            shortcut = _build_dense(keras.layers.Dense, shortcut_config, next(seeds), use_bias=False)
            self._auxiliary_layers.append(shortcut)
        if config.residual:
            residual_sum = keras.layers.Add(name=f"{config.name}_residual", dtype="float32")
            self._auxiliary_layers.append(residual_sum)
        self._recurrent_blocks.append(_Block(layer, dropout, shortcut, residual_sum))

    def _add_dropout(self, next_layer_name: str, seed_generator: keras.random.SeedGenerator) -> Dropout | None:
        """Return a new dropout layer, or None if the model has no dropout."""
        if not (rate := self.config.model.dropout):
            return None
        layer = Dropout(rate, seed_generator, name=f"dropout_before_{next_layer_name}", dtype="float32")
        self._auxiliary_layers.append(layer)
        return layer

    def _connect_layers(self) -> _SymbolicGraph:
        """Call each layer on symbolic tensors, which creates no TensorFlow op, and return the graph's endpoints."""
        if self.tokens:
            inputs = keras.Input((None,), dtype="int32", name="inputs")
        else:
            inputs = keras.Input((None, len(self.config.encoding.features)), dtype="float32", name="inputs")
        lengths = keras.Input((), dtype="int32", name="lengths", optional=True)
        hidden, *scaling = keras.tree.flatten(self._input_layer([inputs, lengths]))
        if self.patching:
            hidden = self.patching(hidden)
        for block in self._recurrent_blocks:
            hidden = block.connect_layers(hidden)
        if self.pooling:
            hidden = self.pooling(hidden)
        for block in self._output_blocks:
            hidden = block.connect_layers(hidden)
        if self.unscaling:
            hidden = self.unscaling(hidden, scaling=scaling or None)
        if self.crf:
            self.crf(hidden)  # The model returns logits. The decoded tags are the output of this layer.
        return _SymbolicGraph(inputs, lengths, hidden)

    def _standardize_inputs(self, inputs: Any, lengths: Any) -> list[Any]:
        """Return `[inputs, lengths]` as tensors of the model's dtypes, from any of the accepted forms."""
        if isinstance(inputs, Mapping):
            if "inputs" not in inputs or not inputs.keys() <= {"inputs", "lengths"}:
                raise RnnbuildError(f"Expected the key 'inputs' and optionally 'lengths', but got {list(inputs)}.")
            inputs, lengths = inputs["inputs"], inputs.get("lengths", lengths)
        elif isinstance(inputs, list | tuple) and len(inputs) in (1, 2) and _is_batch(inputs[0], self._graph.inputs):
            inputs, lengths = inputs[0], inputs[1] if len(inputs) == 2 else lengths
        inputs = _convert_input(inputs, self._graph.inputs)
        if lengths is not None:
            lengths = _convert_input(lengths, self._graph.lengths)
            _check_lengths(lengths, inputs.shape)
        return [inputs, lengths]


def _build_dense(layer_type: type, config: DenseConfig, seed: int, use_bias: bool = True) -> Any:
    layer = layer_type(
        config.output_width,
        config.activation,
        use_bias,
        kernel_initializer=keras.initializers.GlorotUniform(seed),
        name=config.name,
        dtype="float32",
    )
    layer.build((None, config.input_width))
    return layer


def _check_lengths(lengths: Any, input_shape: Sequence[int | None]) -> None:
    """Raise an error if `lengths` does not describe a batch of `input_shape`. Values are known only in eager mode."""
    batch_size, step_count = input_shape[0], input_shape[1]
    if None not in (batch_size, lengths.shape[0]) and lengths.shape[0] != batch_size:
        raise RnnbuildError(f"`lengths` must have {batch_size} values, one per example, but has {lengths.shape[0]}.")
    if tf.is_tensor(lengths) and tf.executing_eagerly() and step_count is not None:
        values = lengths.numpy()
        if len(invalid := values[(values < 0) | (values > step_count)]):
            raise RnnbuildError(f"`lengths` must be from 0 to the {step_count} steps, but contains {invalid[0]}.")


def _is_batch(value: Any, expected: keras.KerasTensor) -> bool:
    """Return whether `value` is an array with the rank of `expected`, and therefore not a single example."""
    return hasattr(value, "shape") and len(value.shape) == len(expected.shape)


def _convert_input(value: Any, expected: keras.KerasTensor) -> Any:
    """Return `value` as a tensor with the dtype of `expected`. Raise an error if its shape is incompatible."""
    if not (tf.is_tensor(value) or keras.backend.is_keras_tensor(value)):
        value = tf.convert_to_tensor(value)
    if keras.backend.standardize_dtype(value.dtype) != expected.dtype:
        value = keras.ops.cast(value, expected.dtype)
    if not tf.TensorShape(expected.shape).is_compatible_with(value.shape):
        raise RnnbuildError(f"`{expected.name}` must have the shape {expected.shape}, but has {tuple(value.shape)}.")
    return value
