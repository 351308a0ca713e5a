"""Times candidates in interleaved rounds, so that all run under the same machine load."""

import gc
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

PAUSE_SECONDS = 0.03  # Long enough for the previous candidate's threads to stop spinning.


class Timing(NamedTuple):
    median: float  # Seconds.
    spread: float  # The interquartile range, as a fraction of the median.


def time_interleaved(
    candidates: Mapping[str, Callable[[], Any]], rounds: int, seconds_per_round: float
) -> dict[str, Timing]:
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for call in candidates.values():
        call()  # The first call compiles.
    gc.collect()
    gc.freeze()  # Otherwise a collection during one candidate would traverse the others' graphs.
    for _ in range(rounds):
        for name, call in candidates.items():
            time.sleep(PAUSE_SECONDS)
            end = (now := time.perf_counter()) + seconds_per_round
            while (start := now) < end:
                call()
                times[name].append((now := time.perf_counter()) - start)
    quartiles = {name: np.percentile(samples, [25, 50, 75]) for name, samples in times.items()}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}


class Table:
    """Prints Markdown. The first candidate is rnnbuild, and the others are its baselines."""

    def __init__(self, title: str, factor: float) -> None:
        self._title, self._factor, self._ratios = title, factor, []

    def add_row(self, name: str, timings: Mapping[str, Timing], extra: Mapping[str, str] | None = None) -> None:
        own_median, *baseline_medians = (timing.median for timing in timings.values())
        values = {
            name: f"{timing.median * self._factor:.3g} ±{timing.spread / 2:.0%}" for name, timing in timings.items()
        }
        values |= {"Speedup": f"{min(baseline_medians) / own_median:.2f}", **(extra or {})}
        if not self._ratios:
            column_count = self._title.count("|") + 1 + len(values)
            print(f"\n| {self._title} | {' | '.join(values)} |\n{'|---' * column_count}|")
        print(f"| {name} | {' | '.join(values.values())} |", flush=True)
        self._ratios.append(min(baseline_medians) / own_median)

    def print_geometric_mean(self) -> None:
        print(f"\nGeometric mean of the ratios: {np.exp(np.mean(np.log(self._ratios))):.2f}")
