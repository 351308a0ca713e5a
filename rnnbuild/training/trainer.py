"""The training loop: epochs, validation, selection of the best weights, and early stopping."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from rnnbuild.data.examples import Examples
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.kernels.runtime.buffers import release_pooled_buffers
from rnnbuild.spec.train import Train
from rnnbuild.training.checkpoints import Checkpoint
from rnnbuild.training.distributed import Workers
from rnnbuild.training.optimizer import WeightUpdater
from rnnbuild.training.progress import ProgressDisplay
from rnnbuild.training.selection import Validator
from rnnbuild.training.step import TrainingStep
from rnnbuild.utils.arrays import Array, ceil_div
from rnnbuild.utils.signals import defer_interrupts

MAX_OVERFLOWS = 20  # Consecutive steps with a non-finite gradient, after which training counts as diverged.
# The probability that a window of contiguous text starts from a zero state, as scoring and sampling do.
STATE_RESET_PROBABILITY = 0.05
NORM_RECORD_COUNT = 300  # The approximate length of `TrainingResult.norms` after all epochs.

StopReason = Literal["epochs", "patience", "max_minutes", "interrupted", "diverged"]
# Workers exchange an index into this tuple. "epochs", at index 0, means that training is not stopping early.
STOP_REASONS: tuple[StopReason, ...] = get_args(StopReason)


@dataclass
class TrainingResult:
    """The field names are keys of `metrics.json` and of checkpoints."""

    ended: StopReason = "epochs"
    steps: int = 0
    seconds: float = 0.0
    best_epoch: int | None = None  # The epoch whose weights the network holds. None if no epoch had finite ones.
    history: list[dict[str, Any]] = field(default_factory=list)
    # For each interval of steps: its first step, and its median and maximum gradient norm.
    norms: list[list[float]] = field(default_factory=list)


class Trainer:
    def __init__(
        self,
        engine: KerasEngine,
        train: Train,
        splits: dict[str, Examples],
        display: ProgressDisplay,
        workers: Workers | None = None,
    ) -> None:
        assert train.epochs and train.batch_size
        self._train = train
        self._display = display
        self._workers = workers or Workers()
        self._epoch_count = train.epochs
        self._batch_size = train.batch_size
        self._training = splits["train"]
        validation = splits.get("validation")
        self._validator = Validator(engine, train, self._training, validation) if validation else None
        self._network = engine.network
        if (bias := engine.head.get_initial_bias(self._training)) is not None:
            self._network.set_output_bias(bias)
        self._total_steps = self._epoch_count * ceil_div(len(self._training), self._batch_size)
        self._updater = WeightUpdater(self._network.trainable_variables, train, self._total_steps)
        self.step = TrainingStep(self._network, train, self._training, self._updater, self._workers)
        self._result = TrainingResult()
        self._overflow_count = 0
        self._best_score: list[float] = []
        self._best_weights: list[Array] = []

    def restore(self, checkpoint: Checkpoint) -> None:
        metadata, (optimizer_arrays, *self._best_weights) = checkpoint.load()
        self._updater.arrays[...] = optimizer_arrays
        self._result = TrainingResult(**metadata["outcome"])
        self._best_score = metadata["merit"]
        self._overflow_count = metadata["overflows"]

    def run(self, checkpoint: Checkpoint | None = None) -> TrainingResult:
        """Train until a stop condition holds, and give the network the best epoch's weights. Return the result."""
        result, workers = self._result, self._workers
        finished_epochs = self._synchronize_workers()
        start_time = time.monotonic() - result.seconds
        deadline = start_time + 60 * (self._train.max_minutes or math.inf)
        with defer_interrupts() as interrupted:

            def get_stop_reason() -> StopReason:
                if interrupted.is_set():
                    return "interrupted"
                return "max_minutes" if time.monotonic() > deadline else "epochs"

            for epoch in range(finished_epochs + 1, self._epoch_count + 1):
                if checkpoint:
                    self._save_checkpoint(checkpoint)
                record = self.train_epoch(epoch, get_stop_reason)
                if result.ended != "diverged" and workers.is_chief:
                    self._evaluate_epoch(record)
                (stop_code,) = workers.broadcast(np.array([STOP_REASONS.index(result.ended)], np.int64))
                result.ended = STOP_REASONS[stop_code]
                result.seconds = time.monotonic() - start_time
                if result.ended != "epochs":
                    break
        release_pooled_buffers()
        if self._best_weights:
            self._network.set_weights(self._best_weights)
        return result

    def train_epoch(self, epoch: int, get_stop_reason: Callable[[], StopReason] = lambda: "epochs") -> dict[str, Any]:
        """Train one epoch, polling `get_stop_reason` at each step. Return the epoch's record for the history."""
        result, training = self._result, self._training
        start_time = time.monotonic()
        rng = np.random.default_rng([self._train.seed, epoch])
        state = None
        loss_sum = loss_count = 0.0
        norms = []
        for indices in training.shuffle_batches(self._batch_size, rng):
            if state is None or not training.is_contiguous:
                state = np.zeros((len(indices), self._network.state_width), np.float32)
            else:
                state *= rng.random((len(indices), 1)) > STATE_RESET_PROBABILITY
            statistics = self.step(training.get_batch(indices), state, STOP_REASONS.index(get_stop_reason()), indices)
            result.steps += 1
            norms.append(statistics.gradient_norm)
            self._overflow_count = 0 if math.isfinite(statistics.gradient_norm) else self._overflow_count + 1
            if not math.isfinite(statistics.loss_sum) or self._overflow_count == min(MAX_OVERFLOWS, self._total_steps):
                result.ended = "diverged"
                break
            loss_sum += statistics.loss_sum
            loss_count += statistics.loss_count
            self._display.report_step(result.steps, self._total_steps, epoch, loss_sum / max(loss_count, 1))
            if statistics.stop_code:
                result.ended = STOP_REASONS[statistics.stop_code]
                break
        self._record_gradient_norms(norms)
        is_clipped = ~(np.array(norms) <= (self._train.clipnorm or math.inf))  # A NaN counts as clipped.
        return {
            "epoch": epoch,
            "seconds": time.monotonic() - start_time,
            "loss": loss_sum / max(loss_count, 1),
            "gradient_norm": float(np.median([*filter(math.isfinite, norms)] or [0])),
            "clipped": float(is_clipped.mean()),
        }

    def _synchronize_workers(self) -> int:
        """Copy the state of the chief, which alone reads the checkpoint. Return the number of finished epochs."""
        result, updater = self._result, self._updater
        updater.arrays[...] = self._workers.broadcast(updater.arrays)
        counters = np.array([len(result.history), result.steps, self._overflow_count], np.int64)
        finished_epochs, result.steps, self._overflow_count = self._workers.broadcast(counters).tolist()
        updater.step_count = result.steps
        return finished_epochs

    def _save_checkpoint(self, checkpoint: Checkpoint) -> None:
        metadata = {"outcome": vars(self._result), "merit": self._best_score, "overflows": self._overflow_count}
        checkpoint.save_if_due(metadata, [self._updater.arrays, *self._best_weights])

    def _record_gradient_norms(self, norms: list[float]) -> None:
        """Add a summary of `norms`, which are those of the latest steps, to the result."""
        interval = ceil_div(self._total_steps, NORM_RECORD_COUNT)
        first_step = self._result.steps - len(norms) + 1
        for start in range(0, len(norms), interval):
            if finite_norms := [*filter(math.isfinite, norms[start : start + interval])]:
                self._result.norms.append([first_step + start, float(np.median(finite_norms)), max(finite_norms)])

    def _evaluate_epoch(self, record: dict[str, Any]) -> None:
        """Validate the epoch of `record`, store its weights if they are the best so far, and apply early stopping."""
        result, train, epoch = self._result, self._train, record["epoch"]
        self._updater.assign_variables()
        weights = self._network.get_weights()
        score = [float(epoch), 0.0]  # Without validation, the latest epoch is the best.
        if self._validator:
            record["validation"], score = self._validator.score_epoch()
        if not (np.isfinite(score).all() and all(np.isfinite(weight).all() for weight in weights)):
            result.ended = "diverged"
            return
        is_best = score > self._best_score or epoch == train.min_epochs
        if is_best:
            self._best_score, self._best_weights, result.best_epoch = score, weights, epoch
        record["cut_short"] = result.ended != "epochs"
        result.history.append(record)
        self._display.report_epoch(record, self._epoch_count, is_best)
        can_stop = result.ended == "epochs" and (train.min_epochs or 1) <= epoch < self._epoch_count
        if can_stop and epoch - (result.best_epoch or 0) >= (train.patience or math.inf):
            result.ended = "patience"
