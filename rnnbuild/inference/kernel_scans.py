"""Executes the scans of a program on the fused kernels."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from rnnbuild.compiler import ir
from rnnbuild.compiler.graphs import concatenate_nodes, substitute_nodes
from rnnbuild.compiler.interpreter import Values, evaluate_node
from rnnbuild.graph.equations import Equations, State
from rnnbuild.graph.nodes import Buffer, Node, Op
from rnnbuild.inference.batching import CACHE_FLOATS
from rnnbuild.kernels.codegen.effects import GradientMode
from rnnbuild.kernels.kernel import Kernel, KernelBatch, get_kernel
from rnnbuild.utils.arrays import Array, ceil_div


class KernelScan:
    """One scan, with any pooling as further states of its kernel. The kernel is compiled on first use."""

    def __init__(self, scan: ir.Scan, arrays: Mapping[str, Array]) -> None:
        self._scan = scan
        self._arrays = arrays
        self._weights = [arrays[name] for name in scan.cell.weight_names] if scan.cell else []
        self._equations = _build_equations(scan)
        self._state_columns = {
            placeholder: slice(state.offset, state.offset + state.width)
            for placeholder, state in zip(scan.all_states, self._equations.states, strict=True)
        }

    def run_batch(
        self, values: Values, lengths: Array, initial_states: Values, row_indices: Array | None, thread_count: int
    ) -> tuple[Array, Values]:
        """Return the scan's result and its final states, as a `ScanExecutor` does.

        With `row_indices`, [batch, steps], the source is a table, [1, rows, width], of which each step reads one row.
        """
        scan = self._scan
        inputs = evaluate_node(scan.cell.source, values, self._arrays) if scan.cell else self._compute_outputs(values)
        weights = self._weights
        if row_indices is not None and (split := self._equations.hoisted_input_matmul):
            # A table has far fewer rows than the batch has steps, and this matmul is often most of the work.
            kernel, matrix_index = self._table_kernel, split[1]
            inputs = (inputs[0] @ weights[matrix_index])[None]
            weights = weights[:matrix_index] + weights[matrix_index + 1 :]
        else:
            kernel = self._kernel
        if row_indices is None and scan.reverse:
            row_indices = np.arange(inputs.shape[0] * inputs.shape[1], dtype=np.int32).reshape(inputs.shape[:2])
            inputs = inputs.reshape(1, -1, inputs.shape[2])

        step_order = slice(None, None, -1 if scan.reverse else 1)
        step_count = (inputs if row_indices is None else row_indices).shape[1]
        mask = np.arange(step_count)[step_order] < lengths[:, None]
        row_indices = None if row_indices is None else row_indices[:, step_order]
        batch = KernelBatch(
            inputs, mask, weights, self._pack_states(initial_states, len(lengths)), input_indices=row_indices
        )
        outputs, packed_states, _ = kernel.forward(batch, thread_count)

        states = {placeholder: packed_states[0, :, columns] for placeholder, columns in self._state_columns.items()}
        result = (
            evaluate_node(scan.pooling.output, dict(states), self._arrays) if scan.pooling else outputs[:, step_order]
        )
        return result, {placeholder: states[placeholder] for placeholder in scan.states}

    @cached_property
    def _kernel(self) -> Kernel:
        return self._compile_kernel(self._equations)

    @cached_property
    def _table_kernel(self) -> Kernel:
        """The kernel whose input has already been multiplied by the input matrix."""
        assert self._equations.hoisted_input_matmul
        return self._compile_kernel(self._equations.hoisted_input_matmul[0])

    def _compute_outputs(self, values: Values) -> Array:
        """Return the concatenated outputs of a scan that has no cell. They read no state, so they need no loop."""
        outputs = concatenate_nodes(self._scan.outputs)
        sources = {node: values[node] for node in self._scan.nodes if node in values}
        batch_size, step_count, _ = next(iter(sources.values())).shape
        result = np.empty((batch_size, step_count, outputs.width), np.float32)
        chunk_size = ceil_div(CACHE_FLOATS, step_count * outputs.width)
        for start in range(0, batch_size, chunk_size):
            rows = slice(start, start + chunk_size)
            result[rows] = evaluate_node(outputs, {node: value[rows] for node, value in sources.items()}, self._arrays)
        return result

    def _compile_kernel(self, equations: Equations) -> Kernel:
        return get_kernel(equations, 1, self._scan.pooling is None, GradientMode.NONE)

    def _pack_states(self, states: Values, batch_size: int) -> Array | None:
        """Return this scan's part of `states` as [1, batch, state width], or None if all start as zeros."""
        placeholders = self._state_columns.keys() & states.keys()
        if not placeholders:
            return None
        packed = np.zeros((1, batch_size, self._equations.state_width), np.float32)
        for placeholder in placeholders:
            packed[0, :, self._state_columns[placeholder]] = states[placeholder]
        return packed


def _build_equations(scan: ir.Scan) -> Equations:
    """Return the equations of the scan's cell, or of the identity, followed by the states of its pooling."""
    substitutions: dict[Node, Node] = {}
    if scan.cell:
        equations = scan.cell.equations
        substitutions[scan.output] = equations.output
    else:
        input_width = _add_buffer_reads(substitutions, scan.outputs, Buffer.INPUT, offset=0)
        equations = Equations(input_width, (), (), substitutions[scan.output], recurrent_dropout=0.0, zoneout=0.0)
    if not (scan.pooling and scan.pooling.states):
        return equations

    _add_buffer_reads(substitutions, list(scan.pooling.states), Buffer.STATE, equations.state_width)
    pooling_states = [
        State(old.name, substitutions[old].offset, substitute_nodes(new, substitutions))
        for old, new in scan.pooling.states.items()
    ]
    return replace(equations, states=(*equations.states, *pooling_states))


def _add_buffer_reads(substitutions: dict[Node, Node], nodes: list[Node], buffer: Buffer, offset: int) -> int:
    """Map `nodes` to consecutive columns of `buffer` from `offset`, and return the offset after the last."""
    for node in nodes:
        substitutions[node] = Node(Op.READ, node.width, name=buffer, offset=offset)
        offset += node.width
    return offset
