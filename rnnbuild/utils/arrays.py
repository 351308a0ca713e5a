"""The NumPy array alias, and limits and integer rounding for sizes."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

MAX_STEPS = 1_000_000  # The length limit of one sequence.


def ceil_div[T: (int, Array)](dividend: T, divisor: int) -> T:
    """Return `dividend / divisor` rounded up, in integer arithmetic. An array is divided elementwise."""
    return -(-dividend // divisor)


def round_up[T: (int, Array)](value: T, multiple: int) -> T:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple
