"""A thin layer over llvmlite's builder, so that generators read like the code that they generate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args, get_origin

import numpy as np
from llvmlite import ir

FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
POINTER = ir.PointerType()
# Allows fused multiply-add. No other fast-math flag is set, so NaN and infinity keep their IEEE semantics.
FAST_MATH_FLAGS = ("contract",)


@dataclass(frozen=True)
class Int:
    """A 64-bit integer in generated code. Each operator emits an instruction."""

    builder: ir.IRBuilder
    ir: ir.Value

    def _emit_binary(self, instruction: str, other: Int | int) -> Int:
        return Int(self.builder, getattr(self.builder, instruction)(self.ir, to_ir(other)))

    def __add__(self, other: Int | int) -> Int:
        return self._emit_binary("add", other)

    def __sub__(self, other: Int | int) -> Int:
        return self._emit_binary("sub", other)

    def __mul__(self, other: Int | int) -> Int:
        return self._emit_binary("mul", other)

    def __floordiv__(self, other: Int | int) -> Int:
        return self._emit_binary("udiv", other)

    def __lt__(self, other: Int | int) -> ir.Value:
        return self.builder.icmp_signed("<", self.ir, to_ir(other))

    def is_equal(self, other: Int | int) -> ir.Value:
        return self.builder.icmp_signed("==", self.ir, to_ir(other))

    def clamp_max(self, maximum: Int | int) -> Int:
        """Return the smaller of this value and `maximum`."""
        return self.select_if(self < maximum, maximum)

    def select_if(self, condition: ir.Value, otherwise: Int | int) -> Int:
        """Return this value if `condition` is true, and `otherwise` if it is false."""
        return Int(self.builder, self.builder.select(condition, self.ir, to_ir(otherwise)))


@dataclass(frozen=True)
class Vector:
    """A SIMD vector of float32 in generated code. A float operand is broadcast to all lanes."""

    builder: ir.IRBuilder
    ir: ir.Value

    @property
    def lanes(self) -> int:
        return self.ir.type.count

    def coerce_operand(self, operand: Vector | float) -> Vector:
        """Return `operand` as a vector. A float becomes a constant with this vector's lane count."""
        if isinstance(operand, Vector):
            return operand
        return Vector(self.builder, _make_vector_constant(operand, self.lanes))

    def _emit_binary(self, instruction: str, other: Vector | float) -> Vector:
        emit = getattr(self.builder, instruction)
        return Vector(self.builder, emit(self.ir, self.coerce_operand(other).ir, flags=FAST_MATH_FLAGS))

    def __add__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fdiv", other)

    def select_lanes(
        self, comparison: str, threshold: Vector | float, if_true: Vector | float, if_false: Vector | float
    ) -> Vector:
        """Return `if_true` in the lanes where `self <comparison> threshold`, and `if_false` elsewhere and for NaN."""
        mask = self.builder.fcmp_ordered(comparison, self.ir, self.coerce_operand(threshold).ir)
        selected = self.builder.select(mask, self.coerce_operand(if_true).ir, self.coerce_operand(if_false).ir)
        return Vector(self.builder, selected)

    def shuffle_lanes(self, indices: Sequence[int], other: Vector | float = 0.0) -> Vector:
        """Return the lanes at `indices` of the concatenation of this vector and `other`."""
        mask = ir.VectorType(INT32, len(indices))(list(indices))
        return Vector(self.builder, self.builder.shuffle_vector(self.ir, self.coerce_operand(other).ir, mask))

    def pad_lanes(self, lanes: int) -> Vector:
        """Return this vector padded with zeros to `lanes` lanes."""
        return self.shuffle_lanes([min(lane, self.lanes) for lane in range(lanes)])

    def sum_lanes(self) -> Vector:
        """Return the sum of the lanes as a one-lane vector. The lane count must be a power of two."""
        half = self.lanes // 2
        if half == 0:
            return self
        return (self.shuffle_lanes(range(half)) + self.shuffle_lanes(range(half, 2 * half))).sum_lanes()


@dataclass(frozen=True)
class Pointer:
    """An address in generated code. Pointer arithmetic counts floats."""

    builder: ir.IRBuilder
    ir: ir.Value

    def __add__(self, float_count: Int | int) -> Pointer:
        return Pointer(self.builder, self.builder.gep(self.ir, [to_ir(float_count)], source_etype=FLOAT))

    def load_vector(self, lanes: int) -> Vector:
        return Vector(self.builder, self.builder.load(self.ir, align=4, typ=ir.VectorType(FLOAT, lanes)))

    def load_broadcast(self, lanes: int) -> Vector:
        """Return the float at this address in each of `lanes` lanes."""
        return self.load_vector(1).shuffle_lanes([0] * lanes)

    def store_vector(self, vector: Vector) -> None:
        self.builder.store(vector.ir, self.ir, align=4)

    def prefetch_line(self) -> None:
        """Prefetch this address into the L1 cache. The address need not be valid."""
        call_intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.ir, INT32(0), INT32(3), INT32(1))

    def load_int(self, index: Int | int) -> Int:
        """Return element `index` of the int64 array at this address."""
        element = self.builder.gep(self.ir, [to_ir(index)], source_etype=INT64)
        return Int(self.builder, self.builder.load(element, typ=INT64))

    def load_pointer(self, index: int) -> Pointer:
        """Return element `index` of the array of addresses at this address."""
        return Pointer(self.builder, self.builder.inttoptr(self.load_int(index).ir, POINTER))


