"""Runs trials, alone or with other workers, and writes the best spec."""

import json
import math
import threading
import time
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from rnnbuild.errors import RnnbuildError
from rnnbuild.layers.context import use_cpu
from rnnbuild.spec import Spec
from rnnbuild.training.progress import ProgressDisplay
from rnnbuild.training.tuning.best import BestSpecFile
from rnnbuild.training.tuning.space import suggest_settings
from rnnbuild.training.tuning.storage import build_sqlite_url, open_study, parse_storage_url, summarize_error
from rnnbuild.training.tuning.trials import OUT_OF_TIME, OVER_BUDGET, TrialRunner
from rnnbuild.utils.signals import defer_interrupts, handle_termination

DEFAULT_TRIAL_COUNT = 30
MAX_CONSECUTIVE_SKIPS = 300  # Trials over the budget, after which the search stops.
DATABASE_NAME = "search.db"
NO_HEARTBEAT = "no heartbeat"  # The note of a trial whose process died.


@handle_termination()
def tune(
    spec: Spec,
    spec_file: Path | None,
    output_directory: Path,
    trials: int | None,
    minutes: float | None,
    storage: str | None,
    quiet: bool,
) -> dict[str, Any]:
    """Return the path of the `best` spec, the name of the `metric`, and all `trials`, best first.

    `trials` includes those that any worker has already trained, so that repeating a command resumes its search.
    """
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    max_trials = trials or (math.inf if minutes else DEFAULT_TRIAL_COUNT)
    database_path = output_directory.absolute() / DATABASE_NAME
    url = parse_storage_url(storage) if storage else build_sqlite_url(database_path)
    runner = TrialRunner(spec, spec_file.absolute().parent if spec_file else Path.cwd(), deadline)
    space_and_budget = json.dumps(spec.model_dump(mode="json", include={"tune", "edge"}))
    study_name = runner.baseline_setup.compute_fingerprint(("train", "validation"), space_and_budget)
    best_file = BestSpecFile(output_directory, spec_file, study_name)
    best_file.require_replaceable()
    output_directory.mkdir(parents=True, exist_ok=True)
    # A new local search is reproducible. A shared or resumed one must not repeat the same suggestions.
    seed = None if storage or database_path.exists() else spec.train.seed
    with defer_interrupts() as interrupted, use_cpu():
        study = open_study(url, study_name, spec.task.higher_is_better, seed)
        SearchWorker(study, runner, spec, max_trials, quiet).run_trials(deadline, interrupted)
        return _write_results(study, runner, best_file)


def format_settings(settings: dict[str, Any]) -> str:
    """Return `settings` on one line, without key prefixes. A flag appears as its name if true, and otherwise not."""
    words = []
    for key, setting in settings.items():
        options = setting if isinstance(setting, dict) else {key: setting}
        for dotted_name, value in options.items():
            name = dotted_name.rpartition(".")[2]
            if value is True:
                words.append(name)
            elif value is not False:
                words.append(f"{name}={value}")
    return " ".join(words) or "unmodified spec"


