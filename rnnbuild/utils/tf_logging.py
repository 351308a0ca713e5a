"""Hides TensorFlow's start-up messages, and no errors."""

import atexit
import faulthandler
import logging
import os
import subprocess
import sys
from contextlib import suppress

from rnnbuild.utils import stderr_filter

LOG_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
ERROR_LEVEL = "2"
FATAL_LEVEL = "3"
STDERR_DESCRIPTOR = 2
FLUSH_TIMEOUT_SECONDS = 1.0


def set_default_log_level() -> None:
    """Make TensorFlow log only fatal errors, unless the user has set a level. Call this before it is imported.

    This is for the Python API, which leaves its caller's standard error as it is. At ERROR_LEVEL, TensorFlow would
    report the absence of a GPU.
    """
    os.environ.setdefault(LOG_LEVEL_VARIABLE, FATAL_LEVEL)


def filter_native_logs() -> None:
    """Make TensorFlow log only errors, and filter the known start-up messages out of native standard error.

    This is for the command line. It does nothing if the user has set a log level.
    """
    if LOG_LEVEL_VARIABLE in os.environ:
        return
    os.environ[LOG_LEVEL_VARIABLE] = ERROR_LEVEL
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    if sys.stderr is not None:
        with suppress(OSError):  # If no process can be started, standard error stays unfiltered.
            _start_stderr_filter()


def _start_stderr_filter() -> None:
    """Redirect file descriptor 2 into a filter process. `sys.stderr` bypasses it, and so remains a terminal."""
    # In its own session, the filter does not receive the terminal's Ctrl-C or hangup. It exits at the end of its input.
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", stderr_filter.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin is not None
    original_descriptor = os.dup(STDERR_DESCRIPTOR)
    sys.stderr = os.fdopen(
        original_descriptor, "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace", closefd=False
    )
    os.dup2(process.stdin.fileno(), STDERR_DESCRIPTOR)
    process.stdin.close()
    faulthandler.enable(sys.stderr)
    atexit.register(_stop_stderr_filter, process, original_descriptor)


def _stop_stderr_filter(process: subprocess.Popen[bytes], original_descriptor: int) -> None:
    """Restore file descriptor 2, which closes the filter's input, and wait until it has forwarded everything."""
    os.dup2(original_descriptor, STDERR_DESCRIPTOR)
    with suppress(subprocess.TimeoutExpired):  # A child process that is still running has inherited the pipe.
        process.wait(FLUSH_TIMEOUT_SECONDS)
