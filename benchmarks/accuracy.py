"""Test scores from scratch: `python -m benchmarks.accuracy DATA_DIRECTORY [NAME ...]`.

Trains each spec in `specs/`, whose paths are relative to the data directory. If it differs, also trains
the default spec, which sets only the data, cell, direction and head.
"""

import gzip
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import yaml

import rnnbuild

SPECS = Path(__file__).with_name("specs")
SEEDS = (0, 1, 2)
LONG_RUN_SECONDS = 300  # A run that takes longer is not repeated with the other seeds.
TARGETS = {
    "japanese_vowels": ("accuracy", 0.97),
    "sst2": ("accuracy", 0.824),
    "trec6": ("accuracy", 0.90),
    "waimai_10k": ("accuracy", 0.90),
    "hapt_raw": ("accuracy", 0.90),
    "ud_english_lines": ("accuracy", 0.96),
    "conll2000": ("span_f1", 0.925),
    "etth1": ("scaled_mse", 0.36),
    "tinyshakespeare": ("loss", 1.50),
    "ptb": ("perplexity", 100),
}


def write_hapt_table(directory: Path, destination: Path) -> Path:
    """Write the recordings as one table. `labels.txt` has inclusive spans from 1. Activities above 6 become 0."""
    spans = np.loadtxt(directory / "labels.txt", int)
    lines = ["person,x,y,z,activity"]
    for path in sorted(directory.glob("acc_exp*")):
        experiment, person = map(int, re.findall(r"\d+", path.name))
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows = [",".join(line.split()) for line in content.decode().splitlines()]
        activities = np.zeros(len(rows), int)
        for _, _, activity, first, last in spans[(spans[:, 0] == experiment) & (spans[:, 2] <= 6)]:
            activities[first - 1 : last] = activity
        lines += (f"{person},{row},{activity}" for row, activity in zip(rows, activities, strict=True))
    destination.write_text("\n".join(lines))
    return destination


def read_spec(name: str, data: Path, temporary_directory: Path) -> dict[str, Any]:
    spec = yaml.safe_load((SPECS / f"{name}.yaml").read_text())
    for split in ("train", "validation", "test"):
        if isinstance(spec["data"].get(split), str):
            spec["data"][split] = data / spec["data"][split]
    if name.startswith("hapt"):
        spec["data"]["train"] = write_hapt_table(spec["data"]["train"], temporary_directory / "hapt.csv")
    return spec


def get_default_spec(spec: dict[str, Any]) -> dict[str, Any]:
    model = {key: value for key, value in spec["model"].items() if key in ("cell", "bidirectional", "head")}
    if isinstance(model["head"], dict):  # A horizon is part of the task, and not a setting.
        model["head"] = {key: value for key, value in model["head"].items() if key in ("type", "horizon")}
    return {"data": spec["data"], "model": model}


def measure_scores(spec: dict[str, Any], metric: str, temporary_directory: Path) -> str:
    scores, seconds = [], []
    for seed in SEEDS:
        start = time.perf_counter()
        run = rnnbuild.fit(spec, tempfile.mkdtemp(dir=temporary_directory), settings=[f"train.seed={seed}"], quiet=True)
        seconds.append(time.perf_counter() - start)
        scores.append(run.metrics["scores"]["test"]["metrics"][metric])
        if seconds[0] > LONG_RUN_SECONDS:
            break
    return f"**{np.mean(scores):.4g}** ({', '.join(f'{score:.4g}' for score in scores)}) | {np.mean(seconds):.0f} s"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
def main(data: Path, names: tuple[str, ...]) -> None:
    print("| Data | Metric | Target | Score (each seed) | Time | Default spec | Time |\n|---|---|---|---|---|---|---|")
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory() as directory:
            (metric, target), temporary_directory = TARGETS[name], Path(directory)
            spec = read_spec(name, data.absolute(), temporary_directory)
            tuned = measure_scores(spec, metric, temporary_directory)
            default_result = (
                "the same spec |"
                if get_default_spec(spec) == spec
                else measure_scores(get_default_spec(spec), metric, temporary_directory)
            )
            print(f"| `{name}` | {metric} | {target} | {tuned} | {default_result} |", flush=True)


if __name__ == "__main__":
    main()