class SearchWorker:
    """Runs the trials of this process."""

    def __init__(self, study: optuna.Study, runner: TrialRunner, spec: Spec, max_trials: float, quiet: bool) -> None:
        self._study = study
        self._runner = runner
        self._spec = spec
        self._max_trials = max_trials
        self._console = ProgressDisplay(quiet).console
        self._trial_number: int | None = None  # Of the trial in progress.
        self._skip_count = 0

    def run_trials(self, deadline: float, interrupted: threading.Event) -> None:
        while time.monotonic() < deadline and self._skip_count < MAX_CONSECUTIVE_SKIPS and not interrupted.is_set():
            if _count_trained_trials(self._study) >= self._max_trials:
                break
            self._trial_number = None
            try:
                # `optimize`, unlike `ask` and `tell`, records heartbeats and fails the trials that have none.
                self._study.optimize(self._compute_score, n_trials=1, catch=Exception, callbacks=[self._report_trial])
            except KeyboardInterrupt:
                break
            except ValueError, UpdateFinishedTrialError:
                # If this process was suspended for longer than the grace period, another worker has failed its trial.
                if self._trial_number is None or _get_note(self._study.trials[self._trial_number]) != NO_HEARTBEAT:
                    raise

    def _compute_score(self, trial: optuna.Trial) -> float:
        self._trial_number = trial.number
        try:
            settings = {} if _needs_baseline(self._study, self._max_trials) else suggest_settings(trial, self._spec)
            return self._runner.run_trial(trial, settings)
        except optuna.TrialPruned:
            raise
        except KeyboardInterrupt:
            trial.set_user_attr("note", OUT_OF_TIME)
            raise
        except Exception as error:  # It fails only this trial.
            trial.set_user_attr("note", f"failed: {summarize_error(error)}")
            raise

    def _report_trial(self, _: optuna.Study, trial: FrozenTrial) -> None:
        summary = _summarize_trial(trial)
        if summary["note"] == OVER_BUDGET:
            self._skip_count += 1
            return
        self._skip_count = 0
        result = summary["note"] or f"{summary['score']:.4f}"
        self._console.print(f"trial {trial.number}: {result}  {format_settings(summary['settings'])}")


def _needs_baseline(study: optuna.Study, max_trials: float) -> bool:
    """Return whether the next trial must be the unmodified spec, so that the best trial is never worse than that."""
    baselines = [
        trial
        for trial in study.get_trials(deepcopy=False)
        if trial.user_attrs.get("settings") == {} and _get_note(trial) not in (OUT_OF_TIME, NO_HEARTBEAT)
    ]
    if _count_trained_trials(study) + 1 >= max_trials:
        # This is the last trial, and a running baseline may have died less than a grace period ago.
        return not any(trial.state.is_finished() for trial in baselines)
    return not baselines


def _count_trained_trials(study: optuna.Study) -> int:
    return sum(
        trial.state.is_finished() and _get_note(trial) not in (OVER_BUDGET, OUT_OF_TIME, NO_HEARTBEAT)
        for trial in study.get_trials(deepcopy=False)
    )


def _get_note(trial: FrozenTrial) -> str:
    """Return why `trial` has no score, or an empty string if it has one."""
    if note := trial.user_attrs.get("note"):
        return note
    if trial.state is TrialState.FAIL:  # A worker notes its own failures, so this one is Optuna's.
        return NO_HEARTBEAT
    return "" if trial.state is TrialState.COMPLETE else trial.state.name.lower()


def _summarize_trial(trial: FrozenTrial) -> dict[str, Any]:
    return {
        "trial": trial.number,
        "flash": trial.user_attrs.get("flash"),
        "seconds": trial.user_attrs.get("seconds"),
        "score": trial.value if trial.state is TrialState.COMPLETE else None,
        "note": _get_note(trial),
        "settings": trial.user_attrs.get("settings", {}),
    }


def _write_results(study: optuna.Study, runner: TrialRunner, best_file: BestSpecFile) -> dict[str, Any]:
    trials = study.get_trials(deepcopy=False)
    summaries = [_summarize_trial(trial) for trial in trials]
    scored = [summary for summary in summaries if summary["score"] is not None]
    unscored = [summary for summary in summaries if summary["score"] is None]
    if not scored:
        notes = "; ".join(dict.fromkeys(summary["note"] for summary in summaries))
        raise RnnbuildError(f"No trial completed ({notes or OUT_OF_TIME}), so there is no best spec.")
    sign = -1 if study.direction is optuna.study.StudyDirection.MAXIMIZE else 1
    scored.sort(key=lambda summary: (sign * summary["score"], summary["flash"]))
    best = scored[0]
    best_file.write(runner.apply_settings(best["settings"]))
    return {"best": best_file.path, "metric": trials[best["trial"]].user_attrs["metric"], "trials": scored + unscored}
