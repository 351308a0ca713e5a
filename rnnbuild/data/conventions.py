"""How the training files were read. A run stores this, and applies it where a new file is ambiguous.

Each default is the behaviour of format 1, which stored none of these fields. This module is copied into the exported
`run.py`, so it needs only NumPy.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

DAY_SECONDS = 86_400.0
MIN_GAP_FACTOR = 3.0
LONG_PAUSE = 1.5  # In intervals: nearer to two than to one.
MAX_INTERVAL_RATIO = 1.2  # Wide enough for months of 28 to 31 days, and for a sensor's clock error.
MAX_CLOSURE_DAYS = 11
MAX_OVERLAP_FRACTION = 0.1  # Of the shorter file. Consecutive exports can repeat a few rows.
MAX_CONSECUTIVE_CLOSURES = 2  # A weekend and then a holiday. More are a longer sampling interval.


def find_long_runs(flags: Any, min_length: int) -> Any:
    """Return whether each of `flags` is one of at least `min_length` consecutive true values."""
    indices = np.flatnonzero(flags)
    run_ids = np.cumsum(np.diff(indices, prepend=-2) > 1)
    is_in_run = np.zeros(len(flags), bool)
    is_in_run[indices] = np.bincount(run_ids)[run_ids] >= min_length
    return is_in_run


@dataclass
class Sampling:
    """The timing of the training rows, in the unit of the time column (seconds, for dates)."""

    interval_range: tuple[float, float] | None = None  # The smallest and largest typical interval of any group.
    regular: bool = False  # Whether rows lie on a grid, so that an absent row can be recognised.
    log_spread: float = 0.0  # The interquartile range of the intervals' logarithms.
    gap_factor: float = MIN_GAP_FACTOR  # A pause of more typical intervals than this is a gap.
    day_length: float = DAY_SECONDS
    opening_times: list[float] = field(default_factory=list)  # Times of day at which recurring closures end.

    def get_interval_tolerance(self, pause_count: int) -> float:
        """Return how far the logarithm of an interval estimated from `pause_count` pauses may be from training's."""
        standard_errors = 0 if self.regular else 4 * self.log_spread / math.sqrt(pause_count)
        return math.log(MAX_INTERVAL_RATIO) + standard_errors

    def get_resolution(self) -> float:
        """Return the width of the slots in which opening times are compared: an interval, and at least a minute."""
        return max(self.interval_range[0] if self.interval_range else 0, self.day_length / (24 * 60))

    def find_closures(self, times: Any, pauses: Any) -> Any:
        """Return whether the pause before each of `times` is a night, a weekend or a holiday."""
        is_closure, day = np.zeros(len(times), bool), self.day_length
        if self.opening_times and self.interval_range:
            is_long = (pauses > LONG_PAUSE * self.interval_range[0]) & (pauses <= MAX_CLOSURE_DAYS * day)
            distances = np.abs((times[is_long, None] - self.opening_times + day / 2) % day - day / 2)
            is_closure[is_long] = (distances <= self.get_resolution() / 2).any(axis=1)
        return is_closure & ~find_long_runs(is_closure, MAX_CONSECUTIVE_CLOSURES + 1)


@dataclass
class Conventions:
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None  # One of `dates.DATES`.
    sampling: Sampling = field(default_factory=Sampling)
    joins_files: bool = False  # Whether a window may span two files where one continues the other.
    joins_ungrouped_files: bool = False  # Whether files with no group column are one series if their times continue.
    # For the `labelled` format: the fractions of training texts whose first, and second, word looks like a label.
    label_word_rates: tuple[float, float] = (0.0, 0.0)


def number_series(file_times: list[Any], sampling: Sampling, is_forecast: bool) -> Any:
    """Return a number for each file, given its times. Files that continue one another have the same number."""
    starts, ends = (np.array([extreme(times) for times in file_times]) for extreme in (np.min, np.max))
    order = np.lexsort((ends, starts))
    starts, ends = starts[order], ends[order]
    pauses, spans = starts[1:] - ends[:-1], ends - starts
    steps = np.diff(np.unique(np.concatenate(file_times)))
    overlap = MAX_OVERLAP_FRACTION * np.minimum(spans[1:], spans[:-1]) * is_forecast
    if not len(steps) or (pauses < -overlap).any() or not np.diff(starts).all():
        return np.arange(len(order))  # Parallel recordings: which continues which is unknown.
    interval = np.median(steps)
    continues = pauses <= MIN_GAP_FACTOR * interval
    if is_forecast:
        # Across a closure, such as the night between two daily files that start at the same time of day.
        day = sampling.day_length
        is_same_time = np.abs((np.diff(starts) + day / 2) % day - day / 2) <= interval / 2
        is_brief = (pauses <= MAX_CLOSURE_DAYS * day) & (np.diff(starts) > day / 2)
        continues |= is_same_time & is_brief
        continues |= [sampling.find_closures(starts[1:][[i]], pauses[[i]])[0] for i in range(len(pauses))]
        continues |= 2 * continues.sum() >= len(continues)  # An absent file among consecutive ones is a gap.
    return np.append(0, np.cumsum(~continues))[order.argsort()]
