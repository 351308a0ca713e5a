"""The recurrent layer: weights, states, masks and Keras's conventions. The back ends do the arithmetic."""

import random
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.errors import RnnbuildError
from rnnbuild.graph import Equations
from rnnbuild.graph.cells import CELLS, check_cell_name, get_gates_type, trace_cell
from rnnbuild.graph.cells.custom import StepFunction
from rnnbuild.graph.equations import Weight
from rnnbuild.graph.nodes import Buffer, Op, sort_topologically
from rnnbuild.layers.backends.call import RecurrenceCall
from rnnbuild.layers.backends.dispatch import run_recurrence
from rnnbuild.layers.base import Shape
from rnnbuild.layers.dropout import sample_bernoulli, sample_dropout_mask
from rnnbuild.layers.from_keras import convert_arguments, convert_weights
from rnnbuild.layers.initializers import create_initializer
from rnnbuild.layers.recurrent_options import RecurrentOptions


def _add_option_properties[T: type](layer_type: T) -> T:
    """Return `layer_type` with a read-only attribute for each option, as Keras's recurrent layers have."""
    for name in RecurrentOptions.model_fields.keys() - vars(layer_type).keys():
        setattr(layer_type, name, property(attrgetter(f"options.{name}")))
    return layer_type


@keras.saving.register_keras_serializable("rnnbuild")
@_add_option_properties
class Recurrent(keras.layers.Layer):
    """Any cell as a Keras layer, on fused kernels where they can run and on TensorFlow ops elsewhere.

    `cell` is a built-in name, a function `(cell, x)` or `"file.py:function"`, and `gates` contains its options. The
    other arguments are those of `RecurrentOptions` and of `keras.layers.Layer`, such as `activity_regularizer`.
    """

    options: RecurrentOptions

    def __init__(
        self,
        cell: str | StepFunction | Equations,
        units: int,
        gates: Mapping[str, Any] | None = None,
        bidirectional: bool = False,
        return_sequences: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"units": units, "bidirectional": bidirectional, "return_sequences": return_sequences}
        options = {name: kwargs.pop(name) for name in RecurrentOptions.model_fields if name in kwargs}
        super().__init__(**kwargs)
        self.options = RecurrentOptions.parse_arguments(options)
        self.cell = check_cell_name(cell) if isinstance(cell, str) else cell
        self.gates = get_gates_type(cell).parse_arguments(gates or {})
        self.directions = 2 if bidirectional else 1
        self.states: list[tf.Variable] | None = None  # Of a stateful layer, in the order of `return_state`.
        self.supports_masking = True
        self.input_spec = keras.InputSpec(ndim=3)
        if self.options.dropout or self.options.recurrent_dropout or self.options.zoneout:
            self.seed_generator = keras.random.SeedGenerator(self.options.seed)

    @property
    def zero_output_for_mask(self) -> bool:
        return self.options.zero_output_for_mask

    @zero_output_for_mask.setter
    def zero_output_for_mask(self, value: bool) -> None:
        """`keras.layers.Bidirectional` sets this on the layers that it wraps."""
        self.options = self.options.model_copy(update={"zero_output_for_mask": value})

    @classmethod
    def from_keras(cls, layer: keras.layers.Layer) -> Self:
        """Return a copy of a built `SimpleRNN`, `GRU`, `LSTM` or `Bidirectional`, with its weights and states."""
        converted = cls(**convert_arguments(layer))
        converted.take_weights(layer)
        if converted.states:
            for state, source in zip(converted.states, layer.states, strict=True):
                state.assign(source.numpy())
        return converted

    def take_weights(self, layer: keras.layers.Layer) -> None:
        """Copy the weights of a built-in Keras layer that has the same cell, gates, units and directions.

        If this layer is not yet built, it is built for the inputs of `layer`.
        """
        source_arguments = Recurrent(**convert_arguments(layer))._get_structural_arguments()
        for name, value in self._get_structural_arguments().items():
            if source_arguments[name] != value:
                raise RnnbuildError(
                    f"{layer.name} has {name} {source_arguments[name]!r}, but this layer has {value!r}."
                )
        weights = convert_weights(layer)
        if not self.built:
            batch_size = layer.states[0].shape[0] if layer.stateful else None
            self.build((batch_size, None, weights[0].shape[0]))
        self._check_weight_shapes(weights, f"{layer.name} has a different cell or input width.")
        super().set_weights(weights)

    def set_weights(self, weights: Sequence[Any]) -> None:
        hint = "For those of a built-in Keras layer, use take_weights." if self.built else "Build or call it first."
        self._check_weight_shapes(weights, hint)
        super().set_weights(weights)

    def build(self, sequences_shape: Shape, initial_state_shape: Any = None) -> None:
        self.equations = self._trace_cell(sequences_shape[-1])
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: self.equations.input_width})
        if self.options.stateful:
            self._create_states(sequences_shape[0])
        seed = self.options.seed
        rng = np.random.default_rng(random.getrandbits(64) if seed is None else seed)
        prefixes = ("forward_", "backward_") if self.options.bidirectional else ("",)
        self.cell_weights = [
            self._add_cell_weight(weight, prefix, rng) for prefix in prefixes for weight in self.equations.weights
        ]

    def reset_state(self) -> None:
        """Set the states of a stateful layer to zeros."""
        for state in self.states or ():
            state.assign(tf.zeros_like(state))

    def reset_states(self) -> None:
        """The other name that Keras's recurrent layers have for `reset_state`."""
        self.reset_state()

    def call(
        self,
        sequences: tf.Tensor,
        initial_state: Any = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
        sequences_mask: tf.Tensor | None = None,  # Keras passes the mask here if `initial_state` is also a tensor.
    ) -> Any:
        options = self.options
        mask = sequences_mask if mask is None else mask
        if mask is not None:
            mask = _standardize_mask(mask, sequences.shape[:2])
        if options.go_backwards:
            sequences = tf.reverse(sequences, [1])
            mask = None if mask is None else tf.reverse(mask, [1])
        if self.states:
            sequences = _check_batch_size(sequences, self.states[0].shape[0])
        call = self.build_call(sequences, mask, training, self.states if initial_state is None else initial_state)
        outputs, final_state = run_recurrence(call, allow_fused=options.fused)

        keeps_zeros = options.zero_output_for_mask or options.bidirectional
        if options.return_sequences and mask is not None and not keeps_zeros:
            outputs = _forward_fill(outputs, mask)
        if final_state is None:
            return outputs
        final_states = self._split_states(final_state)
        for variable, value in zip(self.states or (), final_states, strict=False):
            variable.assign(tf.cast(value, variable.dtype))
        return (outputs, *final_states) if options.return_state else outputs

    def build_call(
        self, sequences: tf.Tensor, mask: tf.Tensor | None = None, training: bool = False, initial_state: Any = None
    ) -> RecurrenceCall:
        """Return the arguments for a back end, with the random masks sampled."""
        options = self.options
        equations = self.equations if training else self.equations.inference_equations
        batch_size, step_count, dtype = tf.shape(sequences)[0], tf.shape(sequences)[1], sequences.dtype
        if training and options.dropout:
            input_shape = (batch_size, 1, equations.input_width)
            sequences *= sample_dropout_mask(options.dropout, input_shape, self.seed_generator, dtype)
        dropout = zoneout = None
        directions = range(self.directions)
        if width := equations.get_buffer_width(Buffer.DROPOUT):
            rate = equations.recurrent_dropout
            masks = [sample_dropout_mask(rate, (batch_size, width), self.seed_generator, dtype) for _ in directions]
            dropout = tf.stack(masks)
        if width := equations.get_buffer_width(Buffer.ZONEOUT):
            shape = (batch_size, step_count, width)
            masks = [sample_bernoulli(equations.zoneout, shape, self.seed_generator) for _ in directions]
            zoneout = tf.cast(tf.stack(masks), dtype)
        return RecurrenceCall(
            equations,
            self.directions,
            return_sequences=options.return_sequences,
            return_state=options.return_state or options.stateful,
            inputs=sequences,
            weights=[tf.convert_to_tensor(weight) for weight in self.cell_weights],
            mask=mask,
            initial_state=None if initial_state is None else self._concatenate_states(initial_state),
            dropout=dropout,
            zoneout=zoneout,
        )

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Any = None) -> Any:
        batch_size, step_count, input_width = sequences_shape
        equations = self.equations if self.built else self._trace_cell(input_width)
        width = self.directions * equations.output.width
        shape = (batch_size, step_count, width) if self.options.return_sequences else (batch_size, width)
        if not self.options.return_state:
            return shape
        return shape, *((batch_size, state.width) for state in equations.states * self.directions)

    def compute_mask(self, sequences: Any, mask: Any) -> Any:
        mask = mask if self.options.return_sequences else None
        if self.options.return_state:
            return [mask] + [None] * (self.directions * len(self.equations.states))
        return mask

    def get_config(self) -> dict[str, Any]:
        """Return the arguments. A custom cell is stored as its traced equations, so loading runs none of its code."""
        cell: Any = self.cell
        if not (isinstance(cell, str) and cell in CELLS):
            if not (self.built or isinstance(cell, Equations)):
                raise RnnbuildError(
                    "A layer with a custom cell can be saved or copied only after it is built. "
                    "Use bidirectional=True instead of keras.layers.Bidirectional, which copies it."
                )
            cell = (self.equations if self.built else cell).to_json()
        gates = self.gates.model_dump(exclude_unset=True)
        return super().get_config() | {"cell": cell, "gates": gates} | self.options.model_dump()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        cell = config["cell"]
        if not isinstance(cell, str):
            cell = Equations.from_json(cell)
        elif cell not in CELLS:
            raise RnnbuildError(f"A stored layer must have a built-in cell or equations, but cell is {cell!r}.")
        return cls(**config | {"cell": cell})

    def _get_structural_arguments(self) -> dict[str, Any]:
        """Return the arguments that determine the meaning of the weights. Traced equations have no cell or gates."""
        arguments: dict[str, Any] = {"units": self.options.units, "bidirectional": self.options.bidirectional}
        if isinstance(self.cell, str):
            arguments |= {"cell": self.cell} | self.gates.model_dump(exclude={"forget_bias"})
        return arguments

    def _check_weight_shapes(self, weights: Sequence[Any], hint: str) -> None:
        shapes = [np.shape(weight) for weight in weights]
        if shapes != [weight.shape for weight in self.weights]:
            expected = ", ".join(f"{weight.name} {tuple(weight.shape)}" for weight in self.weights)
            raise RnnbuildError(
                f"This layer has the weights [{expected}] for its gates ({self.gates}), "
                f"but got the shapes {shapes}. {hint}"
            )

    def _trace_cell(self, input_width: int | None) -> Equations:
        if input_width is None:
            raise RnnbuildError("The last dimension of a recurrent layer's input must be static, but is None.")
        if isinstance(self.cell, Equations):
            return self.cell
        options = self.options
        return trace_cell(self.cell, self.gates, input_width, options.units, options.recurrent_dropout, options.zoneout)

    def _add_cell_weight(self, weight: Weight, prefix: str, rng: np.random.Generator) -> keras.Variable:
        options = self.options
        if weight.rows is None:
            # Other vectors, such as peepholes and gains, have no counterpart in Keras.
            is_bias = weight.name == "bias"
            override, regularizer = (options.bias_initializer, options.bias_regularizer) if is_bias else (None, None)
        elif _is_recurrent_matrix(weight, self.equations):
            override, regularizer = options.recurrent_initializer, options.recurrent_regularizer
        else:
            override, regularizer = options.kernel_initializer, options.kernel_regularizer
        initializer = create_initializer(weight, override, rng)
        return self.add_weight(weight.shape, initializer, regularizer=regularizer, name=prefix + weight.name)

    def _create_states(self, batch_size: int | None) -> None:
        if batch_size is None:
            raise RnnbuildError(
                "stateful=True requires a static batch size, as in keras.Input(batch_shape=...), but it is None."
            )
        # Keras does not track a `tf.Variable`, so the states are not among `weights`, as in its own layers.
        with tf.init_scope():
            self.states = [
                tf.Variable(tf.zeros((batch_size, state.width), self.variable_dtype), trainable=False, name="rnn_state")
                for state in self.equations.states * self.directions
            ]

    def _concatenate_states(self, initial_state: Any) -> tf.Tensor:
        """Return a list of states, in the order of `return_state`, as [directions, batch, state width]."""
        states = [tf.cast(state, self.compute_dtype) for state in tf.nest.flatten(initial_state)]
        widths = [state.shape[-1] for state in states]
        expected_widths = [state.width for state in self.equations.states] * self.directions
        if widths != expected_widths:
            raise RnnbuildError(f"initial_state must be states of widths {expected_widths}, but got {widths}.")
        count = len(self.equations.states)
        return tf.stack([tf.concat(states[start : start + count], -1) for start in range(0, len(states), count)])

    def _split_states(self, final_state: tf.Tensor) -> list[tf.Tensor]:
        """Return the inverse of `_concatenate_states`."""
        return [
            final_state[direction, :, state.offset : state.offset + state.width]
            for direction in range(self.directions)
            for state in self.equations.states
        ]


