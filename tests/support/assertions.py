import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as flatbuffer


def assert_close(actual, expected, tolerance=1e-4):
    """Assert agreement within `tolerance` times the largest expected magnitude."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max(initial=0) <= tolerance * max(np.abs(expected).max(initial=0), 1e-3)


def perturb_weights(layer, seed=0, size=0.2):
    """Return `layer` with noise added. Initial biases and peepholes are zero, which would hide errors in them."""
    rng = np.random.default_rng(seed)
    for weight in layer.weights:
        weight.assign(weight.numpy() + size * rng.normal(size=weight.shape))
    return layer


def run_in_subprocess(code, *arguments, without=("rnnbuild",), stdin=None):
    """Return the standard output of `code`, run in a process where importing any of `without` fails."""
    script = f"import sys\nsys.modules.update(dict.fromkeys({list(without)}))\n{textwrap.dedent(code)}"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", check=False)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def list_operators(path):
    names = {code_number: name for name, code_number in vars(flatbuffer.BuiltinOperator).items()}
    model = flatbuffer.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    return {names[code.builtinCode] for code in model.operatorCodes}


def read_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}
