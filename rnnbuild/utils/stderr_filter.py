"""A script that copies standard input to standard error, without the native libraries' start-up messages.

`tf_logging` runs it as a separate process, which still forwards the last messages of a process that has crashed. It
imports only the standard library, so that it starts quickly.
"""

import re
import sys
from collections.abc import Iterable, Iterator

# No documented option disables these without also disabling error messages.
STARTUP_MESSAGE = re.compile(
    rb"""
    WARNING:\ All\ log\ messages\ before\ absl::InitializeLog\(\)\ is\ called
    | INFO:\ Created\ TensorFlow\ Lite\ XNNPACK\ delegate
    | E\d{4}\ .*\ cuda_platform\.cc:\d+\]\ failed\ call\ to\ cuInit  # There is no GPU, or it is hidden.
    """,
    re.VERBOSE,
)
# The lines that follow a logged absl status, up to and including an empty line.
STATUS_TRACE = re.compile(rb"(=== Source Location Trace: ===|\S+\.(cc|h):\d+)?\s*")


def filter_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield every line except the start-up messages and their source location traces."""
    is_in_startup_message = False
    for line in lines:
        is_trace = is_in_startup_message and STATUS_TRACE.fullmatch(line)
        is_in_startup_message = bool(is_trace or STARTUP_MESSAGE.match(line))
        if not is_in_startup_message:
            yield line


def forward_stderr() -> None:
    for line in filter_lines(sys.stdin.buffer):
        try:
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()
        except OSError:
            continue  # The terminal has closed. Keep reading, so that the writer neither blocks nor gets SIGPIPE.


if __name__ == "__main__":
    forward_stderr()
