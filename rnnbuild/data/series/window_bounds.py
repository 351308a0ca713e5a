"""Where the windows of a sequence start and end. It is copied into the exported `run.py`, so it needs only NumPy."""

from typing import Any

import numpy as np


def compute_window_bounds(
    starts: Any, stops: Any, window: int, stride: int, cover_all_rows: bool = False, keep_short: Any = False
) -> tuple[Any, Any]:
    """Return the first row and the length of every window in the row ranges from `starts` to `stops`.

    With `cover_all_rows`, a last, shorter window has the rows that complete windows omit.
    With `keep_short`, which is one flag or one for each range, a range shorter than `window` is one window.
    """
    excess_rows = stops - starts - window
    if cover_all_rows:
        window_counts = np.maximum((excess_rows + stride - 1) // stride, 0) + 1
    else:
        window_counts = np.maximum(excess_rows // stride + 1, keep_short)
    positions = np.arange(window_counts.sum()) - np.repeat(window_counts.cumsum() - window_counts, window_counts)
    first_rows = np.repeat(starts, window_counts) + positions * stride
    lengths = np.minimum(window, np.repeat(stops, window_counts) - first_rows)
    return first_rows[lengths > 0], lengths[lengths > 0]
