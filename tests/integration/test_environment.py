"""Other devices, other Keras backends, and running out of memory."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.layers import Recurrent
from rnnbuild.layers.backends import dispatch
from rnnbuild.runs import fit
from rnnbuild.training.trainer import Trainer
from tests.support import synthetic_data
from tests.support.projects import write_project


def run_python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_visible_gpu_disables_fused_kernels_only_for_standalone_layers(monkeypatch):
    run_portable, portable_calls = dispatch.run_portable, []
    monkeypatch.setattr(dispatch, "run_portable", lambda call: portable_calls.append(call) or run_portable(call))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _=None: [tf.config.PhysicalDevice("GPU:0", "GPU")])
    spec_file = write_project()
    rnnbuild.fit(spec_file, "run", quiet=True)
    rnnbuild.tune(spec_file, trials=1, quiet=True)
    run = rnnbuild.load("run")
    assert run.predict("log.csv") and run.export(tflite=True)["files"]["tflite"]["verified"] and not portable_calls
    Recurrent("gru", 2)(np.zeros((1, 3, 2), np.float32))
    assert portable_calls


def test_no_weight_or_op_is_placed_on_the_default_device():
    """A second logical CPU simulates a GPU, which would be the default device."""
    write_project()
    placements = run_python(
        """
        import os, tensorflow as tf, rnnbuild
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        tf.debugging.set_log_device_placement(True)
        os.dup2(1, 2)
        with tf.device("/CPU:1"):
            tf.cumsum([1.0])
            print("commands start", flush=True)
            rnnbuild.fit("spec.yaml", "run", quiet=True)
            rnnbuild.tune("spec.yaml", trials=1, quiet=True)
            rnnbuild.load("run").export()
            for name in ("run", "run/export"):
                rnnbuild.load(name).predict("log.csv")
    """,
        TF_CPP_MIN_LOG_LEVEL="0",
    )
    before, _, after = placements.partition("commands start")
    assert "device:CPU:1" in before and "device:CPU:0" in after
    assert [line for line in after.splitlines() if "device:CPU:1" in line] == []


@pytest.mark.parametrize("source", ["KERAS_BACKEND", "keras.json"])
def test_another_keras_backend_is_an_error_before_keras_is_imported(source):
    write_project()
    synthetic_data.write_file("keras.json", '{"backend": "jax"}' if source == "keras.json" else "{}")
    messages = run_python(
        """
        import importlib, rnnbuild
        for call in (rnnbuild.fit, rnnbuild.tune, rnnbuild.load, rnnbuild.build, lambda _: rnnbuild.layers):
            try:
                call("spec.yaml")
            except rnnbuild.RnnbuildError as error:
                print(error)
        """,
        KERAS_HOME=str(Path.cwd()),
        **({"KERAS_BACKEND": "jax"} if source == "KERAS_BACKEND" else {}),
    ).splitlines()
    assert len(messages) == 5 and all(source in message and "'jax'" in message for message in messages)


def test_the_backend_of_an_imported_keras_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(RnnbuildError, match="already imported with 'torch'"):
        rnnbuild.fit(write_project())


@pytest.mark.parametrize(
    ("owner", "name", "error", "expected", "unexpected"),
    [
        (fit, "prepare_training", MemoryError("Unable to allocate 9 GiB"), "reading the data", "batch_size"),
        (Trainer, "train_epoch", tf.errors.ResourceExhaustedError(None, None, "OOM"), "batch_size", "reading"),
    ],
    ids=["reading", "training"],
)
def test_out_of_memory_message_includes_the_advice_for_its_stage(
    owner, name, error, expected, unexpected, monkeypatch, command
):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(owner, name, raise_error)
    message = command("fit", write_project(), fails=True).partition("Out of memory")[2]
    assert expected in message and unexpected not in message
