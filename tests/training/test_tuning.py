import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import optuna
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.spec import load_spec
from rnnbuild.training.tuning import search, storage, trials
from tests.support import synthetic_data
from tests.support.firmware import require_programs
from tests.support.processes import find_free_ports, start_command, wait_for_processes
from tests.support.projects import write_project


def write_search_spec(**sections):
    data = synthetic_data.write_series(Path()) | {
        "validation": 0.3,
        "test": synthetic_data.write_file("test.ts", "never to be read"),
    }
    return synthetic_data.write_file(
        "spec.yaml", json.dumps({"data": data, "model": {"units": 4}, "train": {"epochs": 3}} | sections)
    )


def test_default_search_respects_budget_resumes_and_writes_reproducible_spec(command, monkeypatch):
    spec = write_search_spec(edge={"flash": "6 KiB"})
    trained = []
    trainer_type = trials.Trainer
    monkeypatch.setattr(trials, "Trainer", lambda *arguments: trained.append(1) or trainer_type(*arguments))
    first = rnnbuild.tune(spec, trials=3, quiet=True)
    assert "unmodified spec" in command("tune", spec, "--trials", 5) and len(trained) == 5
    results = rnnbuild.tune(spec, trials=5)
    scored = [trial for trial in results["trials"] if trial["score"] is not None]
    skipped = [trial for trial in results["trials"] if trial["note"] == "over budget"]
    assert all(trial in results["trials"] for trial in first["trials"]) and len(trained) == 5
    assert max(trial["flash"] for trial in scored) <= 6144 < min(trial["flash"] for trial in skipped)
    retrained = rnnbuild.fit("tuning/spec/best.yaml", settings=["data.test=null"], quiet=True)
    assert retrained.evaluate()["metrics"]["accuracy"] == scored[0]["score"] == max(trial["score"] for trial in scored)


def test_explicit_space_records_failed_and_pruned_trials():
    space = {
        "model.units": {"min": 3, "max": 6},
        "train.learning_rate": [0.03, 1e-9],
        "model.gates.rank": [None, None, 50],
    }
    spec = write_search_spec(tune=space, train={"epochs": 6, "learning_rate": 0.03})
    results = rnnbuild.tune(spec, trials=24, quiet=True)["trials"]
    for trial in (trial for trial in results if trial["settings"]):
        assert trial["settings"].keys() == space.keys() and trial["settings"]["model.units"] in (3, 4, 5, 6)
        assert trial["note"].startswith("failed") == bool(trial["settings"]["model.gates.rank"])
    assert len(results) == 24 and {"", "failed", "pruned"} == {trial["note"].partition(":")[0] for trial in results}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"model.unit": [1]}, "Did you mean 'units'"),
        ({"data.test": [0.1]}, "cannot be searched"),
        ({"model.cell": {"min": 1, "max": 2}}, "list of choices"),
        ({"model.units": {"min": 9, "max": 2}}, "must be above"),
        ({"model.units": []}, "must be a list"),
    ],
)
def test_invalid_space_is_rejected(space, message):
    with pytest.raises(RnnbuildError, match=rf"spec.yaml:1: tune.*{message}"):
        rnnbuild.tune(write_search_spec(tune=space))


FORECAST = {"type": "forecast", "horizon": 3}


@pytest.mark.parametrize(
    ("head", "key", "choices"),
    [
        *(("language", f"data.{name}", [4, 200]) for name in ("vocabulary", "min_count")),
        ("language", "data.tokens", ["chars", "words"]),
        ("language", "data.lowercase", [True, False]),
        (FORECAST, "model.head.horizon", [1, 3]),
        (FORECAST, "model.head.scaling", ["global", "window"]),
        (FORECAST, "model.head", [{"type": "forecast", "dense": [4]}]),  # Its horizon is 1.
        (FORECAST, "data.features", [["a"], ["a", "b"]]),  # They are the targets too.
        (FORECAST, "data.missing", ["drop", "previous"]),
        ("classify", "model.head", ["classify", "regress"]),
        ("classify", "model.head.type", ["classify", "tag"]),
        ("classify", "data.group", ["hot", "wet"]),
        ("classify", "train.class_weight", [None, "balanced"]),
    ],
)
def test_a_key_that_changes_the_task_cannot_be_searched(head, key, choices):
    data = synthetic_data.write_corpus(Path()) if head == "language" else synthetic_data.write_log(Path())
    data |= {"target": "mode", "window": 4} if head == "classify" else {}
    with pytest.raises(RnnbuildError, match=f"tune.{key} cannot be searched"):
        rnnbuild.tune({"data": data, "model": {"head": head}, "tune": {key: choices}})