def _is_recurrent_matrix(weight: Weight, equations: Equations) -> bool:
    """Return whether `weight` multiplies a value that depends on a state."""
    matmuls = [node for node in equations.nodes if node.op is Op.MATMUL and node.name == weight.name]
    return any(node.reads_buffer(Buffer.STATE) for node in sort_topologically(matmuls))


def _check_batch_size(sequences: tf.Tensor, batch_size: int) -> tf.Tensor:
    """Return `sequences`, with a run-time check of `batch_size` if their own is dynamic."""
    if sequences.shape[0] not in (None, batch_size):
        raise RnnbuildError(
            f"This stateful layer was built for the batch size {batch_size}, but got {sequences.shape[0]}."
        )
    return tf.ensure_shape(sequences, (batch_size, None, None))


def _standardize_mask(mask: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Return `mask` as booleans of `shape`. As in Keras, it may have an additional last axis of size 1."""
    mask = tf.cast(mask, tf.bool)
    if not (mask.shape.is_compatible_with(shape) or mask.shape.is_compatible_with([*shape, 1])):
        raise RnnbuildError(f"A mask must be [batch, steps], here {shape}, but has the shape {mask.shape}.")
    return tf.squeeze(mask, 2) if mask.shape.rank == 3 else mask


def _forward_fill(outputs: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return `outputs` with each masked step replaced by the preceding valid step, or by zeros if there is none."""
    valid_indices = tf.argsort(tf.cast(~mask, tf.int32), stable=True)
    valid_counts = tf.cumsum(tf.cast(mask, tf.int32), axis=1)
    source_indices = tf.gather(valid_indices, tf.maximum(valid_counts - 1, 0), batch_dims=1)
    return tf.gather(outputs, source_indices, batch_dims=1) * tf.cast(valid_counts > 0, outputs.dtype)[:, :, None]
