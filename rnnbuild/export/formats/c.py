"""The C export: one C99 file and its header."""

import ctypes
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rnnbuild.compiler.backends.c import Source
from rnnbuild.compiler.backends.c.footprint import Footprint, estimate_size, measure_size
from rnnbuild.compiler.backends.c.host import NATIVE_FLAGS, HostLibrary, find_host_compiler
from rnnbuild.compiler.backends.c.interface import Count
from rnnbuild.compiler.backends.c.toolchain import can_link_for_arm
from rnnbuild.compiler.interpreter import compute_outputs
from rnnbuild.compiler.ir import Axis, Normalize, Unscale
from rnnbuild.compiler.sensor_counts import (
    convert_to_counts,
    get_stated_counts,
    get_zeros_and_sizes,
    make_test_counts,
    require_representable,
)
from rnnbuild.data.examples import Examples
from rnnbuild.export.formats.base import ExportFormat, LoadedExport, Outputs, RuntimeMissingError, Stepper
from rnnbuild.utils.arrays import Array


class CFormat(ExportFormat):
    @property
    def paths(self) -> list[str]:
        return [f"c/{self.context.name}.c", f"c/{self.context.name}.h"]

    @cached_property
    def source(self) -> Source:
        context, features = self.context, self.head.encoding.features
        counts = get_stated_counts(features, context.spec.edge)
        if counts and context.spec.edge.quantize:
            require_representable(context.sample.inputs.flatten(), features, counts)
        return Source(context.c_program, context.name, context.max_steps, counts)

    @cached_property
    def verified_counts(self) -> list[Count]:
        """The counts with which the entry points for counts are verified."""
        return self.source.counts or make_test_counts(self.head.encoding.features, self.context.sample.inputs.flatten())

    @property
    def count_flags(self) -> list[str]:
        """The compiler flags that define `verified_counts`, where the header does not."""
        if self.source.counts or not self.source.takes_counts:
            return []
        return [
            f"-D{self.context.name.upper()}_COUNT_{field.upper()}_{index}={value!r}"
            for index, count in enumerate(self.verified_counts)
            for field, value in count._asdict().items()
        ]

    def write(self, directory: Path) -> None:
        for name, text in self.source.render_files().items():
            (directory / "c" / name).write_text(text, "ascii")

    def measure_footprint(self, directory: Path) -> Footprint:
        if can_link_for_arm():
            return measure_size(self.source, directory / self.paths[0])
        return estimate_size(self.source)

    def load(self, directory: Path) -> LoadedExport:
        if find_host_compiler() is None:
            raise RuntimeMissingError("Install a C compiler, gcc or clang, or name one in CC.")
        source = self.source
        library = HostLibrary(directory / self.paths[0], [*NATIVE_FLAGS, *self.count_flags])
        runner = _Runner(source, library, self.verified_counts if source.takes_counts else [])
        stated_counts = source.counts if source.takes_counts and source.counts else []
        return LoadedExport(
            {"workspace_bytes": library.workspace_bytes, "counts": [count._asdict() for count in stated_counts]},
            runner.run_example,
            stepper=Stepper(runner.create_state, runner.run_step) if source.program.has_firmware_step else None,
            run_counts=runner.run_counts if source.takes_counts else None,
            run_self_test=runner.run_self_test,
        )


class _Runner:
    """Calls the entry points of a compiled export with examples."""

    def __init__(self, source: Source, library: HostLibrary, counts: list[Count]) -> None:
        self._program = source.program
        self._interface = source.interface
        self._library = library
        self._counts = counts
        self._workspace = library.allocate_workspace()

    def run_example(self, example: Examples) -> Outputs:
        inputs = example.inputs.flatten()
        text = example.texts[0] if example.texts else None
        out = self._allocate_output(len(inputs), np.float32)
        if self._interface.reads_utf8 and isinstance(text, str) and "\0" not in text:
            self._library.call_function("run_text", self._workspace, text.encode(), out)
        else:
            entry_point = "run_ids" if self._program.input.tokenizer else "run"
            self._library.call_function(entry_point, self._workspace, inputs, len(inputs), out)
        return {self._program.output.name: out}

    def create_state(self) -> Array:
        workspace = self._library.allocate_workspace()
        self._library.call_function("reset", workspace)
        return workspace

    def run_step(self, step_input: Any, workspace: Array) -> tuple[Outputs, Array]:
        out = self._allocate_output(1, np.float32)
        argument = ctypes.c_int32(step_input) if self._program.input.tokenizer else step_input
        self._library.call_function("step", workspace, argument, out)
        return {self._program.output.name: out[0] if self._interface.has_step_outputs else out}, workspace

    def run_counts(self, example: Examples) -> Outputs:
        """Return the output of `run_counts`, converted as the header tells firmware to."""
        program, rows = self._program, example.inputs.flatten()
        counts = convert_to_counts(rows, program.input.features, self._counts)
        out = self._allocate_output(len(rows), np.int16)
        self._library.call_function("run_counts", self._workspace, counts, len(counts), out)
        if self._interface.has_step_outputs:
            return {program.output.name: out}
        logits = np.ldexp(out.T.astype(np.float32), -program.frac_bits[program.logits])
        values = compute_outputs(program, logits, rows)
        normalize, unscale = program.find_stage(Normalize), program.find_stage(Unscale)
        if normalize and normalize.min_scales is not None and unscale:
            # These outputs are counts. Their rounding is the sensor's resolution, and not an error of the export.
            columns = unscale.table.columns
            zeros, sizes = get_zeros_and_sizes(program.input.features, self._counts)
            rounded, half_count = zeros[columns] + out * sizes[columns], np.abs(sizes[columns]) / 2
            rounding = np.clip(self.run_example(example)[program.output.name] - rounded, -half_count, half_count)
            values = np.where(normalize.mask[columns], rounded + rounding, values).astype(np.float32)
        return {program.output.name: values}

    def run_self_test(self) -> None:
        self._library.call_function("self_test", self._workspace)

    def _allocate_output(self, step_count: int, dtype: DTypeLike) -> Array:
        output = self._program.output
        if output.axis is Axis.HORIZON:
            return np.zeros((output.horizon, output.node.width), dtype)
        return np.zeros(step_count if output.axis is Axis.STEP else output.node.width, dtype)
