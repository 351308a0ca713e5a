"""The fused kernels as a differentiable TensorFlow op, with one call for each of the forward and backward passes."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rnnbuild.kernels.codegen.effects import GradientMode
from rnnbuild.kernels.kernel import Kernel, KernelBatch, Tape, get_kernel
from rnnbuild.kernels.runtime import buffers
from rnnbuild.layers.backends.call import RecurrenceCall, RecurrenceResult
from rnnbuild.layers.backends.python_ops import call_gradient_function, call_python, forbid_saving
from rnnbuild.layers.context import get_thread_limit
from rnnbuild.layers.tf_internal import is_recorded
from rnnbuild.utils.arrays import Array

HANDLE_COUNT = 2**24  # A handle is a float32, which represents the integers below this exactly.
CONSTANT_OPERANDS = ("mask", "dropout", "zoneout", "row_indices")  # The optional tensors that have no gradient.

_tapes: dict[int, Tape] = {}
_handle_ids = itertools.count()


def run_fused(call: RecurrenceCall) -> RecurrenceResult:
    forbid_saving()
    if call.row_indices is not None:
        call = _precompute_input_matmul(call)
    sources = [call.inputs, *call.weights]
    if call.initial_state is not None:
        sources.append(call.initial_state)
    if is_recorded([call.inputs]):
        gradient_mode = GradientMode.WEIGHTS_AND_INPUT
    else:
        gradient_mode = GradientMode.WEIGHTS if is_recorded(sources) else GradientMode.NONE
    op = _FusedOp(call, gradient_mode)
    if gradient_mode is GradientMode.NONE and tf.executing_eagerly():
        results, _ = op.run_forward(*sources)
    else:
        results = tf.custom_gradient(op.run_forward)(*sources)
    return RecurrenceResult(results[0], results[1] if call.return_state else None)


def _precompute_input_matmul(call: RecurrenceCall) -> RecurrenceCall:
    """Return `call` with each input row already multiplied by the input kernel.

    A batch of text has far fewer distinct tokens than steps, and that matmul is often most of the work.
    """
    assert call.equations.hoisted_input_matmul
    equations, kernel_index = call.equations.hoisted_input_matmul
    weight_count = len(call.equations.weights)
    tables = tf.matmul(call.inputs, tf.stack(call.weights[kernel_index::weight_count]))
    weights = [weight for index, weight in enumerate(call.weights) if index % weight_count != kernel_index]
    return call._replace(equations=equations, inputs=tables, weights=weights)


def _get_result_shapes(call: RecurrenceCall) -> list[Any]:
    batch_size, step_count = call.stepwise_input.shape[:2]
    width = call.directions * call.equations.output.width
    shapes: list[Any] = [(batch_size, step_count, width) if call.return_sequences else (batch_size, width)]
    if call.return_state:
        shapes.append((call.directions, batch_size, call.equations.state_width))
    return shapes


class _FusedOp:
    """One recurrence. `gradient_mode` covers every gradient that the open gradient tapes can request."""

    def __init__(self, call: RecurrenceCall, gradient_mode: GradientMode) -> None:
        self._call = call
        self._gradient_mode = gradient_mode
        self._thread_count = get_thread_limit()
        self._kernel = self._get_kernel(gradient_mode)
        self._constant_names = [name for name in CONSTANT_OPERANDS if getattr(call, name) is not None]

    def run_forward(self, *sources: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[Any]]]:
        """Return the results and their gradient function. `sources` are the inputs, weights and any initial state."""
        call, is_eager = self._call, tf.executing_eagerly()
        operands = [*sources, *(getattr(call, name) for name in self._constant_names)]

        def run_kernel(*arrays: Array) -> list[Any]:
            outputs, final_state, tape = self._kernel.forward(self._build_batch(arrays), self._thread_count)
            handle = _create_handle(None if self._gradient_mode is GradientMode.NONE else tape)
            if is_eager:
                self._handle = handle  # Eager ops copy their results, so nothing else keeps the handle alive.
            return [handle, outputs, final_state] if call.return_state else [handle, outputs]

        handle, *results = call_python(run_kernel, operands, [(1,), *_get_result_shapes(call)])

        def compute_gradients(*upstream: Any) -> list[Any]:
            return self._run_backward(handle, operands, sources, list(map(tf.convert_to_tensor, upstream)))

        return results, compute_gradients

    def _run_backward(
        self, handle: tf.Tensor, operands: list[tf.Tensor], sources: Sequence[tf.Tensor], upstream: list[tf.Tensor]
    ) -> list[Any]:
        """Return the gradient of each of `sources`, or None where it cannot be requested."""

        def run_kernel(kernel: Kernel, tape: Tape, output_gradient: Any, state_gradient: Any = None) -> list[Array]:
            result = kernel.backward(tape, output_gradient, state_gradient)
            return [
                gradient for gradient in (result.inputs, *result.weights, result.initial_state) if gradient is not None
            ]

        def run_with_stored_tape(handle: Array, *arrays: Array) -> list[Array]:
            return run_kernel(self._kernel, _tapes[int(handle[0])], *arrays)

        def run_with_new_tape(*arrays: Array) -> list[Array]:
            kernel = self._get_kernel(GradientMode.WEIGHTS_AND_INPUT)
            _, _, tape = kernel.forward(self._build_batch(arrays[: len(operands)]), self._thread_count)
            return run_kernel(kernel, tape, *arrays[len(operands) :])

        shapes = [source.shape for source in sources]
        gradients: list[Any] = [None] * len(sources)
        has_input_gradient = self._gradient_mode is GradientMode.WEIGHTS_AND_INPUT
        if not has_input_gradient and not tf.executing_eagerly():
            # A traced function can be differentiated later, by a gradient tape that was not yet open.
            # TensorFlow prunes this op from any graph that does not use its results.
            gradients = call_gradient_function(run_with_new_tape, [*operands, *upstream], shapes)
        if self._gradient_mode is not GradientMode.NONE:
            start = 0 if has_input_gradient else 1
            gradients[start:] = call_gradient_function(
                run_with_stored_tape, [handle, *upstream], shapes[start:], sources
            )
        return gradients

    def _get_kernel(self, gradient_mode: GradientMode) -> Kernel:
        return get_kernel(self._call.equations, self._call.directions, self._call.return_sequences, gradient_mode)

    def _build_batch(self, arrays: Sequence[Array]) -> KernelBatch:
        """Return the kernel's arguments from the values of the operands of `run_forward`."""
        call, weights_end = self._call, 1 + len(self._call.weights)
        inputs, weights, remaining = arrays[0], arrays[1:weights_end], list(arrays[weights_end:])
        initial_state = None if call.initial_state is None else remaining.pop(0)
        constants = dict(zip(self._constant_names, remaining, strict=True))
        mask = constants.get("mask")
        if mask is None:
            mask = np.ones(constants.get("row_indices", inputs).shape[:2], bool)
        return KernelBatch(
            inputs,
            mask,
            weights,
            initial_state=initial_state,
            dropout_masks=constants.get("dropout"),
            zoneout_masks=constants.get("zoneout"),
            input_indices=constants.get("row_indices"),
            last_state_fill=call.last_state_start,
        )


def _create_handle(tape: Tape | None) -> buffers.FloatArray:
    """Return a one-element array that identifies `tape`, which TensorFlow would copy if it were a tensor.

    TensorFlow takes ownership of the array, and frees it when no backward op can need it. That releases the tape.
    """
    handle_id = next(_handle_ids) % HANDLE_COUNT
    handle = buffers.allocate_aligned(1)
    handle[0] = handle_id
    if tape:
        _tapes[handle_id] = tape
        weakref.finalize(handle.base, _tapes.pop, handle_id).atexit = False
    return handle
