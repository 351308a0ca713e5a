"""Dispatches a recurrence to the back end that can run it."""

import tensorflow as tf

from rnnbuild.layers.backends.call import RecurrenceCall, RecurrenceResult
from rnnbuild.layers.backends.fused import run_fused
from rnnbuild.layers.backends.tf_ops import run_portable
from rnnbuild.layers.context import Backend, select_backend


def run_recurrence(call: RecurrenceCall, allow_fused: bool = True) -> RecurrenceResult:
    is_fused = (
        allow_fused
        and call.inputs.dtype == tf.float32
        and select_backend([call.inputs, *call.weights]) is Backend.FUSED
    )
    if call.row_indices is not None and not (is_fused and call.equations.hoisted_input_matmul):
        call = call._replace(inputs=tf.gather(call.inputs[0], call.row_indices), row_indices=None)
    return run_fused(call) if is_fused else run_portable(call)
