"""A linear-chain conditional random field."""

from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.data.text.bio_tags import FORBIDDEN, build_transition_penalties
from rnnbuild.graph import Cell, Equations, Node, mean
from rnnbuild.graph.cells import trace_cell
from rnnbuild.graph.cells.gates import Gates
from rnnbuild.layers.backends.call import RecurrenceCall
from rnnbuild.layers.backends.dispatch import run_recurrence
from rnnbuild.layers.backends.loops import Tensors, scan_steps
from rnnbuild.layers.base import ConfiguredLayer
from rnnbuild.model.layers import CrfConfig


@keras.saving.register_keras_serializable("rnnbuild")
class Crf(ConfiguredLayer[CrfConfig]):
    """Returns the most probable tag indices for logits of shape [batch, steps, tags].

    `transitions[a, b]` is the logit of tag b after tag a. The last index is the boundary tag, which precedes and
    follows every sequence. Only decoding excludes invalid BIO transitions, so that training accepts invalid labels.
    """

    config_type = CrfConfig

    def __init__(self, config: CrfConfig, **kwargs: Any) -> None:
        super().__init__(config, config.name, **kwargs)
        self._penalties = build_transition_penalties(config.labels)
        self.transitions = self.add_weight(self._penalties.shape, "zeros", name="transitions")

    def call(self, logits: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return self.decode_viterbi(logits, mask)

    def compute_output_spec(self, logits: keras.KerasTensor, mask: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor(logits.shape[:2], "int32")

    def compute_log_likelihood(self, logits: tf.Tensor, tags: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Return the log-likelihood of each sequence's `tags`."""
        boundary = len(self.config.labels)
        width = boundary + 1
        transitions = tf.convert_to_tensor(self.transitions)
        batch_size, step_count = tf.shape(tags)[0], tf.shape(tags)[1]
        mask = tf.sequence_mask(lengths, step_count)
        logits = logits - tf.stop_gradient(tf.reduce_max(logits, axis=2, keepdims=True))

        path = tf.pad(tf.where(mask, tags, boundary), [[0, 0], [1, 1]], constant_values=boundary)
        path_transitions = tf.gather(tf.reshape(transitions, [-1]), path[:, :-1] * width + path[:, 1:])
        transition_mask = tf.sequence_mask(lengths + 1, step_count + 1, tf.float32)
        path_logit = tf.reduce_sum(path_transitions * transition_mask, axis=1)
        path_logit += tf.reduce_sum(logits * tf.one_hot(tf.where(mask, tags, -1), boundary), axis=(1, 2))

        # The forward algorithm is a recurrent cell, so it runs on the fused kernels.
        exp_transitions = tf.exp(transitions)
        call = RecurrenceCall(
            _trace_forward_algorithm(width),
            directions=1,
            return_sequences=True,
            return_state=True,
            inputs=tf.pad(tf.exp(logits), [[0, 0], [0, 0], [0, 1]]),
            weights=[exp_transitions],
            mask=mask,
            initial_state=tf.one_hot(tf.fill((1, batch_size), boundary), width),
        )
        normalizers, final_state = run_recurrence(call)
        assert final_state is not None
        log_normalizer = tf.reduce_sum(tf.math.log(tf.where(mask, normalizers[:, :, 0], 1.0)), axis=1)
        log_end_weight = tf.math.log(tf.reduce_sum(final_state[0] * exp_transitions[:, boundary], axis=1))
        return path_logit - log_normalizer - log_end_weight

    def decode_viterbi(self, logits: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """Return the most probable valid tag indices, as int32 [batch, steps]."""
        boundary = len(self.config.labels)
        transitions = tf.convert_to_tensor(self.transitions) + self._penalties
        batch_size, step_count = tf.shape(logits)[0], tf.shape(logits)[1]
        tag_indices = np.arange(boundary + 1, dtype=np.float32)
        boundary_penalty = np.where(tag_indices == boundary, FORBIDDEN, 0).astype(np.float32)
        sequences = {"logits": tf.pad(logits, [[0, 0], [0, 0], [0, 1]]) + boundary_penalty}
        if mask is not None:
            sequences["mask"] = mask[:, :, None]

        def extend_paths(step: dict[str, tf.Tensor], carry: Tensors) -> tuple[Tensors, tf.Tensor]:
            candidates = carry[0][:, None, :] + tf.transpose(transitions)
            path_logits = tf.reduce_max(candidates, axis=2) + step["logits"]
            path_logits -= tf.reduce_max(path_logits, axis=1, keepdims=True)  # Preserves precision in long sequences.
            backpointers = tf.cast(tf.argmax(candidates, axis=2, output_type=tf.int32), tf.float32)
            if mask is None:
                return [path_logits], backpointers
            return [tf.where(step["mask"], path_logits, carry[0])], tf.where(step["mask"], backpointers, tag_indices)

        def follow_backpointer(step: dict[str, tf.Tensor], carry: Tensors) -> tuple[Tensors, tf.Tensor]:
            one_hot = tf.cast(tf.equal(carry[0], tag_indices), tf.float32)
            return [tf.reduce_sum(step["backpointers"] * one_hot, axis=1, keepdims=True)], carry[0]

        start_logits = tf.zeros((batch_size, 1)) + (FORBIDDEN - boundary_penalty)
        (path_logits,), backpointers = scan_steps(
            extend_paths, sequences, [start_logits], step_count, output_width=boundary + 1
        )
        last_tags = tf.argmax((path_logits + transitions[:, boundary])[:, :boundary], axis=1, output_type=tf.int32)
        last_tags = tf.cast(last_tags, tf.float32)[:, None]
        _, tags = scan_steps(
            follow_backpointer, {"backpointers": backpointers}, [last_tags], step_count, output_width=1, reverse=True
        )
        assert tags is not None
        return tf.minimum(tf.cast(tags[:, :, 0], tf.int32), boundary - 1)


@cache
def _trace_forward_algorithm(width: int) -> Equations:
    """Return a cell whose state is the normalised forward probabilities, and whose output is their normaliser."""

    def run_step(cell: Cell, emissions: Node) -> Node:
        probabilities = cell.state("probabilities")
        unnormalized = cell.project("transitions", probabilities) * emissions
        normalizer = mean(unnormalized) * width
        cell.update(probabilities, unnormalized / normalizer)
        return normalizer

    return trace_cell(run_step, Gates(), width, width)
