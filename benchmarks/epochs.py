"""Whole epochs on real data, one for each head: `python -m benchmarks.epochs DATA_DIRECTORY [NAME ...]`.

An epoch of `rnnbuild fit` includes shuffling, batching and the weight average. The baselines get the same batches
precomputed. Options that built-in layers lack are off for all.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.accuracy import read_spec
from benchmarks.baselines import BASELINES
from benchmarks.timing import Table, time_interleaved
from rnnbuild.data.examples import Batch
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.layers import Network
from rnnbuild.spec import load_spec
from rnnbuild.training.progress import ProgressDisplay
from rnnbuild.training.setup import prepare_training
from rnnbuild.training.trainer import Trainer

TEXT = ["model.token_dropout=0", "data.spelling=false"]
# The overrides, and the maximum example count, which limits the slowest baseline to a few seconds.
CASES = {
    "hapt_raw": (["model.recurrent_dropout=0", "model.jitter=0"], 8000),
    "sst2": (TEXT, 7000),
    "conll2000": ([*TEXT, "model.head={type: tag, crf: false}"], 4000),
    "tinyshakespeare": ([], 800),
    "etth1": ([], 2000),
    "ptb": (["model.head={type: language, tied: false, sampled: false}"], 400),
}
XLA_STEPS = 8  # XLA compiles for each shape, so its lengths are rounded up to a multiple of this.


def convert_batch(network: Network, batch: Batch, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    if not network.tokens:
        targets = batch.targets
        if targets.ndim == 3:  # A forecast's targets become examples of their own.
            targets = np.ascontiguousarray(targets.transpose(0, 2, 1).reshape(-1, targets.shape[1]))
        return network.embed(batch.inputs, None).hidden.numpy(), targets
    padding = [(0, 0), (0, -batch.inputs.shape[1] % multiple)]
    return np.pad(batch.inputs, padding), np.pad(batch.targets, padding) if batch.targets.ndim == 2 else batch.targets


def build_candidates(name: str, data: Path) -> tuple[dict[str, Callable[[], Any]], int]:
    overrides, max_examples = CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        setup = prepare_training(load_spec(read_spec(name, data, Path(directory)), overrides))
    network, train, examples = setup.build_network(), setup.spec.train, setup.dataset.splits["train"]
    examples = replace(examples[np.arange(min(max_examples, len(examples)))], texts=None)
    trainer = Trainer(
        KerasEngine(network), train.model_copy(update={"epochs": 99}), {"train": examples}, ProgressDisplay(True)
    )
    batches = [
        examples.get_batch(indices) for indices in examples.shuffle_batches(train.batch_size, np.random.default_rng(0))
    ]

    def build_epoch_call(baseline: str) -> Callable[[], Any]:
        step = BASELINES[baseline](setup.config)
        converted_batches = [convert_batch(network, batch, XLA_STEPS if "XLA" in baseline else 1) for batch in batches]
        return lambda: [step(*batch) for batch in converted_batches]

    return {"rnnbuild": lambda: trainer.train_epoch(1)} | {
        baseline: build_epoch_call(baseline) for baseline in BASELINES
    }, len(examples)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(data: Path, names: tuple[str, ...]) -> None:
    table = Table("Data | Examples", 1)
    for name in names or CASES:
        epochs, examples = build_candidates(name, data.absolute())
        table.add_row(f"`{name}` | {examples:,}", time_interleaved(epochs, rounds=3, seconds_per_round=0.5))
        if name == "etth1":  # The word model has a target of its own.
            table.print_geometric_mean()


if __name__ == "__main__":
    main()
