"""The TFLite Micro export: a model with static shapes, its bytes as an array, and a C++ wrapper."""

import sys
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rnnbuild.compiler.backends.c.footprint import Footprint
from rnnbuild.compiler.backends.c.interface import SELF_TEST_STEPS, SELF_TEST_VALUES, Interface
from rnnbuild.compiler.backends.c.micro_wrapper import MicroGraph, SelfTest, render_wrapper
from rnnbuild.compiler.backends.c.source import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE
from rnnbuild.compiler.backends.c.tokenizer import TokenizerCode
from rnnbuild.compiler.backends.c.toolchain import run_tool
from rnnbuild.compiler.backends.c.workspace import FLOAT_BYTES, get_window_sizes
from rnnbuild.compiler.backends.tflite.builder import TfliteModel
from rnnbuild.compiler.backends.tflite.model import build_micro_model
from rnnbuild.compiler.synthetic_inputs import generate_synthetic_input
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.formats import micro_arena
from rnnbuild.export.formats.base import (
    ExportFormat,
    LoadedExport,
    Outputs,
    RuntimeMissingError,
    Stepper,
    describe_tensor,
    merge_step_outputs,
    run_steps,
)
from rnnbuild.layers.outputs import compute_outputs

ARENA_MARGIN = 16  # The bytes that the interpreter may lose to aligning the arena.
MAX_NEAR_TIES = 2  # The labels of a self-test that quantisation may change.
PADDING_ID = 0


class MicroFormat(ExportFormat):
    arena_bytes: int | None = None  # Set by `write`, if TFLite Micro is installed.

    @property
    def paths(self) -> list[str]:
        return [f"micro/{self.context.name}{suffix}" for suffix in (".tflite", ".h", ".cc", "_data.cc")]

    @cached_property
    def interface(self) -> Interface:
        program = self.context.tflite_program
        window = program.window_frame.window if program.window_frame else None
        return Interface(program, self.context.name, window or self.context.max_steps)

    @cached_property
    def model(self) -> TfliteModel:
        return build_micro_model(self.interface.program, self.interface.max_steps)

    def write(self, directory: Path) -> None:
        model_path, content = directory / self.paths[0], self.model.to_bytes()
        model_path.write_bytes(content)
        if find_spec("tflite_micro"):
            min_arena_bytes = int(run_tool([sys.executable, "-P", micro_arena.__file__, str(model_path)]))
            self.arena_bytes = min_arena_bytes + ARENA_MARGIN
        graph = MicroGraph(content, self.model.ops, self._state_width, self._has_fixed_length, self.arena_bytes)
        for name, text in render_wrapper(self.interface, graph, self._self_test).items():
            model_path.with_name(name).write_text(text, "ascii")

    def measure_footprint(self, directory: Path) -> Footprint:
        vocabulary_bytes = sum(table.values.nbytes for table in TokenizerCode(self.interface).tables)
        parts = {"flash": {"model": (directory / self.paths[0]).stat().st_size, "vocabulary": vocabulary_bytes}}
        if self.arena_bytes:
            parts["ram"] = {"arena": self.arena_bytes, "state": FLOAT_BYTES * self._state_width}
            parts["ram"] |= get_window_sizes(self.interface.program, push_item_size=FLOAT_BYTES)
        return Footprint("for TFLite Micro, without the interpreter's own code and stack", parts)

    def load(self, directory: Path) -> LoadedExport:
        if self.arena_bytes is None:
            raise RuntimeMissingError("Install rnnbuild's `micro` extra, or `pip install --pre tflite-micro`.")
        from tflite_micro import runtime

        content = (directory / self.paths[0]).read_bytes()
        interpreter = runtime.Interpreter.from_bytes(content, arena_size=self.arena_bytes)
        program = self.interface.program
        output_name = program.output.name

        def invoke_graph(*arrays: Any) -> Any:
            for index, (array, tensor) in enumerate(zip(arrays, self.model.inputs.values(), strict=False)):
                interpreter.set_input(np.asarray(array, tensor.dtype).reshape(tensor.shape), index)
            interpreter.invoke()
            return interpreter.get_output(0)[0]

        def run_step(step_input: Any, state: Any) -> tuple[Outputs, Any]:
            return {output_name: invoke_graph(step_input, state)}, interpreter.get_output(1)

        def create_state() -> Any:
            return np.zeros(self._state_width)

        stepper = Stepper(create_state, run_step)

        def run_example(example: Examples) -> Outputs:
            if program.is_streaming:  # Padding changes no state, so it gives the output for an empty input.
                step_outputs = run_steps(stepper, example) or [run_step(PADDING_ID, create_state())[0]]
                return merge_step_outputs(step_outputs, self.context.task)
            inputs = example.inputs.flatten()
            padding = [(0, self.interface.max_steps - len(inputs)), *[(0, 0)] * (inputs.ndim - 1)]
            outputs = invoke_graph(np.pad(inputs, padding), len(inputs))
            return {output_name: outputs[: len(inputs)] if self.interface.has_step_outputs else outputs}

        def run_self_test() -> None:
            inputs, expected, tolerance, max_mismatches = self._self_test
            outputs = run_example(Examples(Ragged.from_sequences([inputs], inputs.dtype.type)))[output_name]
            is_close = np.abs(outputs.ravel()[: len(expected)] - expected) < tolerance
            if np.sum(~is_close) > max_mismatches:
                raise RnnbuildError(
                    f"{self.paths[0]} fails its own self-test, so nothing was exported. Try it in float."
                )

        return LoadedExport(
            self._describe_interface(),
            run_example,
            stepper=stepper if program.is_streaming else None,
            run_self_test=run_self_test,
        )

    def _describe_interface(self) -> dict[str, Any]:
        """Return the entries for `export.json`."""
        signature = {
            direction: {name: describe_tensor(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
            for direction, tensors in (("inputs", self.model.inputs), ("outputs", self.model.outputs))
        }
        return {"signatures": {"serving_default": signature}, "ops": self.model.ops, "arena_bytes": self.arena_bytes}

    @property
    def _state_width(self) -> int:
        return self.model.inputs["state"].shape[1] if self.interface.program.is_streaming else 0

    @property
    def _has_fixed_length(self) -> bool:
        return not self.interface.program.is_streaming and "steps" not in self.model.inputs

    @cached_property
    def _self_test(self) -> SelfTest:
        program, max_steps = self.interface.program, self.interface.max_steps
        step_count = max_steps if self._has_fixed_length else min(max_steps, SELF_TEST_STEPS)
        inputs = generate_synthetic_input(program, step_count)
        outputs = compute_outputs(self.network, inputs[None], None).numpy()
        expected = outputs.ravel()[:SELF_TEST_VALUES].astype(np.float32)
        scale = max((target.scale for target in program.output.targets), default=1)
        relative_tolerance = QUANTIZED_TOLERANCE if program.is_quantized else FLOAT_TOLERANCE
        tolerance = relative_tolerance * scale + 2 * np.spacing(np.abs(expected).max())
        max_mismatches = MAX_NEAR_TIES if self.interface.has_step_outputs and program.is_quantized else 0
        return SelfTest(inputs, expected, tolerance, max_mismatches)
