"""Renders elementwise operations as C expressions, in float or in fixed point."""

import math
from typing import NamedTuple

from rnnbuild.compiler.backends.c.literals import format_float
from rnnbuild.compiler.fixed_point import MAX_INT16
from rnnbuild.compiler.ir import Program
from rnnbuild.graph.nodes import Node, Op

ADDITIVE, MULTIPLICATIVE, PRIMARY = range(3)  # Operator precedences.
OPERATORS = {
    Op.ADD: ("+", ADDITIVE),
    Op.SUBTRACT: ("-", ADDITIVE),
    Op.MULTIPLY: ("*", MULTIPLICATIVE),
    Op.DIVIDE: ("/", MULTIPLICATIVE),
}
SOFT_FLOAT_KERNELS = {
    Op.ADD: "add_soft_float",
    Op.SUBTRACT: "subtract_soft_float",
    Op.MULTIPLY: "multiply_soft_float",
    Op.DIVIDE: "divide_soft_float",
    Op.SQRT: "apply_soft_float_sqrt",
    Op.RELU: "apply_relu",
}
MAX_ACCUMULATOR = 2**30  # The largest magnitude between a load and a store.
MAX_SHIFT = 30
MIN_INT16 = -(2**15)
# The formats of the arguments of the kernels in include/fixed.
TANH_FRAC_BITS, SIGMOID_FRAC_BITS, EXP_FRAC_BITS = 12, 11, 10


class Expression(NamedTuple):
    text: str
    precedence: int = PRIMARY
    is_scalar: bool = False  # Whether it is a number that has not been broadcast to a vector.
    # In fixed point only. With known bounds, most values need no saturation.
    frac_bits: int = 0
    low: int = 0
    high: int = 0
    is_soft_float: bool = False  # Then it has its own exponent, and no bounds.

    @property
    def max_magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def fits_int16(self) -> bool:
        """Whether the product of two such values fits in an accumulator."""
        return self.max_magnitude <= -MIN_INT16

    @property
    def vector(self) -> str:
        """The text, as an expression of type `vector_t`."""
        return f"to_vector({self.text})" if self.is_scalar else self.text


def apply_operator(op: Op, left: Expression, right: Expression) -> Expression:
    """Return `left op right`, with only the necessary parentheses."""
    symbol, precedence = OPERATORS[op]
    left_text = left.text if left.precedence >= precedence else f"({left.text})"
    right_text = right.text if right.precedence > precedence else f"({right.text})"
    return Expression(f"{left_text} {symbol} {right_text}", precedence, left.is_scalar and right.is_scalar)


class FloatArithmetic:
    def make_constant(self, node: Node) -> Expression:
        return Expression(format_float(node.value), is_scalar=True)

    def wrap_load(self, text: str, node: Node, term_count: int = 1) -> Expression:
        """Return the expression `text`, which loads `node` or sums `term_count` of its elements."""
        return Expression(text)

    def apply_op(self, node: Node, args: list[Expression]) -> Expression:
        if node.op in OPERATORS:
            return apply_operator(node.op, *args)
        return Expression(f"apply_{node.op}({args[0].vector})")

    def to_storage_format(self, value: Expression, node: Node) -> Expression:
        return value


class FixedPointArithmetic:
    """Values have 16 bits in memory and 32 in between, so that a sum of products is rounded once."""

    def __init__(self, program: Program) -> None:
        self._frac_bits = program.frac_bits
        self._floating_nodes = program.floating_nodes

    def make_constant(self, node: Node) -> Expression:
        frac_bits = self._frac_bits[node]
        return _make_literal(max(min(round(node.value * 2.0**frac_bits), MAX_INT16), -MAX_INT16), frac_bits)

    def wrap_load(self, text: str, node: Node, term_count: int = 1) -> Expression:
        low = 0 if node.op in (Op.SIGMOID, Op.RELU) else MIN_INT16 * term_count
        return Expression(text, frac_bits=self._frac_bits[node], low=low, high=MAX_INT16 * term_count)

    def apply_op(self, node: Node, args: list[Expression]) -> Expression:
        if node in self._floating_nodes:
            return self._apply_soft_float_op(node, args)
        args = [self._to_fixed_point(value, arg) for value, arg in zip(args, node.args, strict=True)]
        match node.op:
            case Op.ADD | Op.SUBTRACT:
                return _add_fixed_point(node.op, *args)
            case Op.MULTIPLY:
                left, right = (
                    value if value.fits_int16 else self.to_storage_format(value, arg)
                    for value, arg in zip(args, node.args, strict=True)
                )
                return _multiply_fixed_point(left, right)
            case Op.RELU:
                return _call_kernel("apply_relu", args, args[0].frac_bits, 0, max(args[0].high, 0))
            case Op.TANH:
                return _call_kernel("apply_tanh", [_to_int16(args[0], TANH_FRAC_BITS)], 15, -MAX_INT16, MAX_INT16)
            case Op.SIGMOID:
                return _call_kernel("apply_sigmoid", [_to_int16(args[0], SIGMOID_FRAC_BITS)], 15, 0, MAX_INT16)
        assert node.op is Op.EXP
        frac_bits = self._frac_bits[node]
        exp_args = [_to_int16(args[0], EXP_FRAC_BITS), _make_literal(frac_bits, 0)]
        return _call_kernel("apply_exp", exp_args, frac_bits, 0, MAX_INT16)

    def to_storage_format(self, value: Expression, node: Node) -> Expression:
        """Return `value` in 16 bits, with the fractional bits of `node`."""
        frac_bits = self._frac_bits[node]
        if value.is_soft_float:
            text = f"to_fixed_point({value.text}, {frac_bits})"
            return Expression(text, frac_bits=frac_bits, low=MIN_INT16, high=MAX_INT16)
        return _to_int16(value, frac_bits)

    def _to_fixed_point(self, value: Expression, node: Node) -> Expression:
        return self.to_storage_format(value, node) if value.is_soft_float else value

    def _apply_soft_float_op(self, node: Node, args: list[Expression]) -> Expression:
        if node.op is Op.EXP:
            exponent = _to_int16(self._to_fixed_point(args[0], node.args[0]), EXP_FRAC_BITS)
            text = f"apply_soft_float_exp({exponent.vector})"
        elif node.op is Op.MULTIPLY and all(a.fits_int16 and not a.is_soft_float and not a.is_scalar for a in args):
            text = _format_soft_float(_multiply_fixed_point(*args), node)  # The product is exact in 32 bits.
        else:
            operands = map(_format_soft_float, args, node.args, strict=True)
            text = f"{SOFT_FLOAT_KERNELS[node.op]}({', '.join(operands)})"
        return Expression(text, is_soft_float=True)


