"""Generates an optimiser's update as one fused pass over the weights. The rules and constants are those of Keras."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from rnnbuild.kernels.codegen.builder import Int, Pointer, Vector, define_function
from rnnbuild.kernels.codegen.elementwise import emit_sqrt, flush_denormals
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary

MOMENTUM = 0.9  # Also Adam's beta_1.
ADAM_BETA_2 = 0.999
RMSPROP_RHO = 0.9
EPSILON = 1e-7


class UpdateArguments[Address, Integer](NamedTuple):
    element_count: Integer  # A multiple of the lane count.
    slot_stride: Integer  # The floats from `weights` to the first moment, to the next moment, and then to the average.
    weights: Address
    gradients: Address
    factors: Address  # A `UpdateFactors`, as float32.


class UpdateFactors(NamedTuple):
    """The scalars that change from step to step, in the order in which the kernel reads them."""

    gradient_scale: float
    learning_rate: float
    decay_factor: float  # Weight decay multiplies the weights by this.
    average_rate: float  # The coefficient of the new weights in their moving average.


class UpdateRule(NamedTuple):
    moment_count: int
    # Maps the gradient, the learning rate and the moments to the amount to subtract and the new moments.
    emit_update: Callable[..., tuple[Vector, ...]]
    compute_bias_correction: Callable[[int], float] = lambda step: (
        1.0
    )  # Maps the step to the learning rate's bias correction.


def _emit_adam_update(gradient: Vector, learning_rate: Vector, mean: Vector, mean_square: Vector) -> tuple[Vector, ...]:
    mean += (gradient - mean) * (1 - MOMENTUM)
    mean_square += (gradient * gradient - mean_square) * (1 - ADAM_BETA_2)
    return mean * learning_rate / (emit_sqrt(mean_square) + EPSILON), mean, mean_square


def _compute_adam_correction(step: int) -> float:
    return (1 - ADAM_BETA_2**step) ** 0.5 / (1 - MOMENTUM**step)


def _emit_sgd_update(gradient: Vector, learning_rate: Vector, velocity: Vector) -> tuple[Vector, ...]:
    velocity = velocity * MOMENTUM + gradient * learning_rate
    return velocity, velocity


def _emit_rmsprop_update(gradient: Vector, learning_rate: Vector, mean_square: Vector) -> tuple[Vector, ...]:
    mean_square += (gradient * gradient - mean_square) * (1 - RMSPROP_RHO)
    return gradient * learning_rate / emit_sqrt(mean_square + EPSILON), mean_square


ADAM_RULE = UpdateRule(2, _emit_adam_update, _compute_adam_correction)
UPDATE_RULES = {
    "adam": ADAM_RULE,
    "adamw": ADAM_RULE,
    "sgd": UpdateRule(1, _emit_sgd_update),
    "rmsprop": UpdateRule(1, _emit_rmsprop_update),
}


@cache
def compile_update_kernel(rule: UpdateRule, has_average: bool, target: CpuTarget) -> JitLibrary:
    """Return a library with the function `update`, which accepts `UpdateArguments`."""
    module = ir.Module()
    lanes = target.lanes
    function, args = define_function(module, "update", UpdateArguments[Pointer, Int])
    gradient_scale, learning_rate, decay_factor, average_rate = (
        (args.factors + index).load_broadcast(lanes) for index in range(len(UpdateFactors._fields))
    )
    with (
        flush_denormals(function.builder, target.triple),
        function.emit_for_loop(0, args.element_count, lanes) as offset,
    ):
        weight_address, *moment_addresses, average_address = (
            args.weights + args.slot_stride * slot + offset for slot in range(rule.moment_count + 2)
        )
        gradient = (args.gradients + offset).load_vector(lanes) * gradient_scale
        moments = [address.load_vector(lanes) for address in moment_addresses]
        delta, *new_moments = rule.emit_update(gradient, learning_rate, *moments)
        new_weight = weight_address.load_vector(lanes) * decay_factor - delta
        weight_address.store_vector(new_weight)
        for address, moment in zip(moment_addresses, new_moments, strict=True):
            address.store_vector(moment)
        if has_average:
            average_address.store_vector(
                average_address.load_vector(lanes) + (new_weight - average_address.load_vector(lanes)) * average_rate
            )
    function.emit_return()
    return JitLibrary(module, target)
