"""The index rules of frames, which every back end renders."""

import numpy as np
import pytest

from rnnbuild.compiler.frames import build_patch_frame, build_suffix_frame, build_window_frame
from rnnbuild.compiler.graphs import make_placeholder
from rnnbuild.compiler.interpreter import compute_row_indices, compute_step_counts
from rnnbuild.compiler.ir import EdgePolicy

ROW = make_placeholder("row", 2)


@pytest.mark.parametrize(
    ("edge", "length", "expected"),
    [
        (EdgePolicy.OVERLAP_FIRST, 7, [0, 1, 2, 1, 2, 3, 4, 5, 6]),
        (EdgePolicy.OVERLAP_LAST, 7, [0, 1, 2, 3, 4, 5, 4, 5, 6]),
        (EdgePolicy.ZEROS, 7, [0, 1, 2, 3, 4, 5, 6, 6, 6]),
        (EdgePolicy.OVERLAP_FIRST, 6, [0, 1, 2, 3, 4, 5]),
        (EdgePolicy.OVERLAP_FIRST, 2, [0, 0, 1]),
        (EdgePolicy.OVERLAP_LAST, 2, [0, 0, 1]),
    ],
)
def test_patch_frame_selects_rows_by_its_edge_policy(edge, length, expected):
    frame, lengths = build_patch_frame(ROW, 3, edge), np.array([length, 20])
    indices = compute_row_indices(frame, lengths)[0]
    assert compute_step_counts(frame, lengths).tolist() == [len(expected) // 3, 7]
    assert indices[: len(expected)].tolist() == expected
    assert set(indices[len(expected) :]) <= set(range(length))


def test_window_frame_repeats_the_first_row_of_the_window():
    indices = compute_row_indices(build_window_frame(ROW, window=4, row_count=6), np.array([10, 4, 2]))
    assert indices.tolist() == [[6, 6, 6, 7, 8, 9], [0, 0, 0, 1, 2, 3], [0, 0, 0, 0, 0, 1]]


def test_suffix_frame_moves_the_valid_rows_to_the_start():
    indices = compute_row_indices(build_suffix_frame(ROW, row_count=4), np.array([4, 2, 1]))
    assert indices.tolist() == [[0, 1, 2, 3], [2, 3, 3, 3], [3, 3, 3, 3]]
