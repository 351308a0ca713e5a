"""Builds the standalone `run.py` from the modules that rnnbuild itself runs, so that the two cannot differ."""

import ast
import inspect
from typing import Any

from rnnbuild.data import conventions
from rnnbuild.data.columns import matching, time_formats
from rnnbuild.data.series import clock_changes, window_bounds
from rnnbuild.data.text import tokenizer
from rnnbuild.export.formats import tflite_runner, tflite_runner_csv, tflite_runner_times
from rnnbuild.spec.data import get_name_key

# The sources of `run.py`. Each depends only on the preceding ones.
BUNDLED: tuple[Any, ...] = (
    get_name_key,
    matching,
    conventions,
    clock_changes,
    time_formats,
    window_bounds,
    tokenizer,
    tflite_runner_times,
    tflite_runner_csv,
    tflite_runner,
)


def bundle_runner() -> str:
    """Return the source of `run.py`: the runner's docstring, the external imports, and each module's definitions."""
    imports: dict[str, None] = {}
    bodies = []
    for source in map(inspect.getsource, BUNDLED):
        preamble_line_count = 0
        for statement in ast.parse(source).body:
            if not isinstance(statement, ast.Import | ast.ImportFrom | ast.Expr):
                break
            preamble_line_count = statement.end_lineno or statement.lineno
            if not isinstance(statement, ast.Expr) and not getattr(statement, "module", "").startswith("rnnbuild"):
                imports[ast.unparse(statement)] = None
        bodies.append("\n".join(source.split("\n")[preamble_line_count:]).strip())
    ordered_imports = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join([f'"""{tflite_runner.__doc__}"""\n\n' + "\n".join(ordered_imports), *bodies]) + "\n"
