"""SIGKILL, Ctrl-C, a full disk and concurrent commands cause no data loss."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.training import checkpoints
from rnnbuild.training.trainer import Trainer
from rnnbuild.utils.atomic_write import lock_directory
from tests.support.assertions import read_directory
from tests.support.firmware import require_programs
from tests.support.processes import (
    OUTPUT_LOG,
    fit_with_ctrl_c,
    fork_command,
    get_max_weight_difference,
    start_command,
    wait_for_checkpoint,
    wait_for_processes,
)
from tests.support.synthetic_data import write_spec_file

KILL_COUNT = 10
ALL_FORMATS = ("--saved-model", "--tflite", "--micro", "--c")


@pytest.mark.parametrize("directory_exists", [False, True])
def test_resume_after_random_sigkill_reproduces_weights(directory_exists):
    """Kill times cover the uninterrupted run, and are biased towards its last tenth, which writes the files."""
    spec = write_spec_file("gru_none", epochs=25, patience=99)
    rng = np.random.default_rng(directory_exists)
    fork_command("--help").join()
    start_time = time.monotonic()
    fork_command("fit", spec, "--out", "uninterrupted").join()
    seconds = time.monotonic() - start_time
    kill_count = 0
    while kill_count < KILL_COUNT:
        shutil.rmtree(out := Path("killed"), ignore_errors=True)
        if directory_exists:
            out.mkdir()
        process = fork_command("fit", spec, "--out", out)
        process.join(seconds * rng.uniform(rng.choice([0, 0.5, 0.9]), 1))
        process.kill()
        process.join()
        kill_count += process.exitcode == -signal.SIGKILL
        seconds *= 0.9 if process.exitcode == 0 else 1
        if (out / "run.json").exists():
            assert get_max_weight_difference("uninterrupted", out) == 0
        assert rnnbuild.fit(spec, out, resume=True, quiet=True).path == out
        assert get_max_weight_difference("uninterrupted", out) == 0 and (out / "report.html").exists()
        assert not [*Path().glob(".*.checkpoint"), *out.glob(".*.checkpoint")]


def test_ctrl_c_saves_exportable_run_that_rejects_changed_spec():
    spec = write_spec_file("gru_none", epochs=400, patience=999)
    process = start_command("fit", spec, "--out", "run")
    wait_for_checkpoint(process)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in wait_for_processes(process, fails=True)[0] and process.returncode == 130
    assert rnnbuild.load("run").export(tflite=True)["files"]["tflite"]["verified"]
    with pytest.raises(RnnbuildError, match="has changed since"):
        rnnbuild.fit(spec, "run", resume=True, settings=["model.units=12"])


@pytest.mark.parametrize("name", ["words", "gru"])
def test_resume_from_any_epoch_reproduces_run(name, monkeypatch):
    spec, train_epoch = write_spec_file(name, epochs=4), Trainer.train_epoch
    uninterrupted = rnnbuild.fit(spec, "uninterrupted", quiet=True)
    monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", 1e9)
    trained = []

    def fail_first_attempt(trainer, epoch, get_stop_reason):
        trained.append(epoch)
        record = train_epoch(trainer, epoch, get_stop_reason)
        return record if trained.count(epoch) > 1 else 1 / 0

    monkeypatch.setattr(Trainer, "train_epoch", fail_first_attempt)
    for _ in range(4):
        with pytest.raises(ZeroDivisionError):
            rnnbuild.fit(spec, resume=True, quiet=True)
    data = Path(json.loads(Path(spec).read_text())["data"]["train"])
    data.write_text((original := data.read_text()) + "\n")
    with pytest.raises(RnnbuildError, match="has changed since"):
        rnnbuild.fit(spec, resume=True)
    data.write_text(original)
    resumed = rnnbuild.fit(spec, resume=True, quiet=True)
    assert trained == [1, 1, 2, 2, 3, 3, 4, 4] and get_max_weight_difference("uninterrupted", resumed.path) == 0
    assert (
        resumed.metrics["scores"] == uninterrupted.metrics["scores"]
        and resumed.metrics["norms"] == uninterrupted.metrics["norms"]
    )


def test_resume_replaces_interrupted_run_in_same_directory(monkeypatch):
    spec = write_spec_file("rnn", epochs=3)
    Path("run/.unfinished-left").mkdir(parents=True)
    assert fit_with_ctrl_c(monkeypatch, 1, spec, "run").metrics["ended"] == "interrupted"
    assert rnnbuild.fit(spec, "run", quiet=True, resume=True).metrics["ended"] == "epochs"
    rnnbuild.fit(spec, "uninterrupted", quiet=True)
    assert get_max_weight_difference("run", "uninterrupted") == 0 and not list(Path().rglob("*.checkpoint"))


def test_resume_completes_partially_written_run_directory(monkeypatch):
    spec, replace = write_spec_file("rnn", epochs=2), Path.replace
    Path("run").mkdir()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # A killed process runs no cleanup.
        patch.setattr(Path, "replace", lambda old, new: 1 / 0 if new.name == "run.json" else replace(old, new))
        rnnbuild.fit(spec, "run", quiet=True)
    assert rnnbuild.fit(spec, "run", quiet=True, resume=True).path == Path("run")


def test_resume_never_discards_saved_progress(monkeypatch, caplog):
    spec = write_spec_file("rnn", epochs=4, patience=9)
    monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL_SECONDS", 999)
    steps = fit_with_ctrl_c(monkeypatch, 3, spec, "run").metrics["steps"]
    assert fit_with_ctrl_c(monkeypatch, 1, spec, "run", resume=True).metrics["steps"] == steps
    rnnbuild.load("run").export(tflite=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(KerasEngine, "evaluate", lambda *_: signal.raise_signal(signal.SIGINT))
        rnnbuild.fit(spec, "run", resume=True)
    assert "Export again" in caplog.text and "The model is saved in run" in caplog.text
    metrics = fit_with_ctrl_c(monkeypatch, 1, spec, "run", resume=True).metrics
    assert metrics["ended"] == "epochs" and metrics["scores"] and not list(Path().rglob("*.checkpoint"))


def test_fit_without_resume_preserves_later_checkpoint(monkeypatch, capsys):
    spec = write_spec_file("rnn", epochs=4, patience=9)
    monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", 1e9)
    fit_with_ctrl_c(monkeypatch, 4, spec)
    fit_with_ctrl_c(monkeypatch, 1, spec)
    assert "this spec and data has 3 epochs" in capsys.readouterr().err
    rnnbuild.fit(spec, resume=True)
    assert [line[:9] for line in capsys.readouterr().err.splitlines() if line.startswith("epoch")] == ["epoch 4/4"]


def test_failed_resume_reports_reason(monkeypatch, command):
    spec = write_spec_file("rnn", epochs=3)
    fit_with_ctrl_c(monkeypatch, 2, spec, "run")
    next(Path().glob(".*.checkpoint")).write_bytes(b"PK")
    assert "is corrupt" in command("fit", spec, "--out", "run", "--resume", fails=True)
    manifest = Path("run").rename("moved") / "run.json"
    assert "no longer in it" in command("fit", spec, "--out", "moved", "--resume", fails=True)
    manifest.write_text(manifest.read_text().replace("interrupted", "diverged"))
    assert "stopped being finite" in command("fit", spec, "--out", "moved", "--resume", fails=True)


def test_output_directory_supports_symlinks_and_nested_logs(command):
    spec = write_spec_file("rnn", epochs=1)
    Path("link").symlink_to("later")
    Path("loop").symlink_to("loop")
    command("fit", spec, "--out", "link")
    assert "accuracy" in command("evaluate", "later/model.keras")
    assert "already exists" in command("fit", spec, "--out", "loop", fails=True)
    assert "Saved logged," in command("fit", spec, "--out", "logged", "--tensorboard", "logged/tensorboard")


@pytest.mark.parametrize("out", [None, "new", "existing"])
def test_concurrent_fits_write_separate_runs(out):
    Path("existing").mkdir()
    spec, out_option = write_spec_file("rnn", epochs=2), ["--out", out] if out else []
    processes = [fork_command("fit", spec, "--set", f"train.seed={seed}", *out_option) for seed in (1, 1, 2)]
    assert [process.join() or process.exitcode for process in processes] == [0, 0, 0]
    runs = [rnnbuild.load(path.parent) for path in Path().rglob("run.json")]
    assert sorted(run.spec.train.seed for run in runs) == [1, 1, 2]
    assert len({(run.spec.train.seed, run.model.compute_digest()) for run in runs}) == 2 and all(
        run.metrics for run in runs
    )


def test_concurrent_exports_are_all_listed():
    run = rnnbuild.fit(write_spec_file("rnn", epochs=1), "run", quiet=True)
    processes = [fork_command("export", "run", option) for option in ("--c", "--tflite", "--saved-model")]
    assert [process.join() or process.exitcode for process in processes] == [0, 0, 0]
    assert set(run.export(tflite=True)["files"]) == {"c", "tflite", "saved_model"} and not list(Path().rglob(".*"))


def test_directory_lock_is_exclusive_and_released_on_kill():
    code = """if True:
        import os, pathlib, signal
        from rnnbuild.utils.atomic_write import lock_directory
        with lock_directory(pathlib.Path()):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    (count := Path("count")).write_text("0")

    def increment_count(_):
        with lock_directory(Path()):
            before = int(count.read_text())
            time.sleep(0.005)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_count, range(60)))
    assert count.read_text() == "60" and list(Path().iterdir()) == [count]


