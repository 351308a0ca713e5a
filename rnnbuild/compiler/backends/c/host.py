"""Compiles the generated C for the host, and calls it through ctypes."""

import ctypes
import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rnnbuild.compiler.backends.c.toolchain import run_tool
from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.arrays import Array

NATIVE_FLAGS = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ()


def find_host_compiler() -> list[str] | None:
    """Return the compiler's command, or None. A `CC` that targets another processor is ignored."""
    command = shlex.split(os.environ.get("CC", ""))
    if command and not shutil.which(command[0]):
        return None
    if command and run_tool([*command, "-dumpmachine"]).startswith(platform.machine().replace("AMD64", "x86_64")):
        return command
    return next(([name] for name in ("cc", "gcc", "clang") if shutil.which(name)), None)


class HostLibrary:
    """An export as a shared library. Entry points are named without the export's prefix."""

    def __init__(self, source: Path, flags: Sequence[str] = NATIVE_FLAGS) -> None:
        self._name = source.stem
        compiler = find_host_compiler()
        assert compiler
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            size_source, library_path = Path(directory, "size.c"), Path(directory, "model.so")
            size_source.write_text(
                f'#define {self._name.upper()}_APPLIES_OFFSETS\n#include "{self._name}.h"\n'
                f"int get_workspace_size(void) {{ return sizeof({self._name}_workspace); }}\n"
            )
            options = ["-std=c99", "-O2", "-shared", "-fPIC", *flags, "-iquote", str(source.parent)]
            run_tool([*compiler, *options, str(source), str(size_source), "-o", str(library_path)])
            self._library = ctypes.CDLL(str(library_path))
        self.workspace_bytes: int = self._library.get_workspace_size()

    def allocate_workspace(self, extra_bytes: int = 0) -> Array:
        """Return zeroed, aligned memory for a workspace and `extra_bytes` after it."""
        return np.zeros((self.workspace_bytes + extra_bytes) // 8 + 1, np.int64)

    def get_function(self, entry_point: str) -> Any:
        """Return the ctypes function for `entry_point`."""
        return getattr(self._library, f"{self._name}_{entry_point}")

    def call_function(self, entry_point: str, *arguments: Any) -> int:
        """Return the result of `entry_point`, or raise if it is negative. Arrays are passed as pointers."""
        c_arguments = (ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments)
        if (status := self.get_function(entry_point)(*c_arguments)) < 0:
            raise RnnbuildError(f"The C function {self._name}_{entry_point} failed with status {status}.")
        return status
