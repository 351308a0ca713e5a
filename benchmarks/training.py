"""A training step beside Keras, Keras with XLA and PyTorch: `python -m benchmarks.training [GROUP ...]`.

All train one model in float32: recurrent layers, a dense layer on their last output, cross-entropy,
clipping by global norm, and Adam.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import keras
import numpy as np
import tensorflow as tf
import torch

from benchmarks import baselines
from benchmarks.timing import Table, time_interleaved
from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.layers import Network, Recurrent
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec
from rnnbuild.spec.train import Train
from rnnbuild.training.distributed import Workers
from rnnbuild.training.optimizer import WeightUpdater
from rnnbuild.training.step import TrainingStep

CLASSES, BATCHES_IN_FIT = 8, 16
CUSTOM_CELL = f"{Path(__file__).parents[1] / 'specs/own_cell.py'}:minimal_gated"
OPTIONS: dict[str, dict[str, Any]] = {
    "2 layers": {"depth": 2},
    "bidirectional": {"bidirectional": True},
    "mixed": {},  # Lengths from half the steps to all of them. Baselines get the mean length for every example.
    "peepholes": {"gates": {"peephole": True}},
    "layer norm": {"gates": {"layer_norm": True}},
    "recurrent dropout": {"recurrent_dropout": 0.2},
}


class Case(NamedTuple):
    cell: str
    batch: int
    steps: int
    inputs: int
    units: int
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        cell = "Custom cell" if self.cell == CUSTOM_CELL else self.cell.upper()
        return f"{', '.join([cell, *self.options])} | {', '.join(map(str, self[1:5]))}"

    @property
    def config(self) -> ModelConfig:
        model = {"cell": self.cell, "units": self.units, "head": {"type": "classify", "pool": "last"}}
        model |= {key: value for option in self.options for key, value in OPTIONS[option].items()}
        encoding = Encoding(features=[Column(str(n)) for n in range(self.inputs)], labels=[*map(str, range(CLASSES))])
        return ModelConfig.from_spec(Spec(data={"train": "none.ts"}, model=model), encoding)

    @property
    def lengths(self) -> np.ndarray:
        return np.linspace(self.steps // 2 if "mixed" in self.options else self.steps, self.steps, self.batch).astype(
            int
        )

    @property
    def flop_count(self) -> float:
        """The floating-point operations of the matmuls. The first layer's input needs no gradient."""
        config = self.config
        sizes = [math.prod(weight.shape) for layer in config.cells for weight in layer.weights if weight.rows]
        return self.lengths.sum() * config.directions * (6 * sum(sizes) - 2 * sizes[0])


SMALL, MEDIUM = (32, 128, 9, 32), (64, 64, 64, 128)
GROUPS = {
    "plain": [
        Case("rnn", 16, 50, 8, 16),
        Case("lstm", 1, 1000, 3, 16),
        Case("gru", 256, 10, 16, 24),
        Case("lstm", *SMALL),
        Case("gru", *SMALL),
        Case("lstm", 8, 40, 20, 37, ("bidirectional", "mixed")),
        Case("gru", 4, 300, 6, 50, ("2 layers",)),
        Case("lstm", *MEDIUM),
        Case("gru", 64, 40, 100, 203, ("2 layers", "bidirectional", "mixed")),
        Case("lstm", 32, 100, 128, 256),
        Case("gru", 32, 100, 128, 256),
        Case("lstm", 1, 200, 64, 384),
        Case("rnn", 128, 50, 64, 512),
        Case("lstm", 32, 35, 256, 512),
    ],
    "options": [
        *(
            Case("lstm", *shape, (name,))
            for name in ("peepholes", "layer norm", "recurrent dropout")
            for shape in (SMALL, MEDIUM)
        ),
        *(Case(CUSTOM_CELL, *shape) for shape in (SMALL, MEDIUM)),
    ],
    "fit": [Case("lstm", *SMALL), Case("gru", *SMALL), Case("lstm", *MEDIUM), Case("gru", 32, 100, 128, 256)],
}


