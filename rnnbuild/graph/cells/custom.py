"""Loads a custom cell from a reference of the form `file.py:function`."""

import runpy
import traceback
from collections.abc import Callable
from pathlib import Path

from rnnbuild.errors import RnnbuildError, suggest_name
from rnnbuild.graph import Cell, Node

StepFunction = Callable[[Cell, Node], Node]

CELL_REFERENCE_PATTERN = r"^(.+\.py):(\w+)$"


def load_step(reference: str) -> StepFunction:
    """Run the file and return its step function. An exception in either is reported with its line number."""
    file, _, function_name = reference.rpartition(":")
    if not Path(file).is_file():
        raise RnnbuildError(f"There is no file {file} to load the cell from.")
    try:
        functions = {name: value for name, value in runpy.run_path(file).items() if callable(value)}
    except Exception as error:
        raise _add_source_location(error, file) from error
    if function_name not in functions:
        raise RnnbuildError(f"{file} has no function {function_name!r}. {suggest_name(function_name, functions)}")

    def run_step(cell: Cell, x: Node) -> Node:
        try:
            return functions[function_name](cell, x)
        except Exception as error:
            raise _add_source_location(error, file) from error

    return run_step


def _add_source_location(error: Exception, file: str) -> RnnbuildError:
    """Return `error` as an RnnbuildError that starts with the innermost line of `file` in its traceback."""
    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    location = f"{file}:{line_numbers[-1]}" if line_numbers else file
    cause = error if isinstance(error, RnnbuildError) else f"{type(error).__name__}: {error}"
    return RnnbuildError(f"{location}: {cause}")
