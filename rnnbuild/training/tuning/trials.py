"""Trains and scores one trial. The test split is never read."""

import math
import time
from pathlib import Path
from typing import Any

from optuna import Trial, TrialPruned

from rnnbuild.compiler.budget import describe_excesses, estimate_footprint
from rnnbuild.errors import RnnbuildError
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.spec import Spec, load_spec
from rnnbuild.spec.document import format_value
from rnnbuild.training.progress import ProgressDisplay
from rnnbuild.training.setup import TrainingSetup, prepare_training
from rnnbuild.training.trainer import Trainer
from rnnbuild.training.tuning.datasets import TrialDatasets

STAGE_COUNT = 10  # Trials have different epoch counts, so the pruner compares them after each tenth of their epochs.
# Values of a trial's "note" attribute, which search databases store.
OVER_BUDGET = "over budget"
OUT_OF_TIME = "out of time"


class TrialRunner:
    def __init__(self, spec: Spec, spec_directory: Path, deadline: float) -> None:
        """`deadline` is the value of `time.monotonic()` at which training is stopped."""
        self._spec = spec
        self._spec_directory = spec_directory
        self._deadline = deadline
        self._datasets = TrialDatasets(spec)
        self.baseline_setup = prepare_training(spec, self._datasets.load(spec))

    def apply_settings(self, settings: dict[str, Any]) -> Spec:
        """Return the spec of a trial. A path in `settings` is relative to the spec that is searched."""
        explicit_options = self._spec.model_dump(exclude_unset=True, exclude={"tune"})
        overrides = [f"{key}={format_value(value)}" for key, value in settings.items()]
        return load_spec(explicit_options, overrides, self._spec_directory)

    def prepare_trial(self, settings: dict[str, Any]) -> TrainingSetup:
        """Return the setup of a trial. Raise RnnbuildError if its score would not be comparable with the others."""
        spec = self.apply_settings(settings)
        setup = prepare_training(spec, self._datasets.load(spec))
        # Window scaling selects the metric, and its default depends on the data.
        if setup.config.task.window_scaling != self.baseline_setup.config.task.window_scaling:
            raise RnnbuildError("Its settings change the default of `model.head.scaling`. Set that option explicitly.")
        return setup

    def run_trial(self, trial: Trial, settings: dict[str, Any]) -> float:
        """Train with `settings`, and return the best epoch's validation score. Raise TrialPruned if it is abandoned."""
        trial.set_user_attr("settings", settings)
        setup = self.prepare_trial(settings)
        footprint = estimate_footprint(setup.config, setup.spec.edge).parts
        trial.set_user_attr("flash", sum(footprint["flash"].values()))
        if describe_excesses(setup.spec.edge, footprint):
            trial.set_user_attr("note", OVER_BUDGET)
            raise TrialPruned

        train = setup.spec.train
        remaining_minutes = (self._deadline - time.monotonic()) / 60
        is_deadline_first = remaining_minutes < (train.max_minutes or math.inf)
        if is_deadline_first:
            train = train.model_copy(update={"max_minutes": max(remaining_minutes, 1e-9)})
        reported_stages = {0}

        def report_epoch(record: dict[str, Any]) -> None:
            stage = STAGE_COUNT * record["epoch"] // (train.epochs or 1)
            if stage in reported_stages or record["cut_short"]:
                return
            reported_stages.add(stage)
            _, score = _get_primary_metric(record)
            trial.report(score, stage)
            if stage < STAGE_COUNT and trial.should_prune():
                raise TrialPruned

        display = ProgressDisplay(quiet=True, epoch_callback=report_epoch)
        result = Trainer(KerasEngine(setup.build_network()), train, setup.dataset.splits, display).run()
        if result.ended == "interrupted":
            raise KeyboardInterrupt
        if result.ended == "diverged" or result.best_epoch is None:
            raise RnnbuildError("Training diverged: the loss or its gradient is not finite.")
        if is_deadline_first and result.ended == "max_minutes":
            trial.set_user_attr("note", OUT_OF_TIME)
            raise TrialPruned
        metric_name, score = _get_primary_metric(result.history[result.best_epoch - 1])
        trial.set_user_attr("seconds", result.seconds)
        trial.set_user_attr("metric", metric_name)
        return score


def _get_primary_metric(record: dict[str, Any]) -> tuple[str, float]:
    """Return the name and the value of the first validation metric in an epoch's `record`."""
    return next(iter(record["validation"].items()))
