"""All memory that the C uses besides its stack: the members of one struct that the caller owns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rnnbuild.compiler.backends.c.literals import get_c_type
from rnnbuild.compiler.backends.c.weights import pad_to_vectors
from rnnbuild.compiler.ir import Program
from rnnbuild.utils.arrays import ceil_div

FLOAT_BYTES = 4
COUNTER_BYTES = 4


class Member(NamedTuple):
    name: str
    dtype: DTypeLike
    width: int = 0  # 0 if it is not an array.
    is_per_step: bool = False  # Whether it has a copy for each step of the sequence.

    def format_declaration(self, macro_prefix: str) -> str:
        step_dimension = f"[{macro_prefix}_MAX_PATCHES]" if self.is_per_step else ""
        width_dimension = f"[{self.width}]" if self.width else ""
        return f"{get_c_type(self.dtype)} {self.name}{step_dimension}{width_dimension};"

    @property
    def byte_count(self) -> int:
        """Of one copy."""
        return np.dtype(self.dtype).itemsize * max(self.width, 1)


@dataclass
class Workspace:
    """The renderer of each stage adds the members that it needs."""

    program: Program
    state: list[Member] = field(default_factory=list)  # Zero at the start of a sequence.
    buffers: list[Member] = field(default_factory=list)
    scratch: dict[str, list[Member]] = field(default_factory=dict)  # By stage. All stages share this memory.

    @property
    def scalar_type(self) -> DTypeLike:
        return np.int16 if self.program.is_quantized else np.float32

    @property
    def accumulator_type(self) -> DTypeLike:
        return np.int32 if self.program.is_quantized else np.float32

    @property
    def limits_length(self) -> bool:
        """Whether `MAX_STEPS` determines its size."""
        return any(member.is_per_step for member in self.buffers)

    @property
    def stored_state_count(self) -> int:
        """The number of copies of the state that `step` keeps. With 0, it updates the state in place."""
        plan = self.program.stream_plan
        if self.program.is_streaming and plan.has_step and (plan.patch > 1 or plan.state_count > 1):
            return plan.phase_count * plan.state_count
        return 0

    def make_array(self, name: str, width: int, is_per_step: bool = False) -> Member:
        """Return an array of scalars that is padded for vector access."""
        return Member(name, self.scalar_type, pad_to_vectors(width), is_per_step)

    def add_state(self, member: Member) -> str:
        """Add `member` to the state, and return its C expression."""
        self.state.append(member)
        return f"w->state.{member.name}"

    def add_buffer(self, member: Member) -> str:
        """Add `member` outside the state, and return its C expression."""
        self.buffers.append(member)
        return f"w->{member.name}"

    def compute_sizes(self, max_steps: int) -> dict[str, int]:
        """Return the bytes of each part, without padding for alignment."""
        patch_count = ceil_div(max_steps, self.program.patch_size)
        state_bytes = _count_bytes(self.state)
        scratch_bytes = max(map(_count_bytes, self.scratch.values()))
        return {
            "state": state_bytes,
            "states for step": state_bytes * self.stored_state_count,
            "scratch buffers": scratch_bytes + _count_bytes([m for m in self.buffers if not m.is_per_step]),
            "per-step buffers": patch_count * _count_bytes([m for m in self.buffers if m.is_per_step]),
            **get_window_sizes(self.program, np.dtype(self.scalar_type).itemsize),
        }


def get_window_sizes(program: Program, push_item_size: int) -> dict[str, int]:
    """Return the bytes of each buffer of rows, with its counter. A value passed to `push` has `push_item_size`."""
    value_count = (program.stream_plan.window or 0) * len(program.input.features)
    sizes = {}
    if program.has_stored_window_step:
        sizes["window for step"] = FLOAT_BYTES * value_count + COUNTER_BYTES
    if program.stream_plan.has_push:
        sizes["window for push"] = push_item_size * value_count + COUNTER_BYTES
    return sizes


def _count_bytes(members: list[Member]) -> int:
    return sum(member.byte_count for member in members)
