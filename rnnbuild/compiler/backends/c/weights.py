"""The layout of weights in flash. It is the same for every processor, so one file serves them all."""

import numpy as np

from rnnbuild.compiler.backends.c.literals import Table
from rnnbuild.compiler.fixed_point import quantize_to_int16
from rnnbuild.compiler.ir import Program
from rnnbuild.graph.nodes import Op
from rnnbuild.utils.arrays import Array, ceil_div, round_up

MAX_LANES = 8
MAX_PANEL_WIDTH = 12 * MAX_LANES  # The sums of one panel then fit in registers.
PADDING = "VECTOR_PADDING"


def pad_to_vectors(width: int) -> int:
    """Return `width` rounded up to a multiple of every vector width."""
    return round_up(width, MAX_LANES)


def get_panel_width(column_count: int) -> int:
    """Return the width that divides a matrix into panels of about equal width, which a matmul reads sequentially."""
    return pad_to_vectors(ceil_div(column_count, ceil_div(column_count, MAX_PANEL_WIDTH)))


def build_weight_tables(program: Program) -> list[Table]:
    """Return a table for each weight, and another for the scales of each quantised matrix."""
    vector_frac_bits = {
        node.name: program.frac_bits.get(node) for node in program.network_nodes if node.op is Op.VECTOR
    }
    tables = []
    for name, weight in program.weights.items():
        if matrix := program.matrices.get(name):  # Processors multiply integers in pairs.
            tables.append(Table(name, pack_panels(matrix.values, interleaved_rows=2), f"2 * {PADDING}"))
            tables.append(Table(f"{name}_scales", matrix.multipliers, PADDING))
        elif (frac_bits := vector_frac_bits.get(name)) is not None:
            tables.append(Table(name, quantize_to_int16(weight, frac_bits), PADDING))
        elif weight.ndim == 1:
            tables.append(Table(name, weight.astype(np.float32), PADDING))
        else:
            tables.append(Table(name, pack_panels(weight.astype(np.float32), interleaved_rows=1), PADDING))
    return tables


def pack_panels(matrix: Array, interleaved_rows: int) -> Array:
    """Return `matrix` as consecutive panels, each of shape [rows / interleaved_rows, columns, interleaved_rows]."""
    row_count, column_count = matrix.shape
    padded = np.pad(matrix, [(0, -row_count % interleaved_rows), (0, 0)])
    interleaved = padded.reshape(-1, interleaved_rows, column_count).transpose(0, 2, 1)
    width = get_panel_width(column_count)
    return np.concatenate([interleaved[:, first : first + width].ravel() for first in range(0, column_count, width)])