def generate_batch(case: Case, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    rng, shape = np.random.default_rng(0), (count * case.batch, round(case.lengths.mean()), case.inputs)
    return rng.normal(size=shape).astype(np.float32), rng.integers(CLASSES, size=shape[0]).astype(np.int32)


def build_rnnbuild_step(case: Case) -> Callable[[], Any]:
    """Return the step of `rnnbuild fit`, without the weight average, which the baselines do not compute."""
    inputs = Ragged.from_sequences(
        [np.random.default_rng(n).normal(size=(n, case.inputs)) for n in case.lengths], np.float32
    )
    examples, network = Examples(inputs, generate_batch(case)[1]), Network(case.config)
    train = Train(learning_rate=1e-3, schedule="constant", average=False)
    step = TrainingStep(network, train, examples, WeightUpdater(network.trainable_variables, train, 1), Workers())
    return partial(step, examples.get_batch(np.arange(case.batch)), np.zeros((case.batch, 0), np.float32))


def build_step_candidates(case: Case) -> dict[str, Callable[[], Any]]:
    candidates = {"rnnbuild": build_rnnbuild_step(case)} | {
        name: partial(build_step(case.config), *generate_batch(case))
        for name, build_step in baselines.BASELINES.items()
    }
    return candidates | ({"plain": build_rnnbuild_step(case._replace(options=()))} if case in GROUPS["options"] else {})


def build_fit_candidates(case: Case) -> dict[str, Callable[[], Any]]:
    """Return calls of Keras's `fit` with `Recurrent` and with a built-in layer, and of a PyTorch loop."""
    inputs, labels = generate_batch(case, BATCHES_IN_FIT)
    data = tf.data.Dataset.from_tensor_slices((inputs, labels)).batch(case.batch).cache()

    def build_fit_call(xla: bool, *layer: Any) -> Callable[[], Any]:
        model = baselines.build_keras_model(case.config, *layer)
        model.compile(keras.optimizers.Adam(global_clipnorm=1.0), baselines.compute_keras_loss, jit_compile=xla)
        return partial(model.fit, data, shuffle=False, verbose=0)

    step, batches = baselines.build_torch_step(case.config), list(data.as_numpy_iterator())
    return {
        "rnnbuild": build_fit_call(False, lambda *_: [Recurrent(case.cell, case.units)]),
        "Keras": build_fit_call(False),
        "Keras + XLA": build_fit_call(True),
        "PyTorch": lambda: [step(inputs.copy(), labels.copy()) for inputs, labels in batches],
    }


def measure_peak_flops() -> float:
    """Return the highest FLOPS that NumPy or PyTorch reaches on a large matmul."""
    square = np.ones((1536, 1536), np.float32)
    matmuls = {"NumPy": lambda: square @ square, "PyTorch": partial(torch.mm, *[torch.from_numpy(square)] * 2)}
    return 2 * len(square) ** 3 / min(timing.median for timing in time_interleaved(matmuls, 3, 0.3).values())


@click.command(help=__doc__)
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
def main(groups: tuple[str, ...]) -> None:
    print(f"The peak matmul rate is {(limit := measure_peak_flops()) / 1e9:.0f} GFLOPS.")
    for group in groups or GROUPS:
        table = Table("Cell | Batch, steps, inputs, units", 1e3 / (BATCHES_IN_FIT if group == "fit" else 1))
        for case in GROUPS[group]:
            timings = time_interleaved(
                (build_fit_candidates if group == "fit" else build_step_candidates)(case),
                3 if group == "fit" else 5,
                0.2,
            )
            seconds = timings["rnnbuild"].median / (BATCHES_IN_FIT if group == "fit" else 1)
            extra = {"Fraction of peak FLOPS": f"{case.flop_count / seconds / limit:.0%}"}
            if plain := timings.pop("plain", None):
                extra["Over the plain cell"] = f"{seconds / plain.median - 1:+.0%}" if case.options else ""
            table.add_row(str(case), timings, extra)
        table.print_geometric_mean()


if __name__ == "__main__":
    main()