def test_partially_written_saved_model_is_rejected_until_reexported(monkeypatch):
    run, replace = rnnbuild.fit(write_spec_file("rnn", epochs=1), "run", quiet=True), Path.replace
    run.export()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda old, new: 1 / 0 if new.name == "variables.index" else replace(old, new))
        run.export()
    with pytest.raises(RnnbuildError, match="no SavedModel"):
        rnnbuild.load("run/export")
    run.export()
    assert rnnbuild.load("run/export").evaluate()["examples"] == 9


def test_resume_with_corrupt_metrics_names_file(command):
    spec = write_spec_file("rnn", epochs=1)
    uninterrupted = rnnbuild.fit(spec, "run", quiet=True).metrics
    for invalid_metrics in (
        {},
        [],
        None,
        uninterrupted | {"steps": "9"},
        uninterrupted | {"scores": {"test": {}}},
        uninterrupted | {"baseline": None},
    ):
        Path("run/metrics.json").write_text(json.dumps(invalid_metrics))
        assert "metrics.json is missing or corrupt" in command("fit", spec, "--out", "run", "--resume", fails=True)


def run_failing_command(*arguments, **options):
    """Return the output of a command that must exit with status 1 and no traceback."""
    process = fork_command(*arguments, **options)
    process.join()
    output = OUTPUT_LOG.read_text()
    OUTPUT_LOG.unlink()
    assert process.exitcode == 1 and "Traceback" not in output, output
    return output