@pytest.mark.parametrize(
    ("head", "target"),
    [("classify", "mode"), ("regress", "b"), (FORECAST, "a")],
    ids=["classify", "regress", "forecast"],
)
def test_all_windows_share_validation_targets_disjoint_from_training(head, target):
    data = synthetic_data.write_log(Path()) | {"target": target, "features": ["a"], "window": 4, "validation": 0.2}
    spec = load_spec({"data": data, "model": {"head": head}, "tune": {"data.window": [2, 8], "data.stride": [1, 3]}})
    runner = trials.TrialRunner(spec, Path(), np.inf)
    longest = runner.prepare_trial({"data.window": 8}).dataset.splits["validation"]
    all_examples = np.arange(len(longest))
    for window, stride in ((2, 1), (4, 3), (8, 3)):
        splits = runner.prepare_trial({"data.window": window, "data.stride": stride}).dataset.splits
        inputs, _, targets = splits["validation"].get_batch(all_examples)
        first = (8 - window) // 2 if head == "classify" else 8 - window
        assert np.array_equal(inputs, longest.inputs.to_padded()[:, first : first + window])
        assert np.array_equal(targets, longest.get_batch(all_examples).targets)
        assert set(splits["train"].inputs.lengths) == {window}
        scored = longest.targets if head == FORECAST else longest.inputs
        training_rows = set((splits["train"].inputs.starts[:, None] + np.arange(window)).flat)
        assert training_rows.isdisjoint((scored.starts[:, None] + np.arange(scored.lengths[0])).flat)


def test_search_supports_window_and_relative_cell_path():
    space = {"data.window": [2, 4], "model.cell": ["cell.py:simple"]}
    results = rnnbuild.tune(write_project("project", tune=space), trials=3, quiet=True)
    assert [trial["note"] for trial in results["trials"]] == [""] * 3
    assert rnnbuild.fit(results["best"], quiet=True).metrics["scores"]


def test_a_trial_whose_features_drop_validation_rows_is_not_scored():
    rows = (f"{row % 7},{'' if row % 13 == 0 else row % 5},{'ab'[row // 50 % 2]}\n" for row in range(400))
    data = {
        "train": synthetic_data.write_file("log.csv", "x,y,label\n" + "".join(rows)),
        "target": "label",
        "features": ["x"],
    }
    spec = {"data": data | {"window": 4, "missing": "drop"}, "model": {"units": 2}, "train": {"epochs": 1}}
    _, second = rnnbuild.tune(spec | {"tune": {"data.features": [["x", "y"]]}}, trials=2, quiet=True)["trials"]
    assert second["score"] is None and "change the validation examples" in second["note"]


def test_impossible_search_reports_reason(command, monkeypatch):
    monkeypatch.setattr(search, "MAX_CONSECUTIVE_SKIPS", 5)
    assert "Set `data.validation`" in command("tune", write_search_spec(), "--set", "data.validation=0", fails=True)
    assert "over budget" in command("tune", write_search_spec(edge={"ram": 9}), fails=True)
    synthetic_data.write_file("edited/best.yaml", "edited")
    assert "not from an earlier search" in command("tune", write_search_spec(), "--out", "edited", fails=True)


