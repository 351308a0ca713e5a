"""Integer rounding for sizes."""

import numpy as np

from rnnbuild.utils.arrays import ceil_div, round_up


def test_rounding_is_elementwise():
    values = np.array([-5, 0, 1, 4, 5])
    assert ceil_div(values, 4).tolist() == [-1, 0, 1, 1, 2]
    assert round_up(values, 4).tolist() == [-4, 0, 4, 4, 8]


def test_ceil_div_is_exact_beyond_float_precision():
    assert ceil_div(2**60 + 1, 2) == 2**59 + 1
