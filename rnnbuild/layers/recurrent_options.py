"""The arguments of `Recurrent`."""

from collections.abc import Iterator
from typing import Annotated, Any

import keras
from pydantic import AfterValidator, PlainSerializer

from rnnbuild.utils.options import Options, Rate, ValidationIssue, Width

# Each accepts what Keras accepts: a name, an instance, a callable or a serialised object.
_serializer = PlainSerializer(keras.saving.serialize_keras_object)
Initializer = Annotated[Any, AfterValidator(lambda value: keras.initializers.get(value)), _serializer]
Regularizer = Annotated[Any, AfterValidator(lambda value: keras.regularizers.get(value)), _serializer]


class RecurrentOptions(Options):
    """Every argument except the cell, its gates and those of `keras.layers.Layer`."""

    units: Width
    """The width of the state."""
    bidirectional: bool = False
    """Also run backwards, with separate weights, and concatenate both outputs."""
    return_sequences: bool = False
    """Return the output of every step, and not only the last."""
    return_state: bool = False
    """Also return each final state: those of the forward direction, then those of the backward direction."""
    go_backwards: bool = False
    """Process the sequence in reverse, and return the outputs in that order."""
    stateful: bool = False
    """Start each example from the final state of the example with the same index in the previous batch."""
    zero_output_for_mask: bool = False
    """Return zeros at a masked step, and not the previous output. A bidirectional layer always does."""
    dropout: Rate = 0.0
    """Dropout of the input, with one mask for all steps of a sequence."""
    recurrent_dropout: Rate = 0.0
    """Dropout of the state where gates read it, with one mask for all steps of a sequence."""
    zoneout: Rate = 0.0
    """The probability that a unit keeps its previous state at a step."""
    kernel_initializer: Initializer = None
    """For each matrix that is applied to the input alone. By default, each gate is Glorot uniform."""
    recurrent_initializer: Initializer = None
    """For each matrix that is applied to a function of the state. By default, each gate is orthogonal."""
    bias_initializer: Initializer = None
    """For the bias, except gates that the cell starts at a value other than 0, such as the LSTM's `forget_bias`."""
    kernel_regularizer: Regularizer = None
    """For the same matrices as `kernel_initializer`."""
    recurrent_regularizer: Regularizer = None
    """For the same matrices as `recurrent_initializer`."""
    bias_regularizer: Regularizer = None
    """For the bias."""
    fused: bool = True
    """With `False`, use TensorFlow ops even on a CPU. They have second derivatives."""
    seed: int | None = None
    """Determines the initial weights and the random masks."""

    def find_issues(self) -> Iterator[ValidationIssue]:
        if self.bidirectional and self.go_backwards:
            yield ValidationIssue(("go_backwards",), "cannot be combined with bidirectional")
        if self.zero_output_for_mask and not self.return_sequences:
            yield from self.reject_ignored_options("without return_sequences", "zero_output_for_mask")
