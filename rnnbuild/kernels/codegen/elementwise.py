"""Emits each elementwise operation as vector instructions, to float32 precision."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from rnnbuild.graph.nodes import Op
from rnnbuild.kernels.codegen.builder import INT32, INT64, Vector, call_intrinsic

# tanh(x) / x as a ratio of polynomials in x squared, with the constant terms first. The fit minimises the relative
# error (1.5e-8) up to TANH_LIMIT, where tanh rounds to 1.
TANH_LIMIT = 8.66
TANH_NUMERATOR = (1.0, 0.134057558, 0.00352497709, 2.10948557e-05, 1.40356722e-08)
TANH_DENOMINATOR = (1.0, 0.467390807, 0.025988728, 0.000333376925, 8.05337759e-07)

EXP_RANGE = (-88.0, 89.0)  # Outside this range the result is zero or infinite.
SIGMOID_LIMIT = 20.0  # Above this the sigmoid is 1 in float32.
LN2_HIGH = 355 / 512  # The leading bits of ln 2, so that multiplying it by an exponent is exact.
# Adding this rounds a float to an integer, and leaves that integer plus the exponent bias in the low mantissa bits.
ROUNDING_BIAS = 1.5 * 2**23 + 127
MANTISSA_BITS = 23

X86_FLUSH_BITS = 0x8040  # FTZ and DAZ in MXCSR.
ARM_FLUSH_BIT = 1 << 24  # FZ in FPCR.


def _emit_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.coerce_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _emit_clamp(x: Vector, minimum: float, maximum: float) -> Vector:
    x = x.select_lanes(">", maximum, maximum, x)
    return x.select_lanes("<", minimum, minimum, x)


def _emit_tanh(x: Vector) -> Vector:
    x = _emit_clamp(x, -TANH_LIMIT, TANH_LIMIT)
    square = x * x
    return x * _emit_polynomial(square, TANH_NUMERATOR) / _emit_polynomial(square, TANH_DENOMINATOR)


def _emit_exp_ratio(x: Vector) -> tuple[Vector, Vector]:
    """Return the numerator and denominator of e^x = 2^exponent e^remainder, with the [3/3] Padé approximant."""
    builder = x.builder
    integer_type = ir.VectorType(INT32, x.lanes)
    biased_exponent = x * math.log2(math.e) + ROUNDING_BIAS
    exponent = biased_exponent - ROUNDING_BIAS
    remainder = x - exponent * LN2_HIGH - exponent * (math.log(2) - LN2_HIGH)
    power_bits = builder.shl(builder.bitcast(biased_exponent.ir, integer_type), integer_type([MANTISSA_BITS] * x.lanes))
    power_of_two = Vector(builder, builder.bitcast(power_bits, x.ir.type))
    square = remainder * remainder
    even_terms = square * (1 / 10) + 1
    odd_factor = square * (1 / 120) + 0.5
    return (even_terms + odd_factor * remainder) * power_of_two, even_terms - odd_factor * remainder


def _emit_exp(x: Vector) -> Vector:
    numerator, denominator = _emit_exp_ratio(_emit_clamp(x, *EXP_RANGE))
    return numerator / denominator


def _emit_sigmoid(x: Vector) -> Vector:
    """Return e^x / (e^x + 1). Computing it from tanh would lose the small values that a cell may divide by."""
    numerator, denominator = _emit_exp_ratio(_emit_clamp(x, EXP_RANGE[0], SIGMOID_LIMIT))
    return numerator / (numerator + denominator)


def _emit_maximum(left: Vector, right: Vector) -> Vector:
    """Return the larger operand in each lane, or NaN if either is NaN."""
    return right.select_lanes("==", right, left.select_lanes("<", right, right, left), right)


def emit_sqrt(x: Vector) -> Vector:
    return Vector(x.builder, call_intrinsic(x.builder, f"llvm.sqrt.v{x.lanes}f32", x.ir.type, x.ir))


ELEMENTWISE_EMITTERS: dict[Op, Callable[..., Vector]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.MAXIMUM: _emit_maximum,
    Op.TANH: _emit_tanh,
    Op.SIGMOID: _emit_sigmoid,
    Op.RELU: lambda x: x.select_lanes("<", 0, 0, x),
    Op.EXP: _emit_exp,
    Op.SQRT: emit_sqrt,
    Op.IF_POSITIVE: lambda condition, value: condition.select_lanes(">", 0, value, 0),
}


@contextmanager
def flush_denormals(builder: ir.IRBuilder, triple: str) -> Iterator[None]:
    """Run the code emitted in the `with` block in flush-to-zero mode, and restore the previous mode after it.

    Vanishing gradients pass through the denormal range, where arithmetic is many times slower.
    """
    if triple.startswith("x86_64"):
        slot = builder.alloca(INT32)
        call_intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        previous_mode = builder.load(slot)
        flush_mode = builder.or_(previous_mode, INT32(X86_FLUSH_BITS))

        def set_mode(mode: ir.Value) -> None:
            builder.store(mode, slot)
            call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    else:
        previous_mode = call_intrinsic(builder, "llvm.aarch64.get.fpcr", INT64)
        flush_mode = builder.or_(previous_mode, INT64(ARM_FLUSH_BIT))

        def set_mode(mode: ir.Value) -> None:
            call_intrinsic(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)

    set_mode(flush_mode)
    yield
    set_mode(previous_mode)
