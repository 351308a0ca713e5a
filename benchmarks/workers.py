"""The time for two local workers to sum their gradients: `python -m benchmarks.workers`."""

import json
import os
import subprocess
import sys
import time

import numpy as np

from tests.support.processes import find_free_ports

WEIGHT_COUNTS = (10_000, 100_000, 1_000_000, 10_000_000)


def run_worker() -> None:
    from rnnbuild.training.distributed import join_workers

    workers = join_workers()
    for count in WEIGHT_COUNTS:
        gradient, seconds = np.ones(count, np.float32), []
        for _ in range(20):
            start = time.perf_counter()
            workers.all_reduce(gradient)
            seconds.append(time.perf_counter() - start)
        if workers.is_chief:
            print(f"| {count:,} | {1000 * np.median(seconds):.1f} |", flush=True)


def main() -> None:
    print("| Weights | Milliseconds a step |\n|---|---|", flush=True)
    cluster = {"worker": [f"127.0.0.1:{port}" for port in find_free_ports(2)]}
    configs = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in range(2))
    for process in [
        subprocess.Popen([sys.executable, "-m", __spec__.name], env=os.environ | {"TF_CONFIG": config})
        for config in configs
    ]:
        process.wait()


if __name__ == "__main__":
    run_worker() if "TF_CONFIG" in os.environ else main()
