"""SIGTERM and SIGHUP act like Ctrl-C at every stage, and then end the process."""

import os
import pty
import signal
import sys
from pathlib import Path

import optuna
import pytest

import rnnbuild
from rnnbuild.export.verify import Verifier
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.runs import fit, save
from rnnbuild.training.trainer import Trainer
from rnnbuild.utils.signals import defer_interrupts, handle_termination
from tests.support.processes import OUTPUT_LOG, fork_command, wait_until
from tests.support.projects import write_project

LONG_TRAINING = {"epochs": 10**6, "patience": 10**6}


def send_signal_at(monkeypatch, owner, name, call_number=1, signal_number=signal.SIGTERM):
    """Send the signal just before the function is called for the `call_number`th time."""
    function = getattr(owner, name)
    calls = []

    def raise_signal_before_call(*arguments, **options):
        calls.append(None)
        if len(calls) == call_number:
            assert signal.getsignal(signal_number) is not signal.SIG_DFL, "The signal would kill the test process."
            signal.raise_signal(signal_number)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, raise_signal_before_call)


def test_repeated_sigterm_saves_best_weights():
    process = fork_command("fit", write_project(train=LONG_TRAINING), "--out", "run")
    wait_until(lambda: OUTPUT_LOG.exists() and "epoch" in OUTPUT_LOG.read_text(), process)
    process.terminate()
    process.terminate()
    process.join()
    assert process.exitcode == 143 and "Interrupted" in OUTPUT_LOG.read_text()
    run = rnnbuild.load("run")
    assert run.metrics["ended"] == "interrupted" and run.evaluate()["examples"] == 4


@pytest.mark.parametrize(
    ("owner", "name", "has_run"),
    [(fit, "prepare_training", False), (save, "save_run", True), (KerasEngine, "evaluate", True)],
    ids=["reading", "saving", "scoring"],
)
def test_sigterm_at_each_stage_of_fit_loses_no_model_and_exits(owner, name, has_run, monkeypatch):
    send_signal_at(monkeypatch, owner, name)
    with pytest.raises(SystemExit) as exit_info:
        rnnbuild.fit(write_project(), "run", quiet=True)
    assert exit_info.value.code == 143 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert Path("run/run.json").exists() == has_run and not list(Path().rglob(".unfinished-*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("owner", "name", "call_number", "scored_count"),
    [
        (Trainer, "train_epoch", 2, 1),
        (KerasEngine, "predict", 2, 2),
        (optuna.storages.RDBStorage, "set_trial_state_values", 1, 1),
    ],
    ids=["training", "last validation", "between trials"],
)
def test_a_signal_at_each_stage_of_tune_writes_best_yaml(
    owner, name, call_number, scored_count, signal_number, monkeypatch
):
    send_signal_at(monkeypatch, owner, name, call_number, signal_number)
    with pytest.raises(SystemExit, match="143") if signal_number == signal.SIGTERM else handle_termination():
        rnnbuild.tune(write_project(), "out", trials=9, quiet=True)
    (summary,) = optuna.get_all_study_summaries("sqlite:///out/search.db")
    trials = optuna.load_study(study_name=summary.study_name, storage="sqlite:///out/search.db").trials
    assert sum(trial.value is not None for trial in trials) == scored_count and Path("out/best.yaml").exists()
    assert all(trial.state.is_finished() for trial in trials)


def test_sigterm_during_export_leaves_no_temporary_directory(monkeypatch):
    run = rnnbuild.fit(write_project(), "run", quiet=True)
    send_signal_at(monkeypatch, Verifier, "verify")
    with pytest.raises(SystemExit, match="143"):
        run.export(tflite=True)
    assert not list(Path("run/export").iterdir())


def test_after_a_hangup_output_to_the_closed_terminal_is_discarded(monkeypatch):
    primary, secondary = pty.openpty()
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with os.fdopen(secondary, "w") as terminal, pytest.raises(SystemExit, match="129"):
        monkeypatch.setattr(sys, "stderr", terminal)
        try:
            with handle_termination(), defer_interrupts() as interrupted:
                os.close(primary)
                signal.raise_signal(signal.SIGHUP)
                print("epoch 1", file=terminal, flush=True)
                assert interrupted.is_set()
        finally:
            signal.signal(signal.SIGHUP, previous_handler)
            monkeypatch.undo()


def test_existing_signal_handlers_are_not_replaced():
    received = []
    previous = (
        signal.signal(signal.SIGHUP, signal.SIG_IGN),
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number)),
    )
    try:
        with handle_termination(), defer_interrupts() as interrupted:
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGHUP, previous[0])
        signal.signal(signal.SIGTERM, previous[1])
    assert received == [signal.SIGTERM] and not interrupted.is_set()
