"""A thin layer over the TFLite flatbuffer schema, in which graphs are built by arithmetic on tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from rnnbuild.utils.arrays import Array

DYNAMIC = -1  # The size of a dimension that is known only at run time.
SCHEMA_VERSION = 3
BUFFER_ALIGNMENT = 16
MAX_DEPRECATED_CODE = 127  # The one-byte field `deprecated_builtin_code` has this value for all later operators.
OPTIONS_NAMES = {"SUM": "Reducer", "REDUCE_MAX": "Reducer"}  # Other operators' option tables are named after them.
OPERATORS_WITH_REQUIRED_OPTIONS = ("ADD", "SUB", "MUL", "DIV", "FULLY_CONNECTED")

type Shape = Sequence[int]


class Quantization(NamedTuple):
    """The real value of an element is `scale * (element - zero_point)`."""

    scale: float
    zero_point: int = 0


@dataclass(eq=False)
class Tensor:
    """A tensor of `graph`. Each method adds an operator to that graph, and returns its result."""

    graph: Subgraph
    index: int
    shape: tuple[int, ...]
    dtype: Any
    frac_bits: int | None = None  # The Q format of an int16 tensor.

    def __add__(self, other: Any) -> Tensor:
        return self.apply_binary("ADD", other)

    def __sub__(self, other: Any) -> Tensor:
        if not isinstance(other, Tensor):
            return self + -other
        if self.dtype is np.int32:  # So that TFLite Micro needs no int32 SUB kernel.
            return self + other * -1
        return self.apply_binary("SUB", other)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply_binary("MUL", other)

    def apply_unary(self, operator: str, dtype: Any = None, frac_bits: int | None = None, **options: Any) -> Tensor:
        """Return the result of an operator that preserves the shape."""
        return self.graph.add_operator(operator, [self], self.shape, dtype, frac_bits, **options)

    def apply_binary(
        self, operator: str, other: Any, dtype: Any = None, frac_bits: int | None = None, **options: Any
    ) -> Tensor:
        """Return the result of an elementwise operator, with broadcasting. `other` is a tensor or a constant."""
        if not isinstance(other, Tensor):
            other = self.graph.add_constant(np.atleast_1d(np.asarray(other, self.dtype)))
        shape = _broadcast_shapes(self.shape, other.shape)
        return self.graph.add_operator(operator, [self, other], shape, dtype, frac_bits, **options)

    def compare(self, operator: str, other: Any) -> Tensor:
        """Return the boolean result of a comparison operator."""
        return self.apply_binary(operator, other, np.bool_)

    def cast(self, dtype: Any) -> Tensor:
        return self.apply_unary("CAST", dtype)

    def reshape(self, *shape: int) -> Tensor:
        return self.graph.add_operator("RESHAPE", [self, shape], shape, frac_bits=self.frac_bits)

    def transpose(self) -> Tensor:
        return self.graph.add_operator("TRANSPOSE", [self, [1, 0]], self.shape[::-1])

    def slice_columns(self, offset: int, count: int) -> Tensor:
        """Return `count` elements of the last axis, from `offset`."""
        if count == self.shape[-1]:
            return self
        shape = (*self.shape[:-1], count)
        start = [0] * (len(shape) - 1) + [offset]
        return self.graph.add_operator("SLICE", [self, start, shape], shape, frac_bits=self.frac_bits)

    def gather(self, indices: Tensor | Array, axis: int = 0, quantization: Quantization | None = None) -> Tensor:
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.graph.add_operator("GATHER", [self, indices], shape, quantization=quantization, axis=axis)

    def reduce(self, operator: str, axis: int = -1) -> Tensor:
        """Return the reduction of `axis`, which keeps a size of 1."""
        shape = list(self.shape)
        shape[axis] = 1
        return self.graph.add_operator(operator, [self, [axis % len(shape)]], shape, keepDims=True)

    def argmax(self) -> Tensor:
        """Return the int32 index of the maximum along the last axis, without that axis."""
        inputs = [self, [len(self.shape) - 1]]
        return self.graph.add_operator("ARG_MAX", inputs, self.shape[:-1], np.int32, outputType=schema.TensorType.INT32)

    def select(self, if_true: Tensor, if_false: Tensor) -> Tensor:
        """Return `if_true` where this boolean tensor is true, and `if_false` elsewhere."""
        return self.graph.add_operator("SELECT_V2", [self, if_true, if_false], if_true.shape, if_true.dtype)


class Subgraph:
    """A subgraph that is appended to `model`."""

    def __init__(self, model: TfliteModel, name: str) -> None:
        self.model = model
        self.index = len(model.root.subgraphs)
        self._table = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name)
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        model.root.subgraphs.append(self._table)

    def add_input(self, shape: Shape, dtype: Any) -> Tensor:
        tensor = self._add_tensor(shape, dtype)
        self._table.inputs.append(tensor.index)
        return tensor

    def add_output(self, tensor: Tensor) -> Tensor:
        """Return the new output: `tensor`, or a copy of it.

        A runtime requires each output to be a distinct computed tensor, unless it is the input at the same position.
        """
        table = self._table
        position = len(table.outputs)
        is_passed_through = table.inputs[position : position + 1] == [tensor.index]
        is_shared = tensor.index in table.inputs or tensor.index in table.outputs
        is_constant = table.tensors[tensor.index].buffer != 0
        if not is_passed_through and (is_shared or is_constant):
            tensor = tensor.reshape(*tensor.shape)
        table.outputs.append(tensor.index)
        return tensor

    def add_constant(
        self, values: Array, frac_bits: int | None = None, quantization: Quantization | None = None
    ) -> Tensor:
        """Return a tensor with `values`. Equal constants share one, except for 8-bit weights."""
        buffer_index = self.model.add_buffer(values)
        if quantization is not None:
            return self._add_tensor(values.shape, values.dtype.type, None, quantization, buffer_index)
        key = (buffer_index, values.shape, values.dtype, frac_bits)
        if key not in self._constants:
            self._constants[key] = self._add_tensor(values.shape, values.dtype.type, frac_bits, None, buffer_index)
        return self._constants[key]

    def to_int_tensor(self, value: Tensor | Array | int) -> Tensor:
        """Return `value` if it is a tensor, and otherwise an int32 constant of at least one dimension."""
        return value if isinstance(value, Tensor) else self.add_constant(np.atleast_1d(np.asarray(value, np.int32)))

    def add_operator(
        self,
        operator: str,
        inputs: Sequence[Any],
        shape: Shape,
        dtype: Any = None,
        frac_bits: int | None = None,
        quantization: Quantization | None = None,
        **options: Any,
    ) -> Tensor:
        """Return the result of a builtin operator. An input that is not a tensor becomes an int32 constant.

        `dtype` defaults to that of the first input. `options` are fields of the operator's option table.
        """
        tensors = [
            value if isinstance(value, Tensor) else self.add_constant(np.asarray(value, np.int32)) for value in inputs
        ]
        result = self._add_tensor(shape, dtype or tensors[0].dtype, frac_bits, quantization)
        self._append_operator(operator, tensors, [result], options)
        return result

    def concatenate(self, tensors: list[Tensor], axis: int = -1) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        shape = list(tensors[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
        frac_bits = tensors[0].frac_bits
        return self.add_operator("CONCATENATION", tensors, shape, frac_bits=frac_bits, axis=axis % len(shape))

    def add_zeros(self, *sizes: int | Tensor) -> Tensor:
        """Return a float32 tensor of zeros that is filled at run time, and so needs no space in the file."""
        shape = [DYNAMIC if isinstance(size, Tensor) else size for size in sizes]
        dimensions = self.concatenate([*map(self.to_int_tensor, sizes)]) if DYNAMIC in shape else shape
        return self.add_operator("FILL", [dimensions, self.add_constant(np.zeros((), np.float32))], shape, np.float32)

    def add_while_loop(self, condition: Subgraph, body: Subgraph, initial_values: list[Tensor]) -> list[Tensor]:
        """Return the final values of the loop's variables."""
        results = [self._add_tensor(tensor.shape, tensor.dtype) for tensor in initial_values]
        options = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
        self._append_operator("WHILE", initial_values, results, options)
        return results

    def add_signature(self, key: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        """Name the subgraph's `inputs`, add its `outputs`, and expose it as the signature `key`."""
        outputs = {name: self.add_output(tensor) for name, tensor in outputs.items()}
        for name, tensor in (*inputs.items(), *outputs.items()):
            self._table.tensors[tensor.index].name = name
        input_maps = [schema.TensorMapT(name, tensor.index) for name, tensor in inputs.items()]
        output_maps = [schema.TensorMapT(name, tensor.index) for name, tensor in outputs.items()]
        self.model.root.signatureDefs.append(schema.SignatureDefT(input_maps, output_maps, key, self.index))
        self.model.inputs, self.model.outputs = inputs, outputs

    def _add_tensor(
        self,
        shape: Shape,
        dtype: Any,
        frac_bits: int | None = None,
        quantization: Quantization | None = None,
        buffer_index: int = 0,
    ) -> Tensor:
        tensor_type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        initial_shape = [1 if size == DYNAMIC else size for size in shape]
        table = schema.TensorT(initial_shape, tensor_type, buffer_index, hasRank=True)
        table.shapeSignature = list(shape) if DYNAMIC in shape else None
        if frac_bits is not None:
            quantization = Quantization(2.0**-frac_bits)
        if quantization is not None:
            table.quantization = schema.QuantizationParametersT(
                scale=np.array([quantization.scale], np.float32),
                zeroPoint=np.array([quantization.zero_point], np.int64),
            )
        self._table.tensors.append(table)
        return Tensor(self, len(self._table.tensors) - 1, tuple(shape), dtype, frac_bits)

    def _append_operator(
        self, operator: str, inputs: list[Tensor], outputs: list[Tensor], options: dict[str, Any]
    ) -> None:
        assert all(tensor.graph is self for tensor in inputs)
        input_indices = [tensor.index for tensor in inputs]
        output_indices = [tensor.index for tensor in outputs]
        table = schema.OperatorT(self.model.add_operator_code(operator), input_indices, output_indices)
        if options or operator in OPERATORS_WITH_REQUIRED_OPTIONS:
            options_name = OPTIONS_NAMES.get(operator, operator.title().replace("_", "")) + "Options"
            table.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            table.builtinOptions = getattr(schema, f"{options_name}T")(**options)
        self._table.operators.append(table)


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class TfliteModel:
    def __init__(self) -> None:
        self.root = schema.ModelT(SCHEMA_VERSION, [], [], "rnnbuild", [schema.BufferT()], signatureDefs=[])
        self.ops: list[str] = []  # The builtin operators in use.
        self.inputs: dict[str, Tensor] = {}  # These two are of the last signature.
        self.outputs: dict[str, Tensor] = {}
        self._buffer_indices: dict[bytes, int] = {}

    def add_operator_code(self, operator: str) -> int:
        """Return the index of `operator` in the model's table of operator codes."""
        if operator not in self.ops:
            code = getattr(schema.BuiltinOperator, operator)
            self.root.operatorCodes.append(schema.OperatorCodeT(min(code, MAX_DEPRECATED_CODE), builtinCode=code))
            self.ops.append(operator)
        return self.ops.index(operator)

    def add_buffer(self, values: Array) -> int:
        """Return the index of a buffer with the bytes of `values`. All subgraphs share equal buffers."""
        content = values.tobytes()
        if content not in self._buffer_indices:
            self._buffer_indices[content] = len(self.root.buffers)
            self.root.buffers.append(_AlignedBuffer(np.frombuffer(content, np.uint8)))
        return self._buffer_indices[content]

    def to_bytes(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _broadcast_shapes(left: tuple[int, ...], right: tuple[int, ...]) -> list[int]:
    rank = max(len(left), len(right))
    left, right = ((1,) * (rank - len(shape)) + shape for shape in (left, right))
    return [left_size if right_size == 1 else right_size for left_size, right_size in zip(left, right, strict=True)]
