"""The arguments and results of a recurrence, which are the same for both back ends."""

from typing import NamedTuple

import tensorflow as tf

from rnnbuild.graph import Equations


class RecurrenceCall(NamedTuple):
    equations: Equations
    directions: int
    return_sequences: bool  # Whether to return the output of every step, and not only the last.
    return_state: bool
    inputs: tf.Tensor  # [batch, steps, input width]
    weights: list[tf.Tensor]  # Those of the forward direction, then those of the backward direction.
    mask: tf.Tensor | None  # [batch, steps]
    initial_state: tf.Tensor | None  # [directions, batch, state width]
    dropout: tf.Tensor | None = None  # [directions, batch, width]
    zoneout: tf.Tensor | None = None  # [directions, batch, steps, width]
    # [batch, steps]. If set, `inputs` is [1, rows, input width] and has no gradient, and each step reads one row.
    row_indices: tf.Tensor | None = None
    # The initial value of the last state if `initial_state` is None. If it is not 0, no matmul may read that state.
    last_state_start: float = 0.0

    @property
    def stepwise_input(self) -> tf.Tensor:
        """The input whose first two axes are [batch, steps]."""
        return self.inputs if self.row_indices is None else self.row_indices


class RecurrenceResult(NamedTuple):
    outputs: tf.Tensor  # The directions are concatenated. Masked steps contain zeros.
    final_state: tf.Tensor | None  # [directions, batch, state width]
