"""The command line hides the native libraries' start-up messages, and nothing else."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from rnnbuild.utils.tf_logging import LOG_LEVEL_VARIABLE

PREAMBLE = """
import ctypes, os, resource, signal, sys
from rnnbuild.utils.tf_logging import filter_native_logs
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
filter_native_logs()
"""
STARTUP_MESSAGES = b"""\
WARNING: All log messages before absl::InitializeLog() is called are written to STDERR
E0000 00:00:1799419289.067891   23776 cuda_platform.cc:57] failed call to cuInit: INTERNAL: CUDA error
=== Source Location Trace: ===
external/xla/xla/stream_executor/cuda/cuda_status.cc:50

INFO: Created TensorFlow Lite XNNPACK delegate for CPU.
"""
ERROR_MESSAGE = b"""\
E0000 00:00:1799419290.000000   23776 allocator.cc:12] Allocation failed: \xff
=== Source Location Trace: ===
tensorflow/core/allocator.cc:12

"""


def run_with_filter(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != LOG_LEVEL_VARIABLE}
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
    return subprocess.run(
        command, env=inherited | environment, capture_output=True, check=False, timeout=120, start_new_session=True
    )


def test_only_startup_messages_are_removed():
    result = run_with_filter(f"os.write(2, {STARTUP_MESSAGES + ERROR_MESSAGE + STARTUP_MESSAGES!r})")
    assert (result.returncode, result.stderr) == (0, ERROR_MESSAGE)


def test_explicit_log_level_disables_the_filter():
    result = run_with_filter(f"os.write(2, {STARTUP_MESSAGES!r})", TF_CPP_MIN_LOG_LEVEL="0")
    assert result.stderr == STARTUP_MESSAGES


@pytest.mark.parametrize(
    ("crash", "signal_number"),
    [
        ("os.abort()", signal.SIGABRT),
        ("ctypes.string_at(0)", signal.SIGSEGV),
        ("os.kill(os.getpid(), signal.SIGKILL)", signal.SIGKILL),
    ],
)
def test_unterminated_last_message_survives_a_crash(crash, signal_number):
    result = run_with_filter(f"os.write(2, b'Check failed: size > 0'); {crash}")
    assert result.returncode == -signal_number
    assert b"Check failed: size > 0" in result.stderr


def test_filter_survives_ctrl_c():
    result = run_with_filter(
        """
        signal.signal(signal.SIGINT, lambda *_: None)
        os.killpg(0, signal.SIGINT)
        os.write(2, b"after the interrupt")
        """
    )
    assert (result.returncode, result.stderr) == (0, b"after the interrupt")


def test_tensorflow_starts_silently_and_logs_its_errors():
    result = run_with_filter(
        """
        import tensorflow as tf
        tf.function(tf.tanh)(tf.ones(3))
        print("started", file=sys.stderr)
        os.environ["TF_SYNC_ON_FINISH"] = "maybe"  # A new session logs this at error level.
        tf.compat.v1.Session()
        """,
        CUDA_VISIBLE_DEVICES="-1",
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith(b"started\n")
    assert b"TF_SYNC_ON_FINISH" in result.stderr
