"""The built-in cells. Each class defines its options and its equations, and no back end refers to it by name."""

import re

from rnnbuild.errors import RnnbuildError, suggest_name
from rnnbuild.graph import Cell, Equations
from rnnbuild.graph.cells.custom import CELL_REFERENCE_PATTERN, StepFunction, load_step
from rnnbuild.graph.cells.fastgrnn import FastGrnn
from rnnbuild.graph.cells.gates import Gates
from rnnbuild.graph.cells.gru import Gru
from rnnbuild.graph.cells.lstm import Lstm
from rnnbuild.graph.cells.rnn import Rnn

CELLS: dict[str, type[Rnn | Gru | Lstm | FastGrnn]] = {"rnn": Rnn, "gru": Gru, "lstm": Lstm, "fastgrnn": FastGrnn}


def get_gates_type(cell: object) -> type[Gates]:
    """Return the options class of `cell`. A custom cell has only the shared options."""
    return CELLS.get(cell, Gates) if isinstance(cell, str) else Gates


def check_cell_name(cell: str) -> str:
    if cell not in CELLS and not re.match(CELL_REFERENCE_PATTERN, cell):
        raise RnnbuildError(f"There is no cell {cell!r}. {suggest_name(cell, [*CELLS, 'file.py:function'])}")
    return cell


def trace_cell(
    cell: str | StepFunction,
    gates: Gates,
    input_width: int,
    units: int,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
) -> Equations:
    """Return the equations of a built-in cell, a `file.py:function` reference or a step function."""
    if isinstance(gates, Rnn | Gru | Lstm | FastGrnn):
        cell = gates.step
    step = load_step(cell) if isinstance(cell, str) else cell
    tracer = Cell(input_width, units, gates.bias, gates.layer_norm, gates.rank, recurrent_dropout, zoneout)
    return tracer.build_equations(step(tracer, tracer.input))
