"""Assigns each stored value, packed weight and gradient an offset in a kernel's buffers. Sizes count floats."""

from enum import Enum, auto
from typing import NamedTuple

from rnnbuild.graph.equations import Weight
from rnnbuild.graph.nodes import Node, Op
from rnnbuild.kernels.codegen.schedule import KernelSchedule, Phase
from rnnbuild.kernels.codegen.target import CpuTarget
from rnnbuild.utils.arrays import ceil_div, round_up

CACHE_LINE_FLOATS = 16  # Floats in a cache line.


class Region(Enum):
    """A buffer with one row per example for each step that it spans. The fewer steps, the better it stays in cache."""

    STEP = auto()  # One step.
    CHUNK = auto()  # The steps of one chunk.
    TAPE = auto()  # All steps: the activations that the forward kernel saves for the backward kernel.
    CARRY = auto()  # One row per example: its state, or the gradient of its state.


class Location(NamedTuple):
    region: Region
    offset: int  # Within each row.


def compute_row_stride(width: int) -> int:
    """Return `width` rounded up to an odd number of cache lines, so that rows do not map to the same cache set."""
    if width == 0:
        return 0
    return (ceil_div(width, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS


class BufferLayout:
    def __init__(
        self, schedule: KernelSchedule, weights: tuple[Weight, ...], carry_width: int, target: CpuTarget
    ) -> None:
        self.carry_width = carry_width
        self.locations: dict[Node, Location] = {}
        region_widths = dict.fromkeys(Region, 0) | {Region.CARRY: carry_width}
        for node, phases in reversed(schedule.stored_nodes.items()):
            region = _select_region(phases)
            self.locations[node] = Location(region, region_widths[region])
            region_widths[region] += round_up(node.width, target.lanes)
        self.row_strides = {region: compute_row_stride(width) for region, width in region_widths.items()}

        # A matrix is packed once for the forward matmul, and once more if its transpose is used.
        weight_uses = {(node.op, node.name) for nodes in schedule.nodes_by_stage.values() for node in nodes}
        self.packed_offsets: dict[tuple[Op, str], int] = {}
        self.packed_size = 0
        self.gradient_offsets: dict[str, int] = {}
        self.gradients_size = 0
        for weight in weights:
            if weight.rows is None:
                packed_sizes = {Op.VECTOR: weight.width}
            else:
                packed_sizes = {Op.MATMUL: weight.rows * round_up(weight.width, target.panel_width)}
                if (Op.MATMUL_TRANSPOSED, weight.name) in weight_uses:
                    packed_sizes[Op.MATMUL_TRANSPOSED] = weight.width * round_up(weight.rows, target.panel_width)
            for op, size in packed_sizes.items():
                self.packed_offsets[op, weight.name] = self.packed_size
                self.packed_size += round_up(size, CACHE_LINE_FLOATS)
            self.gradient_offsets[weight.name] = self.gradients_size
            self.gradients_size += (weight.rows or 1) * compute_row_stride(weight.width)

    def get_location(self, node: Node) -> Location:
        """Return the location of a stored node, or of a slice of one."""
        if node.op is Op.SLICE:
            region, offset = self.locations[node.args[0]]
            return Location(region, offset + node.offset)
        return self.locations[node]


def _select_region(phases: set[Phase]) -> Region:
    """Return the smallest region that keeps a value alive through all of `phases`."""
    if min(phases) <= Phase.FORWARD < max(phases):
        return Region.TAPE
    if phases in ({Phase.FORWARD}, {Phase.BACKWARD}):
        return Region.STEP
    return Region.CHUNK
