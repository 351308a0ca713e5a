"""Runs C compilers, and measures the generated C on a Cortex-M4."""

import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rnnbuild.errors import RnnbuildError

ARM_GCC, ARM_SIZE = "arm-none-eabi-gcc", "arm-none-eabi-size"
CORTEX_M4_FLAGS = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16")
MIN_SIZE_FLAGS = (
    "-std=c99",
    "-Os",
    "-ffunction-sections",
    "-fdata-sections",
    "-Wl,--gc-sections",
    "--specs=nano.specs",
)
LIBRARY_STACK_BYTES = 48  # Assumed for memcpy and the compiler's arithmetic routines, whose frames are not reported.
ERROR_LINE_COUNT = 8


class LinkedSize(NamedTuple):
    flash: int
    workspace: int
    stack: int


def run_tool(command: list[str], directory: str | None = None) -> str:
    """Run `command` in `directory` and return its standard output, or raise with the end of its standard error."""
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, cwd=directory)
    if process.returncode:
        error_tail = "\n".join(process.stderr.strip().splitlines()[-ERROR_LINE_COUNT:])
        raise RnnbuildError(f"{command[0]} failed with status {process.returncode}.\n{error_tail}")
    return process.stdout


@cache
def can_link_for_arm() -> bool:
    """Return whether the Arm compiler and its C library, which is packaged separately, are both installed."""
    return bool(shutil.which(ARM_GCC)) and Path(run_tool([ARM_GCC, "-print-file-name=nano.specs"]).strip()).is_file()


def measure_linked_size(source: Path, entry_points: list[str]) -> LinkedSize:
    """Return the sizes of a program with only the code and data that `entry_points` reach."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "program.c").write_text(f'#include "{source.name}"\n{source.stem}_workspace measured;\n')
        flags = [*CORTEX_M4_FLAGS, *MIN_SIZE_FLAGS, "-nostartfiles", "-fcallgraph-info=su"]
        flags += ["-iquote", str(source.parent.absolute()), f"-Wl,-e,{entry_points[0]}"]
        flags += (f"-Wl,-u,{symbol}" for symbol in (*entry_points, "measured"))
        run_tool([ARM_GCC, *flags, "program.c", "-o", "program.elf"], directory)
        text, data, bss = map(int, run_tool([ARM_SIZE, "program.elf"], directory).splitlines()[1].split()[:3])
        call_graph = next(Path(directory).glob("*.ci")).read_text("utf-8", "replace")
    return LinkedSize(text + data, data + bss, _compute_max_stack(call_graph, entry_points))


def _compute_max_stack(call_graph: str, entry_points: list[str]) -> int:
    """Return the stack bytes of the deepest call path in the output of `-fcallgraph-info=su`."""
    frame_sizes = dict(re.findall(r'node: \{ title: "([^"]+)" label: "[^"]*\\n(\d+) bytes', call_graph))
    calls = re.findall(r'edge: \{ sourcename: "([^"]+)" targetname: "([^"]+)"', call_graph)

    def compute_depth(function: str) -> int:
        callee_depths = (compute_depth(callee) for caller, callee in calls if caller == function)
        return int(frame_sizes.get(function, LIBRARY_STACK_BYTES)) + max(callee_depths, default=0)

    return max(map(compute_depth, entry_points))
