"""Time and peak memory of whole commands as a log grows: `python -m benchmarks.scale`.

Each is `rnnbuild fit` for one epoch, on windows with a stride of 1.
Peak memory is also compared with built-in Keras layers.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

ROWS = (100_000, 1_000_000, 10_000_000)
WINDOW, LABELS = 32, 4
KERAS_EQUIVALENT_MODEL = {
    "cell": "lstm",
    "patch": 1,
    "recurrent_dropout": 0,
    "head": {"type": "classify", "pool": "last"},
}
KERAS_SCRIPT = """
import sys, keras, numpy as np, polars as pl
table, (window, stride, units) = pl.read_csv(sys.argv[1]).to_numpy().astype("f"), map(int, sys.argv[2:])
data = keras.utils.timeseries_dataset_from_array(table[:, :3], table[:, 3], window, stride, batch_size=64, shuffle=True)
model = keras.Sequential([keras.layers.LSTM(units), keras.layers.Dense(4, "softmax")])
model.compile(keras.optimizers.Adam(global_clipnorm=1.0), "sparse_categorical_crossentropy")
model.fit(data, shuffle=False, verbose=0)
"""


def measure_process(*arguments: object) -> tuple[float, float, float]:
    """Return the seconds, the peak resident GiB, and the peak without shared library pages."""
    start, private = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        private = max([private, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
        time.sleep(0.005)
    assert wait_result[1] == 0
    return time.perf_counter() - start, wait_result[2].ru_maxrss / 2**20, private / 2**20


def write_log(path: Path, rows: int, has_times: bool = False) -> None:
    """Write three features and a label, or with `has_times` a time and six features."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for first in range(0, rows, ROWS[0]):  # In chunks, since a child's peak starts at this process's.
            labels = np.arange(first, min(first + ROWS[0], rows)) // 1000 % LABELS
            frame = pl.DataFrame((rng.normal(size=(len(labels), 3)) + labels[:, None]).round(3), ["x", "y", "z"])
            if has_times:
                times = np.datetime64("2024-01-01", "ms") + 20 * (first + np.arange(len(labels)))
                frame = frame.with_columns((pl.all() * 2).name.prefix("gyro_"), time=times)
            frame.with_columns(label=labels).write_csv(file, include_header=first == 0)


def measure_fit(log: Path, window: int, stride: int, model: dict[str, object], batch_size: int) -> tuple[float, ...]:
    data = {"train": log.name, "target": "label", "window": window, "stride": stride}
    spec = log.with_suffix(".yaml")
    spec.write_text(json.dumps({"data": data, "model": model, "train": {"epochs": 1, "batch_size": batch_size}}))
    return measure_process("-m", "rnnbuild", "fit", spec, "--out", tempfile.mkdtemp(dir=log.parent))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log.csv")
        print("| Rows | Columns | Seconds | Peak GiB |\n|---|---|---|---|")
        for rows, has_times in (*((rows, False) for rows in ROWS), (ROWS[-1], True)):
            write_log(log, rows, has_times)
            seconds, peak, _ = measure_fit(log, WINDOW, 1, {"units": 16, "patch": 8}, 1024)
            columns = "A date and time, 6 features, a label" if has_times else "3 features, a label"
            print(f"| {rows:,} | {columns} | {seconds:.1f} | {peak:.2f} |", flush=True)
        print("\n| LSTM: window, units | rnnbuild, resident | Keras | rnnbuild, private | Keras |\n" + "|---" * 5 + "|")
        write_log(log, ROWS[0])
        for window, stride, units in ((128, 32, 32), (500, 250, 256), (1000, 500, 512)):
            rnnbuild_usage = measure_fit(log, window, stride, KERAS_EQUIVALENT_MODEL | {"units": units}, 64)
            keras_usage = measure_process("-c", KERAS_SCRIPT, log, window, stride, units)
            peaks = [usage[index] for index in (1, 2) for usage in (rnnbuild_usage, keras_usage)]
            print(f"| {window}, {units} |", " | ".join(f"{peak:.2f}" for peak in peaks), "|")


if __name__ == "__main__":
    main()
