"""The results in "Choosing a cell": `python -m benchmarks.choosing`.

The task is agreement. "The cat, which ..., " is followed by "was", and "the cats, which ..., " by "were".
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rnnbuild

SEEDS = (0, 1, 2)
NOUNS = ("cat", "dog", "bird", "girl", "boy", "king", "cook", "poet")
FILLERS = "ate saw liked chased fish apples milk trees near old quickly and then a some very".split()  # noqa: SIM905
CELLS = {
    "RNN": {"cell": "rnn"},
    "GRU, `reset: none`": {"cell": "gru", "gates": {"reset": "none"}},
    "GRU": {"cell": "gru"},
    "LSTM": {"cell": "lstm"},
}


class Experiment(NamedTuple):
    model: dict[str, Any]
    distance: int = 10  # The maximum word count between the noun and its verb. The minimum is half of it.
    examples: int = 2000
    train: dict[str, Any] = {}  # noqa: RUF012
    noun_follows_verb: bool = False  # "Was the ... cat": then it is the verb that is tagged.


def generate_sentences(experiment: Experiment, count: int, rng: np.random.Generator) -> str:
    lines = []
    for plural in rng.integers(2, size=count):
        between = list(rng.choice(FILLERS, rng.integers(experiment.distance // 2, experiment.distance + 1)))
        noun, verb = rng.choice(NOUNS) + "s" * plural, ("was", "were")[plural]
        if experiment.noun_follows_verb:
            lines.append("\n".join([f"_ {verb}", *(f"{word} other" for word in ("the", *between, noun)), ""]))
        else:
            lines.append(f"{verb} the {noun} , which {' '.join(between)} ,")
    return "\n".join(lines)


def measure_accuracy(experiment: Experiment, seed: int) -> tuple[float, float]:
    """Return the test accuracy, or NaN if training diverged, and the training time in seconds."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)  # Each core has a run of its own.
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as directory:
        data: dict[str, Any] = {"validation": 0, "spelling": False, "min_count": 1}
        for split, count in (("train", experiment.examples), ("test", 1000)):
            (path := Path(directory, f"{split}.txt")).write_text(generate_sentences(experiment, count, rng))
            data[split] = path
        head = "tag" if experiment.noun_follows_verb else {"type": "classify", "pool": "last"}
        model = {"units": 32, "embedding": 16, "dropout": 0, "token_dropout": 0, "head": head} | experiment.model
        train = {"epochs": 32_000 // experiment.examples, "learning_rate": 0.01, "seed": seed} | experiment.train
        try:
            run = rnnbuild.fit({"data": data, "model": model, "train": train}, Path(directory, "run"), quiet=True)
        except rnnbuild.RnnbuildError as error:
            assert "finite" in str(error)
            return np.nan, np.nan
        verbs = [run.metrics["scores"]["test"]["by_class"][verb] for verb in ("was", "were")]
        return np.mean([metrics["recall"] for metrics in verbs]), run.metrics["seconds"]


def define_experiments() -> dict[str, dict[str, dict[str, Experiment]]]:
    relu = {"cell": "rnn", "gates": {"activation": "relu"}}
    return {
        "Cell, by distance": {
            name: {str(n): Experiment(cell, n) for n in (10, 40, 100)} for name, cell in CELLS.items()
        },
        "ReLU RNN, by SGD's rate": {
            name: {
                str(rate): Experiment(relu, train={"optimizer": "sgd", "learning_rate": rate, "clipnorm": limit})
                for rate in (0.01, 0.03, 0.1, 0.3)
            }
            for name, limit in (("`clipnorm: 1`", 1), ("No clipping", None))
        },
        "The noun follows the verb": {
            name: {"GRU": Experiment({"cell": "gru", "bidirectional": bidirectional}, noun_follows_verb=True)}
            for name, bidirectional in (("One direction", False), ("Two directions", True))
        },
        "LSTM, by depth": {
            name: {
                str(n): Experiment({"cell": "lstm", "units": 16, "depth": n, "residual": residual}) for n in (2, 12, 32)
            }
            for name, residual in (("Plain", False), ("`residual`", True))
        },
        "At distance 20, by examples": {
            name: {f"{n:,}": Experiment(CELLS[name] | {"units": 64}, 20, n) for n in (64, 16_000)}
            for name in ("GRU", "LSTM")
        },
    }


def main() -> None:
    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:
        pending = {
            title: {
                row: {
                    key: [pool.submit(measure_accuracy, experiment, seed) for seed in SEEDS]
                    for key, experiment in entries.items()
                }
                for row, entries in rows.items()
            }
            for title, rows in define_experiments().items()
        }
        for title, rows in pending.items():
            columns = next(iter(rows.values()))
            print(f"\n| {title} | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
            for row, entries in rows.items():
                cells = []
                for futures in entries.values():
                    scores, seconds = np.array([future.result() for future in futures]).T
                    cells.append(", ".join("diverged" if np.isnan(score) else f"{100 * score:.0f}" for score in scores))
                    cells[-1] += f" in {seconds.mean():.1f} s" * ("examples" in title)
                print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
