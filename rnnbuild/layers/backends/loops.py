"""The loop over steps in TensorFlow ops."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

type Tensors = list[tf.Tensor]
# Maps one step of each sequence and the carry to the new carry and the step's output.
type StepFunction = Callable[[dict[Any, tf.Tensor], Tensors], tuple[Tensors, tf.Tensor]]


def scan_steps(
    run_step: StepFunction,
    sequences: dict[Any, tf.Tensor],
    initial_carry: Tensors,
    step_count: tf.Tensor,
    output_width: int | None,
    reverse: bool = False,
) -> tuple[Tensors, tf.Tensor | None]:
    """Return the final carry and, unless `output_width` is None, all outputs. `sequences` are [batch, steps, width]."""
    arrays = {
        key: tf.TensorArray(sequence.dtype, step_count).unstack(tf.transpose(sequence, (1, 0, 2)))
        for key, sequence in sequences.items()
    }

    def run_iteration(iteration: tf.Tensor, carry: Tensors, outputs: list[Any]) -> tuple[Any, ...]:
        index = step_count - 1 - iteration if reverse else iteration
        new_carry, output = run_step({key: array.read(index) for key, array in arrays.items()}, carry)
        new_carry = [tf.ensure_shape(new, old.shape) for new, old in zip(new_carry, carry, strict=True)]
        return iteration + 1, new_carry, [array.write(index, output) for array in outputs]

    outputs = []
    if output_width:  # An empty array has no element shape to stack, so it starts with one element of zeros.
        zeros = tf.zeros((tf.shape(initial_carry[0])[0], output_width), initial_carry[0].dtype)
        outputs = [tf.TensorArray(zeros.dtype, tf.maximum(step_count, 1)).write(0, zeros)]
    _, final_carry, outputs = tf.while_loop(
        lambda iteration, *_: iteration < step_count,
        run_iteration,
        (0, initial_carry, outputs),
        maximum_iterations=step_count,
    )
    return final_carry, tf.transpose(outputs[0].stack()[:step_count], (1, 0, 2)) if outputs else None
