"""Converts the arguments and weights of Keras's built-in recurrent layers to those of `Recurrent`."""

from typing import Any

import keras
import numpy as np

from rnnbuild.errors import RnnbuildError
from rnnbuild.layers.recurrent_options import RecurrentOptions
from rnnbuild.utils.arrays import Array

CELL_NAMES = {keras.layers.SimpleRNN: "rnn", keras.layers.GRU: "gru", keras.layers.LSTM: "lstm"}
# The arguments in which the two directions of a `Bidirectional` may differ.
DIRECTION_SPECIFIC = ("go_backwards", "seed", "kernel_initializer", "recurrent_initializer", "bias_initializer")


def convert_arguments(layer: keras.layers.Layer) -> dict[str, Any]:
    """Return the arguments of a `Recurrent` with the same outputs as `layer`. Raise an error if none exists."""
    if isinstance(layer, keras.layers.Bidirectional):
        return _convert_bidirectional_arguments(layer)
    if type(layer) not in CELL_NAMES:
        raise RnnbuildError(f"Expected a SimpleRNN, GRU, LSTM or Bidirectional, but got {type(layer).__name__}.")

    config = layer.get_config()
    for name in config:
        if name.endswith("_constraint"):
            _require_option(layer, name, None)
    if layer.zero_output_for_mask and not layer.return_sequences:
        raise RnnbuildError(f"Cannot convert {layer.name}: zero_output_for_mask requires return_sequences.")
    arguments = {name: config[name] for name in RecurrentOptions.model_fields if name in config}
    # The objects, since the serialised form of an unregistered custom class cannot be restored.
    arguments |= {name: getattr(layer, name) for name in config if name.endswith(("_initializer", "_regularizer"))}
    return arguments | {
        "cell": CELL_NAMES[type(layer)],
        "gates": _convert_gates(layer),
        "zero_output_for_mask": layer.zero_output_for_mask,
        "trainable": layer.trainable,
        "dtype": layer.dtype_policy.name,
    }


def convert_weights(layer: keras.layers.Layer) -> list[Array]:
    """Return the weights of `layer` in the order and layout of `Recurrent`."""
    if not layer.built:
        raise RnnbuildError(f"{layer.name} has no weights yet: build or call it first.")
    if isinstance(layer, keras.layers.Bidirectional):
        return convert_weights(layer.forward_layer) + convert_weights(layer.backward_layer)
    kernel, recurrent_kernel, *biases = layer.get_weights()
    if not isinstance(layer, keras.layers.GRU):
        return [kernel, recurrent_kernel, *biases]
    candidate_start = 2 * layer.units
    if not layer.reset_after:
        return [kernel, *np.split(recurrent_kernel, [candidate_start], axis=1), *biases]
    if not biases:
        return [kernel, recurrent_kernel]
    # In Keras, the update and reset gates have two biases each, of which only the sum affects the output.
    input_bias, recurrent_bias = biases[0]
    gate_bias = (input_bias + recurrent_bias)[:candidate_start]
    bias = np.concatenate([gate_bias, input_bias[candidate_start:], recurrent_bias[candidate_start:]])
    return [kernel, recurrent_kernel, bias]


def _convert_bidirectional_arguments(layer: keras.layers.Bidirectional) -> dict[str, Any]:
    _require_option(layer, "merge_mode", "concat")
    forward, backward = convert_arguments(layer.forward_layer), convert_arguments(layer.backward_layer)
    if forward["go_backwards"] or not backward["go_backwards"]:
        raise RnnbuildError(f"Cannot convert {layer.name}: only its backward layer may have go_backwards=True.")
    serialize = keras.saving.serialize_keras_object
    for name in forward:
        if name not in DIRECTION_SPECIFIC and serialize(forward[name]) != serialize(backward.get(name)):
            raise RnnbuildError(f"Cannot convert {layer.name}: its two directions differ in {name}.")
    return forward | {"bidirectional": True, "trainable": layer.trainable}


def _convert_gates(layer: keras.layers.Layer) -> dict[str, Any]:
    gates = {"bias": layer.use_bias}
    if isinstance(layer, keras.layers.SimpleRNN):
        return gates | {"activation": _require_option(layer, "activation", "tanh", "relu")}
    _require_option(layer, "activation", "tanh")
    _require_option(layer, "recurrent_activation", "sigmoid")
    if isinstance(layer, keras.layers.GRU):
        gates["reset"] = "after" if layer.reset_after else "before"
        if layer.reset_after and layer.use_bias and layer.bias_regularizer is not None:
            raise RnnbuildError(
                f"Cannot convert {layer.name}: with reset_after, a gate's two biases are merged, "
                "so bias_regularizer would compute a different penalty."
            )
    elif layer.use_bias and not layer.unit_forget_bias:
        gates["forget_bias"] = 0.0
    return gates


def _require_option(layer: keras.layers.Layer, name: str, *allowed_values: Any) -> Any:
    """Return the option `name` of `layer`. Raise an error unless it is one of `allowed_values`."""
    value = layer.get_config()[name]
    if value not in allowed_values:
        choices = " or ".join(map(repr, allowed_values))
        raise RnnbuildError(f"Cannot convert {layer.name}: {name} must be {choices}, but is {value!r}.")
    return value
