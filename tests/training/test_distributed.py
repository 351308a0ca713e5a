"""Data-parallel training across processes."""

from pathlib import Path

import pytest

import rnnbuild
from tests.support.processes import (
    get_max_weight_difference,
    start_command,
    start_workers,
    wait_for_checkpoint,
    wait_for_processes,
)
from tests.support.synthetic_data import write_spec_file


@pytest.mark.parametrize(
    ("name", "model", "batch_size"),
    [("gru", {"zoneout": 0.1}, 5), ("crf_tagger", {}, 7), ("characters", {}, 3)],
    ids=["last batch of one example", "text", "carried state"],
)
def test_two_workers_match_single_worker_weights(name, model, batch_size):
    """Batch sizes are odd, so shards are uneven, and every kind of dropout is on."""
    spec = write_spec_file(name, model, epochs=2, batch_size=batch_size, clipnorm=0.01)
    processes = start_workers(("fit", spec, "--out", "shared"), ("fit", spec, "--out", "unused"))
    single = rnnbuild.fit(spec, "single", quiet=True)
    chief, other = wait_for_processes(*processes)
    assert get_max_weight_difference("single", "shared") < 1e-4 and single.metrics["history"][0]["clipped"] > 0.5
    assert "Saved shared" in chief and "epoch" not in other and not Path("unused").exists()


def test_restart_resumes_after_worker_is_killed():
    spec = write_spec_file("rnn", {"dropout": 0.1}, epochs=40, batch_size=8, patience=99, learning_rate=1e-3)
    chief, other = start_workers(*[("fit", spec, "--out", "shared")] * 2)
    wait_for_checkpoint(chief)
    other.kill()
    assert "A worker disconnected" in wait_for_processes(chief, other, fails=True)[0] and not Path("shared").exists()
    processes = start_workers(*[("fit", spec, "--out", "shared")] * 2)
    rnnbuild.fit(spec, "single", quiet=True)
    output = wait_for_processes(*processes)[0]
    assert "Resuming from" in output and "epoch  1/" not in output
    assert get_max_weight_difference("single", "shared") < 1e-4


def test_mismatched_specs_and_invalid_tf_config_are_rejected():
    spec = write_spec_file("rnn", epochs=1)
    misconfigured = start_command("fit", spec, TF_CONFIG='{"cluster": 1}')
    mismatched = start_workers(("fit", spec), ("fit", spec, "--set", "train.seed=1"))
    *mismatched_outputs, misconfigured_output = wait_for_processes(*mismatched, misconfigured, fails=True)
    assert ["same spec and data" in output for output in mismatched_outputs] == [True, True]
    assert "TF_CONFIG is invalid" in misconfigured_output