def _add_fixed_point(op: Op, left: Expression, right: Expression) -> Expression:
    """Return the sum or the difference, with as many fractional bits as fit in an accumulator."""
    frac_bits = max(left.frac_bits, right.frac_bits)
    while sum(math.ldexp(arg.max_magnitude, frac_bits - arg.frac_bits) for arg in (left, right)) > MAX_ACCUMULATOR:
        frac_bits -= 1
    left, right = _rescale_fixed_point(left, frac_bits), _rescale_fixed_point(right, frac_bits)
    if op is Op.ADD:
        low, high = left.low + right.low, left.high + right.high
    else:
        low, high = left.low - right.high, left.high - right.low
    return apply_operator(op, left, right)._replace(frac_bits=frac_bits, low=low, high=high)


def _multiply_fixed_point(left: Expression, right: Expression) -> Expression:
    bounds = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
    product = apply_operator(Op.MULTIPLY, left, right)
    return product._replace(frac_bits=left.frac_bits + right.frac_bits, low=min(bounds), high=max(bounds))


def _format_soft_float(value: Expression, node: Node) -> str:
    if node.op is Op.CONSTANT:  # An epsilon may be too small for any fixed-point format.
        mantissa, exponent = math.frexp(node.value)
        value = _make_literal(round(math.ldexp(mantissa, 15)), 15 - exponent)
    return value.text if value.is_soft_float else f"to_soft_float({value.vector}, to_vector({value.frac_bits}))"


def _make_literal(integer: int, frac_bits: int) -> Expression:
    return Expression(str(integer), is_scalar=True, frac_bits=frac_bits, low=integer, high=integer)


def _call_kernel(name: str, args: list[Expression], frac_bits: int, low: int, high: int) -> Expression:
    return Expression(f"{name}({', '.join(arg.vector for arg in args)})", frac_bits=frac_bits, low=low, high=high)


def _rescale_fixed_point(value: Expression, frac_bits: int) -> Expression:
    """Return `value` shifted to `frac_bits` fractional bits. The caller must ensure that the result fits in int32."""
    left_shift = frac_bits - value.frac_bits
    if left_shift == 0:
        return value
    if value.low == value.high:
        return _make_literal(round(math.ldexp(value.low, left_shift)), frac_bits)
    low, high = (math.floor(math.ldexp(bound, left_shift) + 0.5) for bound in (value.low, value.high))
    if left_shift < 0:
        shifted = Expression(f"shift_right({value.vector}, {min(-left_shift, MAX_SHIFT)})")
    else:
        shifted = apply_operator(Op.MULTIPLY, value, _make_literal(2**left_shift, 0))
    return shifted._replace(frac_bits=frac_bits, low=low, high=high)


def _to_int16(value: Expression, frac_bits: int) -> Expression:
    """Return `value` with `frac_bits` fractional bits, saturated to 16 bits."""
    if frac_bits > value.frac_bits:  # A left shift of 15 bits already saturates every value but zero.
        value = _saturate_int16(value)._replace(frac_bits=max(value.frac_bits, frac_bits - 15))
    return _saturate_int16(_rescale_fixed_point(value, frac_bits))


def _saturate_int16(value: Expression) -> Expression:
    if value.low >= MIN_INT16 and value.high <= MAX_INT16:
        return value
    low, high = max(value.low, MIN_INT16), min(value.high, MAX_INT16)
    return _call_kernel("saturate_int16", [value], value.frac_bits, low, high)
