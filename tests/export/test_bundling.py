"""The exported `run.py` is several modules in one namespace."""

import ast
from collections import Counter

from rnnbuild.export.formats.tflite_bundling import bundle_runner


def test_bundled_modules_define_distinct_names():
    """A second definition would silently replace the first in `run.py`, and not in the package."""
    definition_counts = Counter()
    for statement in ast.parse(bundle_runner()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            definition_counts[statement.name] += 1
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            nodes = (node for target in targets for node in ast.walk(target))
            definition_counts.update(node.id for node in nodes if isinstance(node, ast.Name))
    assert definition_counts["Tokenizer"] == 1
    assert [name for name, count in definition_counts.items() if count > 1] == []
