"""Runs a Keras network. Training validates with it, and exports are verified against it."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from rnnbuild.data.examples import Batch, Examples, Ragged
from rnnbuild.inference.batching import has_shared_patches, split_model_batches
from rnnbuild.inference.engine import BatchChain, BatchResult, BatchRunner, Engine, TokenStepper
from rnnbuild.kernels.runtime.thread_pool import disable_thread_pool
from rnnbuild.layers import Network
from rnnbuild.layers.context import get_thread_limit
from rnnbuild.layers.losses import compute_losses
from rnnbuild.layers.outputs import decode_logits
from rnnbuild.layers.traced import TracedFunction
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import Array

MIN_BATCHES_PER_THREAD = 4  # With fewer, the threads divide each batch instead.


def get_input_spec(network: Network, batch_size: int | None = None, name: str | None = None) -> tf.TensorSpec:
    """Return the spec of the network's padded input."""
    if network.tokens:
        return tf.TensorSpec((batch_size, None), tf.int32, name)
    return tf.TensorSpec((batch_size, None, len(network.config.encoding.features)), tf.float32, name)


def get_batch_spec(network: Network, examples: Examples) -> list[Any]:
    """Return the specs of inputs, lengths, state and any targets. Variable sizes are None, so one trace suffices."""
    targets = examples.targets
    if isinstance(targets, Ragged):
        targets = tf.TensorSpec((None, None, *targets.values.shape[1:]), tf.as_dtype(targets.values.dtype))
    elif targets is not None:
        targets = tf.TensorSpec((None, *targets.shape[1:]), tf.as_dtype(targets.dtype))
    specs = [get_input_spec(network), tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None, network.state_width))]
    return specs if targets is None else [*specs, targets]


def is_padded(examples: Examples) -> bool:
    """Return whether a batch of `examples` can contain padding. If not, the graph needs no masks."""
    return examples.is_contiguous or bool(np.ptp(examples.inputs.lengths)) or not examples.inputs.lengths.all()


class KerasEngine(Engine):
    """Reads the network's current weights at each call, and is the only engine that computes losses."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.head = network.head
        self._functions: dict[tuple[bool, ...], TracedFunction] = {}
        self._tracing_lock = threading.Lock()

    def split_batches(self, examples: Examples) -> list[BatchChain]:
        return split_model_batches(self.network.config, examples)

    def count_workers(self, chain_count: int) -> int:
        thread_count = get_thread_limit()
        return thread_count if chain_count >= MIN_BATCHES_PER_THREAD * thread_count else 1

    def disable_inner_threads(self) -> AbstractContextManager[None]:
        return disable_thread_pool()

    def create_batch_runner(self, examples: Examples) -> BatchRunner:
        network = self.network
        shares_patches = has_shared_patches(network.config, examples)
        function = self._get_function(examples, shares_patches)

        def run_batch(indices: Array, state: Array | None) -> BatchResult:
            if shares_patches:
                inputs, layout = examples.inputs[indices].split_unique_patches(network.config.patch)
                targets: Any = None if examples.targets is None else examples.targets[indices]
            else:
                inputs, layout, targets = examples.get_batch(indices)
            if state is None:
                state = np.zeros((len(indices), network.state_width), np.float32)
            if targets is None:
                outputs, state, *_ = function(inputs, layout, state)
                return BatchResult(outputs, state)
            outputs, state, loss_sum, loss_weight = function(inputs, layout, state, targets)
            return BatchResult(outputs, state, float(loss_sum), float(loss_weight))

        return run_batch

    def create_stepper(self) -> TokenStepper:
        """Return a stepper on LiteRT, which has far less overhead for a single token than TensorFlow."""
        from rnnbuild.inference.litert_stepper import create_litert_stepper

        return create_litert_stepper(self.network.config, self.network.get_named_weights())

    def _get_function(self, examples: Examples, shares_patches: bool) -> TracedFunction:
        """Return the traced function for batches of `examples`, with the current weights."""
        network = self.network
        has_padding = is_padded(examples)
        has_targets = examples.targets is not None

        def run_network(inputs: tf.Tensor, layout: tf.Tensor, state: tf.Tensor, targets: Any = None) -> tuple[Any, ...]:
            """`layout` has each example's length, or with `shares_patches` the indices of its patches."""
            embedded = network.embed_unique_tokens(inputs, layout if has_padding else None)
            encoded = network.run_recurrent_layers(
                embedded._replace(row_indices=layout) if shares_patches else embedded, state
            )
            logits = network.decode(encoded)
            losses, weights = 0.0, 0.0
            if has_targets:
                losses, weights = compute_losses(network, logits, Batch(inputs, layout, targets))
            if network.config.task.target_type is TargetType.TOKEN:
                outputs = -losses
            else:
                outputs = decode_logits(network, logits, encoded.mask)
            return outputs, encoded.state, tf.reduce_sum(losses * weights), tf.reduce_sum(weights)

        key = has_padding, has_targets, shares_patches
        with self._tracing_lock:
            if key not in self._functions:
                input_spec, length_spec, *other_specs = get_batch_spec(network, examples)
                layout_spec = tf.TensorSpec((None, None), tf.int32) if shares_patches else length_spec
                specs = [input_spec, layout_spec, *other_specs]
                self._functions[key] = TracedFunction(run_network, specs, network.weights)
        self._functions[key].refresh_values()
        return self._functions[key]
