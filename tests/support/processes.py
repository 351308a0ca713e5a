"""Runs the command line in child processes."""

import json
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import rnnbuild
from rnnbuild.cli import cli
from rnnbuild.training.trainer import Trainer

OUTPUT_LOG = Path("output.log")


def start_command(*arguments, **environment):
    command = [sys.executable, "-m", "rnnbuild", *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def wait_for_processes(*processes, fails=False):
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(bool(process.returncode) == fails for process in processes), "\n".join(outputs)[-3000:]
    return outputs


def find_free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def start_workers(*commands):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in find_free_ports(len(commands))]}
    return [
        start_command(*command, TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}))
        for index, command in enumerate(commands)
    ]


def wait_for_checkpoint(process):
    """Wait until `process` has written a checkpoint that contains a trained epoch."""
    while process.poll() is None:
        for path in Path().glob(".*.checkpoint"):
            with np.load(path) as archive:
                if len(archive.files) > 2:
                    return
        time.sleep(0.02)
    raise AssertionError(process.stdout.read())


def fit_with_ctrl_c(monkeypatch, epoch, *arguments, **options):
    """Return the run of a `fit` in this process that is interrupted at the start of `epoch`."""
    train_epoch = Trainer.train_epoch

    def interrupt_and_train(trainer, current_epoch, get_stop_reason):
        if current_epoch == epoch:
            signal.raise_signal(signal.SIGINT)
        return train_epoch(trainer, current_epoch, get_stop_reason)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", interrupt_and_train)
        return rnnbuild.fit(*arguments, **options)


def get_max_weight_difference(first, second):
    weights = (rnnbuild.load(run).model.get_weights() for run in (first, second))
    return max(np.abs(a - b).max() for a, b in zip(*weights, strict=True))


def wait_until(condition, process):
    while not condition():
        assert process.is_alive(), OUTPUT_LOG.read_text()
        time.sleep(0.02)


def get_preloaded_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "rnnbuild.runs.save", "rnnbuild.export.exporter"])
    return context


def fork_command(*arguments, **limits):
    """Return a process that runs the command line, forked with TensorFlow imported. Its output goes to OUTPUT_LOG."""
    process = get_preloaded_context().Process(
        target=_run_command, args=(Path.cwd(), [*map(str, arguments)]), kwargs=limits
    )
    process.start()
    return process


def _run_command(working_directory, arguments, max_file_bytes=None):
    os.chdir(working_directory)
    sys.stdout = sys.stderr = OUTPUT_LOG.open("w", buffering=1)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    cli(arguments)