@dataclass(frozen=True)
class Variable:
    """A mutable Int or Vector in a stack slot, which LLVM promotes to a register."""

    builder: ir.IRBuilder
    slot: ir.Value
    value_type: type[Any]

    def load_value(self) -> Any:
        return self.value_type(self.builder, self.builder.load(self.slot))

    def store_value(self, value: Int | Vector) -> None:
        self.builder.store(value.ir, self.slot)


class FunctionBuilder:
    """Emits the body of one function, which returns void."""

    def __init__(self, module: ir.Module, name: str, function_type: ir.FunctionType) -> None:
        self.ir = ir.Function(module, function_type, name)
        # Without the minimum width, LLVM splits 512-bit vectors in two on processors that prefer narrower ones.
        set.update(self.ir.attributes, ["nounwind", '"min-legal-vector-width"="512"'])
        self.builder = ir.IRBuilder(self.ir.append_basic_block())

    def wrap_arguments(self, value_types: Sequence[type[Int | Pointer]], start: int = 0) -> list[Any]:
        """Return the function's arguments from index `start`, each as an instance of its entry in `value_types`."""
        values = self.ir.args[start:]
        return [value_type(self.builder, value) for value_type, value in zip(value_types, values, strict=True)]

    def make_int(self, value: Int | int) -> Int:
        return Int(self.builder, to_ir(value))

    def make_vector(self, value: float, lanes: int) -> Vector:
        """Return a constant vector with `value` in each of `lanes` lanes."""
        return Vector(self.builder, _make_vector_constant(value, lanes))

    def declare_variable(self, initial_value: Int | Vector) -> Variable:
        with self.builder.goto_block(self.ir.entry_basic_block):
            self.builder.position_at_start(self.ir.entry_basic_block)
            slot = self.builder.alloca(initial_value.ir.type)
        variable = Variable(self.builder, slot, type(initial_value))
        variable.store_value(initial_value)
        return variable

    @contextmanager
    def emit_for_loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        """Emit the `with` block as the body of `for index in range(start, stop, step)`. Yield the index."""
        counter = self.declare_variable(self.make_int(start))
        with self.emit_while_loop(counter, stop) as index:
            yield index
            counter.store_value(index + step)

    @contextmanager
    def emit_while_loop(self, counter: Variable, stop: Int | int) -> Iterator[Int]:
        """Emit the `with` block as the body of `while counter < stop`. Yield the counter, which the body updates."""
        condition_block = self.ir.append_basic_block()
        body_block = self.ir.append_basic_block()
        exit_block = self.ir.append_basic_block()
        self.builder.branch(condition_block)
        self.builder.position_at_end(condition_block)
        index = counter.load_value()
        self.builder.cbranch(index < stop, body_block, exit_block)
        self.builder.position_at_end(body_block)
        yield index
        self.builder.branch(condition_block)
        self.builder.position_at_end(exit_block)

    def iterate_blocks(self, size: int, block_size: int) -> Iterator[tuple[Int | int, int]]:
        """Cover `range(size)` exactly. Yield (start, length) once inside a loop over full blocks, then for the tail."""
        tail_start = size - size % block_size
        if tail_start:
            with self.emit_for_loop(0, tail_start, block_size) as start:
                yield start, block_size
        if tail_start < size:
            yield tail_start, size - tail_start

    def emit_copy(self, source: Pointer, destination: Pointer, float_count: int, lanes: int) -> None:
        for start, length in self.iterate_blocks(float_count, lanes):
            (destination + start).store_vector((source + start).load_vector(length))

    def emit_call(self, callee: ir.Value, *arguments: Int | Pointer | int) -> None:
        self.builder.call(callee, [to_ir(argument) for argument in arguments])

    def emit_return(self) -> None:
        self.builder.ret_void()


def define_function[A](module: ir.Module, name: str, arguments_type: type[A]) -> tuple[FunctionBuilder, A]:
    """Add the function `name` to `module`. Return the builder of its body, and its arguments by name.

    Each native function declares its arguments once, as a named tuple that is generic in the address type and the
    integer type. The generator passes `Arguments[Pointer, Int]` here. Python calls the function with an instance
    that contains plain integers, so both sides refer to the same names, in the same order.
    """
    value_types = get_argument_types(arguments_type)
    function = FunctionBuilder(module, name, make_function_type(*value_types))
    return function, arguments_type(*function.wrap_arguments(value_types))


def get_argument_types(arguments_type: Any) -> list[type[Int | Pointer]]:
    """Return the type of each field of `Arguments[Pointer, Int]`, in order."""
    generic_type = get_origin(arguments_type)
    substitutions = dict(zip(generic_type.__type_params__, get_args(arguments_type), strict=True))
    return [substitutions[annotation] for annotation in generic_type.__annotations__.values()]


def make_function_type(*argument_types: type[Int | Pointer]) -> ir.FunctionType:
    return ir.FunctionType(ir.VoidType(), [INT64 if value_type is Int else POINTER for value_type in argument_types])


def call_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, fnty=function_type), arguments)


def to_ir(value: Int | Pointer | int) -> ir.Value:
    return INT64(value) if isinstance(value, int) else value.ir


def _make_vector_constant(value: float, lanes: int) -> ir.Constant:
    return ir.VectorType(FLOAT, lanes)([float(np.float32(value))] * lanes)
