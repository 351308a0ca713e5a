"""Describes the processor that kernels are generated for, and compiles LLVM modules for it."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import llvmlite.binding as llvm
from llvmlite import ir

from rnnbuild.errors import RnnbuildError

LANES_VARIABLE = "RNNBUILD_LANES"


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    lanes: int  # Floats in a vector register.
    register_count: int

    @property
    def vectors_per_panel(self) -> int:
        """The width of a packed matrix panel, in vectors. A tile of six rows of it uses 3/4 of the registers."""
        return self.register_count // 8

    @property
    def panel_width(self) -> int:
        """The width of a packed matrix panel, in floats."""
        return self.vectors_per_panel * self.lanes

    def create_machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=2, jit=True)

    def optimize_module(self, module: ir.Module) -> llvm.ModuleRef:
        """Return `module` parsed, verified and optimised for this target."""
        module.triple = self.triple
        parsed_module = llvm.parse_assembly(str(module))
        parsed_module.verify()
        # The generators have already vectorised and unrolled their loops.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = False
        tuning.loop_vectorization = False
        tuning.loop_interleaving = False
        pass_builder = llvm.create_pass_builder(self.create_machine(), tuning)
        pass_builder.getModulePassManager().run(parsed_module, pass_builder)
        return parsed_module


class JitLibrary:
    """A compiled module. Its machine code is freed when this object is garbage collected."""

    def __init__(self, module: ir.Module, target: CpuTarget, **external_addresses: int) -> None:
        """`external_addresses` has the address of each function that `module` declares but does not define."""
        self._module = module
        optimized_module = target.optimize_module(module)
        self._engine = llvm.create_mcjit_compiler(optimized_module, target.create_machine())
        for function in optimized_module.functions:
            if function.name in external_addresses:
                self._engine.add_global_mapping(function, external_addresses[function.name])
        self._engine.finalize_object()
        self._addresses: dict[str, int] = {}

    def get_address(self, name: str) -> int:
        """Return the address of the function `name`."""
        if name not in self._addresses:
            self._addresses[name] = self._engine.get_function_address(name)
        return self._addresses[name]

    def get_function(self, name: str) -> Callable[..., None]:
        """Return the function `name` as a Python callable."""
        return wrap_native_function(self.get_address(name), len(self._module.get_global(name).args))


@lru_cache(maxsize=1024)
def wrap_native_function(address: int, argument_count: int) -> Callable[..., None]:
    """Return a callable that accepts addresses and sizes as Python integers, and releases the GIL while it runs."""
    # An int64 is passed like a pointer, and ctypes converts to c_void_p a third faster than to c_int64.
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def get_host_target() -> CpuTarget:
    """Return the target for this machine, with the lane count of RNNBUILD_LANES if that is set."""
    return _detect_host_target(os.environ.get(LANES_VARIABLE))


@cache
def _detect_host_target(requested_lanes: str | None) -> CpuTarget:
    if requested_lanes not in (None, "4", "8", "16"):
        raise RnnbuildError(f"{LANES_VARIABLE} must be 4, 8 or 16, but got {requested_lanes!r}.")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features()
    is_arm = triple.startswith(("aarch64", "arm64"))
    if requested_lanes:
        lanes = int(requested_lanes)
    elif features.get("avx512f"):
        lanes = 16
    elif features.get("avx"):
        lanes = 8
    else:
        lanes = 4
    if lanes == 4 and not is_arm:
        return CpuTarget(triple, "x86-64", "", lanes, register_count=16)  # SSE2, which has no fused multiply-add.
    register_count = 32 if is_arm or lanes == 16 else 16
    return CpuTarget(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, register_count)
