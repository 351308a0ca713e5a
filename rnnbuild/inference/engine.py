"""Batching and evaluation, shared by every way of running a model."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.model.heads import Head
from rnnbuild.model.heads.base import Predictions
from rnnbuild.utils.arrays import Array

# The example indices of batches that must run in order, since each starts from the final state of the preceding one.
type BatchChain = list[Array]


class BatchResult(NamedTuple):
    outputs: Array  # A row for each example. For a task that predicts each step, the rows are padded.
    state: Any = None  # The final recurrent state, for a task that carries it.
    loss_sum: float = math.nan
    loss_weight: float = 0.0


class PredictionResult(NamedTuple):
    predictions: Predictions
    loss: float  # The mean. NaN unless the examples have targets and the engine computes losses.


# Accepts the indices of a batch's examples, and the final state of the preceding batch or None.
type BatchRunner = Callable[[Array, Any], BatchResult]

# Accepts a token id and a state, and returns the probabilities of the next token and the new state.
# The first call passes id 0, which is skipped, and None, which stands for the state after a line end.
type TokenStepper = Callable[[int, Any], tuple[Array, Any]]


class Engine(ABC):
    """Runs a model. A subclass implements one batch and one token."""

    head: Head

    @abstractmethod
    def split_batches(self, examples: Examples) -> list[BatchChain]:
        """Return chains that cover `examples`, and that are independent of each other."""

    @abstractmethod
    def create_batch_runner(self, examples: Examples) -> BatchRunner:
        """Return a function that runs any batch of `examples`. It must be thread-safe if `count_workers` exceeds 1."""

    @abstractmethod
    def create_stepper(self) -> TokenStepper:
        """Return a function that advances a language model by one token."""

    def count_workers(self, chain_count: int) -> int:
        """Return how many of `chain_count` chains should run concurrently."""
        return 1

    def disable_inner_threads(self) -> AbstractContextManager[Any]:
        """Return a context in which a batch runs only in the thread that submits it."""
        return nullcontext()

    def predict(self, examples: Examples) -> PredictionResult:
        """Return the predictions, in the order of `examples`, and their loss."""
        lengths = examples.inputs.lengths
        starts = lengths.cumsum() - lengths
        is_per_step = self.head.task.predicts_each_step
        values: Array | None = None
        loss_sum = loss_weight = 0.0
        for indices, result in self._run_batches(examples):
            loss_sum += result.loss_sum
            loss_weight += result.loss_weight
            outputs = result.outputs
            if values is None:
                shape = (lengths.sum(),) if is_per_step else (len(examples), *outputs.shape[1:])
                values = np.zeros(shape, outputs.dtype)
            if is_per_step:
                steps = np.arange(outputs.shape[1])
                mask = steps < np.where(indices < 0, 0, lengths[indices])[:, None]
                values[(starts[indices, None] + steps)[mask]] = outputs[mask]
            else:
                values[indices] = outputs
        assert values is not None
        predictions = Ragged(values, starts, lengths) if is_per_step else values
        return PredictionResult(predictions, loss_sum / max(loss_weight, 1))

    def evaluate(self, examples: Examples, predictions: Predictions = None) -> dict[str, Any]:
        """Return the metrics, also by class and by group. By default `predictions` are computed here."""
        if predictions is None:
            predictions = self.predict(examples).predictions
        report = {"examples": len(examples), "metrics": self.head.compute_metrics(predictions, examples)}
        if by_class := self.head.compute_class_metrics(predictions, examples):
            report["by_class"] = by_class
        if (groups := examples.origins.get("group")) is not None:
            report["by_group"] = {
                groups[indices[0]]: self.head.compute_metrics(predictions[indices], examples[indices])
                | {"examples": len(indices)}
                for indices in _split_by_group(groups)
            }
        return report

    def _run_batches(self, examples: Examples) -> Iterator[tuple[Array, BatchResult]]:
        """Yield each batch's example indices and result."""
        chains = self.split_batches(examples)
        run_batch = self.create_batch_runner(examples)
        cancelled = threading.Event()

        def run_chain(chain: BatchChain) -> Iterator[tuple[Array, BatchResult]]:
            state = None
            for indices in chain:
                if cancelled.is_set():
                    return
                result = run_batch(indices, state)
                state = result.state
                yield indices, result

        if (worker_count := self.count_workers(len(chains))) == 1:
            for chain in chains:
                yield from run_chain(chain)
            return
        with self.disable_inner_threads(), ThreadPoolExecutor(worker_count) as pool:
            try:
                for results in pool.map(lambda chain: list(run_chain(chain)), chains, buffersize=2 * worker_count):
                    yield from results
            finally:
                cancelled.set()  # After Ctrl-C or an error, the pool would otherwise wait for complete chains.


def _split_by_group(groups: Array) -> list[Array]:
    """Return the indices of each distinct value in `groups`, sorted by value."""
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    return np.split(order, np.flatnonzero(sorted_groups[1:] != sorted_groups[:-1]) + 1)
