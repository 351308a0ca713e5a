"""The index rule of each `EdgePolicy`, as graphs of integers."""

from rnnbuild.compiler.graphs import make_placeholder, take_maximum, take_minimum
from rnnbuild.compiler.ir import EdgePolicy, Frame
from rnnbuild.graph.nodes import Node, make_constant


def build_patch_frame(source: Node, size: int, edge: EdgePolicy, row_count: int | None = None) -> Frame:
    """Return the frame that concatenates `size` rows. Any constant `row_count` of `source` must be a multiple of it."""
    length, position = make_placeholder("length", 1), make_placeholder("position", 1)
    result = make_placeholder("patch", size * source.width)
    if row_count is not None:
        return Frame("patch", result, source, size, edge, length, position, position, make_constant(row_count // size))

    last_row = length - 1
    last_step = last_row / size
    if edge is EdgePolicy.ZEROS:
        row_index = take_minimum(position, last_row)
    else:
        # From `first_shifted` on, positions move back by the overlap, so that the last patch ends at the last row.
        last_start = last_step * size
        overlap = last_start + size - length
        first_shifted = take_minimum(last_start, size) if edge is EdgePolicy.OVERLAP_FIRST else last_start
        is_shifted = take_minimum(take_maximum(position + 1 - first_shifted, 0), 1)
        row_index = take_maximum(take_minimum(position - is_shifted * overlap, last_row), 0)
    return Frame("patch", result, source, size, edge, length, position, row_index, last_step + 1)


def build_window_frame(source: Node, window: int, row_count: int) -> Frame:
    """Return the frame that selects the last `window` rows, with the first of them repeated up to `row_count`."""
    length, position = make_placeholder("length", 1), make_placeholder("position", 1)
    offset_from_end = position - row_count
    if row_count > window:
        offset_from_end = take_maximum(offset_from_end, -window)
    return Frame(
        "window",
        make_placeholder("window", source.width),
        source,
        size=1,
        edge=EdgePolicy.LAST_WINDOW,
        length=length,
        position=position,
        row_index=take_maximum(length + offset_from_end, 0),
        step_count=make_constant(row_count),
        window=window,
        row_count=row_count,
    )


def build_suffix_frame(source: Node, row_count: int) -> Frame:
    """Return the frame that moves the last `length` of `row_count` rows to the start, and then repeats the last."""
    length, position = make_placeholder("length", 1), make_placeholder("position", 1)
    row_index = take_minimum(position + row_count - length, row_count - 1)
    return Frame(
        "suffix",
        make_placeholder("suffix", source.width),
        source,
        size=1,
        edge=EdgePolicy.VALID_SUFFIX,
        length=length,
        position=position,
        row_index=row_index,
        step_count=make_constant(row_count),
        row_count=row_count,
    )