def test_full_disk_leaves_existing_files_intact():
    """A file size limit makes the same writes fail as a full disk would."""
    spec = write_spec_file("rnn", {"units": 40}, epochs=2)
    rnnbuild.fit(spec, "run", quiet=True).export(saved_model=True, tflite=True, micro=True, c=True)
    before = read_directory("run")
    for option in ALL_FORMATS:
        assert "File too large" in run_failing_command("export", "run", option, max_file_bytes=2000)
    assert read_directory("run") == before

    sizes = sorted((Path("run") / name).stat().st_size for name in ("model.keras", "sample.npz"))
    for size in (2000, sizes[-1] - 2000):
        assert "Cannot write in" in run_failing_command("fit", spec, "--out", "second", max_file_bytes=size)
        assert not Path("second").exists()
    rnnbuild.fit(spec, "second", resume=True, quiet=True)
    assert get_max_weight_difference("run", "second") == 0 and not list(Path().rglob(".*"))


def test_a_read_only_run_predicts_and_exports_elsewhere():
    spec = write_spec_file("rnn", epochs=1)
    rnnbuild.fit(spec, "read_only/run", quiet=True)
    before = read_directory("read_only")
    for path in (Path("read_only"), *Path("read_only").rglob("*")):
        path.chmod(0o555)
    unprivileged_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    require_programs(*unprivileged_prefix[:1])
    code = """if True:
        import sys, rnnbuild
        run = rnnbuild.load("read_only/run")
        print(run.evaluate()["examples"], *run.export("elsewhere", tflite=True)["files"])
        for operation in (lambda: run.export(tflite=True), lambda: rnnbuild.fit(sys.argv[1], "read_only/second")):
            try:
                operation()
            except rnnbuild.RnnbuildError as error:
                print(error)
    """
    process = subprocess.run(
        [*unprivileged_prefix, sys.executable, "-c", code, spec], capture_output=True, text=True, check=True
    )
    result_line, *error_lines = process.stdout.splitlines()
    assert result_line == "9 tflite" and [line.endswith("Permission denied.") for line in error_lines] == [True, True]
    assert "epoch" not in process.stderr and read_directory("read_only") == before
