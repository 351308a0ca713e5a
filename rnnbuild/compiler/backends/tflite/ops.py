"""Renders the nodes of a program as TFLite operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rnnbuild.compiler.backends.tflite.builder import Quantization, Subgraph, Tensor
from rnnbuild.compiler.fixed_point import MULTIPLIER_BITS, quantize_to_int16
from rnnbuild.compiler.graphs import CONSTANT_OPS
from rnnbuild.compiler.ir import Program, Scale, iterate_nodes
from rnnbuild.graph.nodes import Node, Op
from rnnbuild.utils.arrays import Array

type Values = dict[Node, Tensor]
type Integers = Tensor | Array | int  # An int32 tensor, or its value if that is known at compile time.

ELEMENTWISE_OPERATORS = {
    Op.ADD: "ADD",
    Op.SUBTRACT: "SUB",
    Op.MULTIPLY: "MUL",
    Op.DIVIDE: "DIV",
    Op.MAXIMUM: "MAXIMUM",
    Op.MINIMUM: "MINIMUM",
    Op.TANH: "TANH",
    Op.SIGMOID: "LOGISTIC",
    Op.RELU: "RELU",
    Op.EXP: "EXP",
    Op.SQRT: "SQRT",
}
INTEGER_FUNCTIONS: dict[Op, Callable[[Any, Any], Any]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.floor_divide,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
}
# TFLite Micro's 16-bit kernels for these are accurate enough. Other ops run in float.
INT16_OPS = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.TANH, Op.SIGMOID, Op.MATMUL, Op.SLICE, Op.BROADCAST, Op.CONCAT)
# These cannot broadcast an argument of width 1.
FULL_WIDTH_OPS = (Op.CONCAT, Op.MATMUL, Op.REDUCE_SUM, Op.SLICE, Op.GATHER, Op.SOFTMAX)
MAX_ACTIVATION_FRAC_BITS = 12  # The limit for the input of the 16-bit TANH and LOGISTIC kernels.
UINT8_ZERO_POINT = -128  # Stores 0 to 255 in an int8 tensor.


class NodeRenderer:
    """Adds nodes to `graph` as tensors of [rows, width].

    With `use_int16`, a quantised program computes in 16 bits. Otherwise only the storage of its matrices is quantised.
    """

    def __init__(self, graph: Subgraph, program: Program, use_int16: bool) -> None:
        self._graph = graph
        self._arrays = program.arrays
        self._matrices = program.matrices
        self._frac_bits = program.frac_bits if use_int16 else {}
        self._floating_nodes = program.floating_nodes
        self._scaling_nodes = {node for stage in program.get_stages(Scale) for node in iterate_nodes(stage)}
        self._conversions: dict[tuple[Tensor, int | None], Tensor] = {}

    def render(self, node: Node, values: Values) -> Tensor:
        """Return `node` in float32 at its full width. `values` has its placeholders, and caches what is computed."""
        return self._broadcast_to_width(self._render_in_format(node, values, None), node.width)

    def _render_in_format(self, node: Node, values: Values, frac_bits: int | None) -> Tensor:
        """Return `node` in int16 with `frac_bits`, or in float32 for None. A SPREAD keeps a width of 1."""
        if node.op in CONSTANT_OPS:
            row = self._get_constant(node)[None]
            return self._graph.add_constant(row if frac_bits is None else quantize_to_int16(row, frac_bits), frac_bits)
        if node not in values:
            values[node] = self._render_operation(node, values)
        return self._convert_format(values[node], frac_bits)

    def _get_constant(self, node: Node) -> Array:
        if node.op is Op.CONSTANT:
            return np.array([node.value], np.float32)
        return np.asarray(self._arrays[node.name][node.offset : node.offset + node.width], np.float32)

    def _render_operation(self, node: Node, values: Values) -> Tensor:
        frac_bits = self._frac_bits.get(node) if node.op in INT16_OPS and node not in self._floating_nodes else None
        if node.op is Op.ADD and [arg.op for arg in node.args] == [Op.MATMUL, Op.VECTOR] and not self._matrices:
            matmul, bias = node.args
            return self._render_matmul(matmul, self.render(matmul.args[0], values), None, self._get_constant(bias))
        if node.op is Op.SUBTRACT and node in self._scaling_nodes:
            # The means are negated and added, so that firmware does not link the SUB kernel only to scale its inputs.
            return self._render_in_format(node.args[0], values, None) - self._get_constant(node.args[1])

        args = []
        for arg in node.args:
            tensor = self._render_in_format(arg, values, self._get_argument_frac_bits(node, arg, frac_bits))
            args.append(self._broadcast_to_width(tensor, arg.width) if node.op in FULL_WIDTH_OPS else tensor)
        match node.op:
            case Op.BROADCAST:
                return args[0]
            case Op.SLICE:
                return args[0].slice_columns(node.offset, node.width)
            case Op.GATHER:
                return args[0].gather(self._arrays[node.name], axis=1)
            case Op.CONCAT:
                return self._graph.concatenate(args)
            case Op.REDUCE_SUM:
                return args[0].reduce("SUM")
            case Op.SOFTMAX:
                return args[0].apply_unary("SOFTMAX", beta=1.0)
            case Op.EQUAL:
                return args[0].compare("EQUAL", args[1]).cast(np.float32)
            case Op.MATMUL:
                return self._render_matmul(node, args[0], frac_bits)
            case Op.LOOKUP:
                return self._render_lookup(node.name, args[0].slice_columns(node.offset, 1).cast(np.int32).reshape(1))
        operator = ELEMENTWISE_OPERATORS[node.op]
        if len(args) == 1:
            return args[0].apply_unary(operator, frac_bits=frac_bits)
        if node.op in (Op.ADD, Op.SUBTRACT) and frac_bits is not None:
            return args[0].apply_binary(operator, args[1], frac_bits=frac_bits, potScaleInt16=False)
        return args[0].apply_binary(operator, args[1], frac_bits=frac_bits)

    def _get_argument_frac_bits(self, node: Node, arg: Node, frac_bits: int | None) -> int | None:
        """Return the format in which the kernel of `node`, whose result has `frac_bits`, reads `arg`."""
        if frac_bits is None or node.op is Op.CONCAT:
            return frac_bits
        if node.op in (Op.TANH, Op.SIGMOID):
            return min(self._frac_bits[arg], MAX_ACTIVATION_FRAC_BITS)
        return self._frac_bits[arg]

    def _render_matmul(self, node: Node, source: Tensor, frac_bits: int | None, bias: Array | None = None) -> Tensor:
        graph, matrix = self._graph, self._matrices.get(node.name)
        shape = (source.shape[0], node.width)
        if matrix is None:
            weights = graph.add_constant(self._arrays[node.name].T.astype(np.float32))
            biases = [] if bias is None else [graph.add_constant(bias)]
            return graph.add_operator("FULLY_CONNECTED", [source, weights, *biases], shape)
        if frac_bits is None:
            # The scales are float32: XNNPACK in TFLite 2.12 to 2.17 misreads a dequantised constant as an input of MUL.
            weights = _dequantize(graph.add_constant(matrix.values.T, quantization=Quantization(1)))
            return graph.add_operator("FULLY_CONNECTED", [source, weights], shape) * matrix.scales
        # The 16-bit kernels of CMSIS-NN and Espressif reject or ignore a scale for each column, so a MUL applies those.
        weights = graph.add_constant(matrix.values.T, quantization=Quantization(matrix.tensor_scale))
        sums = graph.add_operator("FULLY_CONNECTED", [source, weights], shape, frac_bits=matrix.sum_frac_bits)
        multipliers = graph.add_constant(matrix.multipliers.astype(np.int16)[None], MULTIPLIER_BITS)
        return sums.apply_binary("MUL", multipliers, frac_bits=frac_bits)

    def _render_lookup(self, name: str, index: Tensor) -> Tensor:
        """Return the float32 vector at `index` of the embedding table `name`."""
        graph, matrix = self._graph, self._matrices.get(name)
        if matrix is None:
            return graph.add_constant(self._arrays[name].T.astype(np.float32)).gather(index)

        def gather_int8(table: Array, quantization: Quantization) -> Tensor:
            return graph.add_constant(table, quantization=quantization).gather(index, quantization=quantization)

        multipliers = (matrix.multipliers.astype(np.int16) + UINT8_ZERO_POINT).astype(np.int8)
        row = gather_int8(matrix.values.T, Quantization(1))
        scale = gather_int8(multipliers, Quantization(2.0**-matrix.frac_bits, UINT8_ZERO_POINT))
        return _dequantize(row) * _dequantize(scale)

    def _convert_format(self, tensor: Tensor, frac_bits: int | None) -> Tensor:
        if tensor.frac_bits == frac_bits:
            return tensor
        if (tensor, frac_bits) not in self._conversions:
            converted = (
                _dequantize(tensor) if frac_bits is None else tensor.apply_unary("QUANTIZE", np.int16, frac_bits)
            )
            self._conversions[tensor, frac_bits] = converted
        return self._conversions[tensor, frac_bits]

    def _broadcast_to_width(self, tensor: Tensor, width: int) -> Tensor:
        return self._graph.concatenate([tensor] * width) if tensor.shape[-1] < width else tensor


def render_integers(node: Node, values: dict[Node, Integers], graph: Subgraph) -> Integers:
    """Return the value of a graph of int32 nodes. Operations on constants are folded, and add nothing to `graph`."""
    if node in values:
        return values[node]
    if node.op is Op.CONSTANT:
        return int(node.value)
    left, right = (render_integers(arg, values, graph) for arg in node.args)
    if not isinstance(left, Tensor) and not isinstance(right, Tensor):
        values[node] = INTEGER_FUNCTIONS[node.op](left, right)
    elif node.op is Op.SUBTRACT:
        values[node] = graph.to_int_tensor(left) - right
    else:
        values[node] = graph.to_int_tensor(left).apply_binary(ELEMENTWISE_OPERATORS[node.op], right)
    return values[node]


def _dequantize(tensor: Tensor) -> Tensor:
    return tensor.apply_unary("DEQUANTIZE", np.float32)
