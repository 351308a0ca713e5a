"""The time to classify one window on one core, in each export and baseline: `python -m benchmarks.inference`.

All run the same weights, and their outputs are compared first. Each is called from Python with the least
overhead that its interface allows.
"""

import contextlib
import ctypes
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper

from benchmarks.timing import time_interleaved
from rnnbuild.compiler.backends.c.host import HostLibrary
from rnnbuild.compiler.backends.c.source import Source
from rnnbuild.compiler.backends.tflite.model import build_litert_model
from rnnbuild.compiler.ir import Program
from rnnbuild.compiler.lowering import lower_model
from rnnbuild.compiler.passes.fuse_gates import fuse_gates
from rnnbuild.compiler.passes.quantize import quantize_program
from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.layers import Network
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec

STEPS, FEATURES, CLASSES = 128, 9, 6
WIDTHS = (16, 24, 32, 50, 64, 100, 128, 256)
MAX_FLOAT_WIDTH = 64  # The targets are for the float C up to here, and for the quantised C above.
ONNX_GATES = {"lstm": (0, 3, 1, 2), "gru": (0, 1, 2)}  # Where each of its gates is among Keras's.

Candidate = tuple[
    Callable[[], Any], Callable[[], Any]
]  # One call runs the model, and the other returns its last output.


def build_models(cell: str, units: int) -> tuple[keras.Model, Network]:
    layer = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}[cell](units)
    dense = keras.layers.Dense(CLASSES, activation="softmax")
    keras_model = keras.Sequential([keras.Input((STEPS, FEATURES), batch_size=1), layer, dense])
    model = {"cell": cell, "units": units, "head": {"type": "classify", "pool": "last"}}
    encoding = Encoding(features=[Column(str(n)) for n in range(FEATURES)], labels=[*map(str, range(CLASSES))])
    network = Network(ModelConfig.from_spec(Spec(data={"train": "none.ts"}, model=model), encoding))
    network.recurrent_layers[0].take_weights(layer)
    network.last_layer.set_weights(dense.get_weights())
    return keras_model, network


def build_c_candidate(program: Program, window: np.ndarray) -> Candidate:
    with tempfile.TemporaryDirectory() as directory:
        for name, text in Source(program, "model", STEPS).render_files().items():
            Path(directory, name).write_text(text)
        library = HostLibrary(Path(directory, "model.c"))
    arrays = library.allocate_workspace(), window, np.zeros(CLASSES, np.float32)
    workspace, features, out = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    return partial(library.get_function("run"), workspace, features, STEPS, out), lambda: arrays[2]


def build_litert_candidate(content: bytes, window: np.ndarray) -> Candidate:
    interpreter = Interpreter(model_content=content, num_threads=1)
    input_index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(input_index, window.shape)
    interpreter.allocate_tensors()

    def run() -> None:
        interpreter.set_tensor(input_index, window)
        interpreter.invoke()

    return run, lambda: interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def convert_to_tflite(keras_model: keras.Model) -> bytes:
    """Return the converted model. Conversion works only in float, with a fixed batch size of 1."""
    with contextlib.redirect_stdout(io.StringIO()):
        return tf.lite.TFLiteConverter.from_keras_model(keras_model).convert()


def build_onnx_candidate(cell: str, keras_model: keras.Model, window: np.ndarray) -> Candidate:
    kernel, recurrent, bias, dense, dense_bias = keras_model.get_weights()
    units = len(recurrent)
    order = np.concatenate([gate * units + np.arange(units) for gate in ONNX_GATES[cell]])
    biases = bias if cell == "gru" else np.stack([bias, 0 * bias])
    weights = {"W": kernel.T[None, order], "R": recurrent.T[None, order], "B": biases[:, order].reshape(1, -1)}
    weights |= {"D": dense, "E": dense_bias}
    options = {"linear_before_reset": 1} if cell == "gru" else {}
    nodes = [
        helper.make_node(cell.upper(), ["x", "W", "R", "B"], ["", "h"], hidden_size=units, **options),
        helper.make_node("MatMul", ["h", "D"], ["product"]),
        helper.make_node("Add", ["product", "E"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["y"]),
    ]
    steps, out = window.reshape(STEPS, 1, FEATURES), np.zeros((1, 1, CLASSES), np.float32)
    value_infos = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape)] for n, a in (("x", steps), ("y", out))
    ]
    graph = helper.make_graph(
        nodes, "peer", *value_infos, [numpy_helper.from_array(w, name) for name, w in weights.items()]
    )
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), session_options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", steps)
    binding.bind_output("y", "cpu", 0, np.float32, out.shape, out.ctypes.data)
    return partial(session.run_with_iobinding, binding), lambda: out


def measure_microseconds(cell: str, units: int) -> dict[str, float]:
    (keras_model, network), rng = build_models(cell, units), np.random.default_rng(0)
    window, *others = rng.normal(size=(9, 1, STEPS, FEATURES)).astype(np.float32)
    program = partial(lower_model, network.config, network.get_named_weights())
    calibration = Examples(Ragged.from_sequences([example[0] for example in others], np.float32))
    candidates = {
        "C": build_c_candidate(program(), window),
        "C, quantised": build_c_candidate(quantize_program(program(), calibration), window),
        "ONNX Runtime": build_onnx_candidate(cell, keras_model, window),
        "Our TFLite": build_litert_candidate(build_litert_model(fuse_gates(program())).to_bytes(), window),
        "Keras's TFLite": build_litert_candidate(convert_to_tflite(keras_model), window),
    }
    for name, (run, get_output) in candidates.items():
        run()
        np.testing.assert_allclose(
            get_output().ravel(), keras_model(window)[0], atol=1e-2 if "quantised" in name else 1e-5
        )
    timings = time_interleaved({name: run for name, (run, _) in candidates.items()}, rounds=6, seconds_per_round=0.04)
    return {name: 1e6 * timing.median for name, timing in timings.items()}


@click.command(help=__doc__)
@click.argument("widths", nargs=-1, type=int)
def main(widths: tuple[int, ...]) -> None:
    for index, (cell, units) in enumerate((cell, units) for cell in ONNX_GATES for units in widths or WIDTHS):
        times = measure_microseconds(cell, units)
        c_time, litert = times["C" if units <= MAX_FLOAT_WIDTH else "C, quantised"], [*times.values()][-2:]
        ratios = {"ONNX / C": times["ONNX Runtime"] / c_time, "Best TFLite / C": min(litert) / c_time}
        ratios["Keras's / our TFLite"] = litert[1] / litert[0]
        if index == 0:
            print("| Cell | Units |", " | ".join([*times, *ratios]), "|\n" + "|---" * (2 + len(times | ratios)) + "|")
        values = [*(f"{time:.1f}" for time in times.values()), *(f"{ratio:.2f}" for ratio in ratios.values())]
        print(f"| {cell.upper()} | {units} |", " | ".join(values), "|", flush=True)


if __name__ == "__main__":
    main()