@pytest.mark.parametrize(
    "url", ["search.db", "postgresql://user:secret@127.0.0.1:port/db", "unknown://user:secret@/db"]
)
def test_invalid_storage_url_is_rejected_without_its_password(url):
    with pytest.raises(RnnbuildError, match="must be a SQLAlchemy database URL") as error_info:
        rnnbuild.tune(write_search_spec(), storage=url)
    assert "secret" not in str(error_info.value)


def test_unopenable_database_reports_the_reason(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    with pytest.raises(RnnbuildError, match=r"cannot be opened: .*unable to open database file"):
        rnnbuild.tune(write_search_spec(), storage="sqlite:///missing/search.db")


def expire_heartbeats():
    with closing(sqlite3.connect("out/search.db")) as connection, connection:
        connection.execute("UPDATE trial_heartbeats SET heartbeat = datetime('now', '-1 hour')")


@pytest.mark.parametrize(
    ("is_expired", "note", "baseline_number"), [(True, "no heartbeat", 1), (False, "running", 2)], ids=str
)
def test_killed_baseline_trial_is_repeated_and_not_counted(is_expired, note, baseline_number, monkeypatch):
    spec = write_search_spec(tune={"model.units": [3]})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        # Optuna does not catch SystemExit, so the trial stays in the running state, as after a kill.
        patch.setattr(trials.Trainer, "run", lambda _: sys.exit())
        rnnbuild.tune(spec, "out", trials=2, quiet=True)
    if is_expired:
        expire_heartbeats()
    *scored, killed = rnnbuild.tune(spec, "out", trials=2, quiet=True)["trials"]
    assert (killed["trial"], killed["note"], len(scored)) == (0, note, 2)
    assert [trial["trial"] for trial in scored if not trial["settings"]] == [baseline_number]


def test_search_continues_after_another_worker_fails_its_trial(monkeypatch):
    run_trial = trials.TrialRunner.run_trial

    def fail_first_trial(runner, trial, settings):
        if trial.number == 0:
            other_study = optuna.load_study(study_name=None, storage="sqlite:///out/search.db")
            other_study.tell(0, state=optuna.trial.TrialState.FAIL)
        return run_trial(runner, trial, settings)

    monkeypatch.setattr(trials.TrialRunner, "run_trial", fail_first_trial)
    results = rnnbuild.tune(write_search_spec(), "out", trials=1, quiet=True)
    assert [(trial["trial"], trial["note"]) for trial in results["trials"]] == [(1, ""), (0, "no heartbeat")]


@pytest.fixture
def postgres_url():
    program_directory = max(Path("/usr/lib/postgresql").glob("*/bin"), default=Path("absent"))
    require_programs(program_directory / "initdb")
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
    (port,) = find_free_ports(1)
    with tempfile.TemporaryDirectory() as data_directory:
        if user:
            shutil.chown(data_directory, user)

        def run_program(name, *arguments):
            command = [program_directory / name, "-D", data_directory, *arguments]
            subprocess.run(command, user=user, cwd="/", stdout=subprocess.DEVNULL, check=True)

        run_program("initdb", "--username=search", "--auth=trust", "--no-sync")
        run_program("pg_ctl", "start", "-o", f"-h 127.0.0.1 -p {port} -k ''", "-l", f"{data_directory}/log")
        yield f"postgresql://search@127.0.0.1:{port}/postgres"
        run_program("pg_ctl", "stop", "-m", "immediate")


def test_two_workers_share_one_search_in_postgresql(postgres_url):
    spec = write_search_spec(tune={"model.units": {"min": 3, "max": 9}})
    workers = [start_command("tune", spec, "--trials", 16, "--storage", postgres_url, "--out", out) for out in "ab"]
    first, second = (
        set(re.findall(r"^trial (\d+): ", output, re.MULTILINE)) for output in wait_for_processes(*workers)
    )
    assert first and second and not first & second and len(first | second) in (16, 17)
    assert len(rnnbuild.tune(spec, trials=16, storage=postgres_url)["trials"]) == len(first | second)
    assert not list(Path().glob("*/search.db"))
