"""Detects a forked child that would deadlock. Thread pools of native libraries do not survive a fork."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rnnbuild.errors import RnnbuildError

THREADS_DIRECTORY = Path("/proc/self/task")
# The module of each library, and the prefixes of its threads' names.
THREAD_NAME_PREFIXES = {"tensorflow": ("tf_",), "polars": ("polars-0", "async-executor")}

_active_before_fork: set[str] = set()
_lost_thread_pools: set[str] = set()


def check_fork_safety() -> None:
    """Raise RnnbuildError if this process was forked from one in which TensorFlow or Polars had started threads."""
    if _lost_thread_pools:
        raise RnnbuildError(
            f"This process was forked after its parent had used {' and '.join(sorted(_lost_thread_pools))}, whose "
            "threads do not survive a fork, so it would deadlock. Use the `spawn` or `forkserver` start method, as in "
            'multiprocessing.get_context("spawn"), or fork before the first use.'
        )


def _record_thread_pools() -> None:
    imported = THREAD_NAME_PREFIXES.keys() & sys.modules.keys()
    if imported and THREADS_DIRECTORY.is_dir():  # An import alone, as in a preloading forkserver, starts no pool.
        names = _read_thread_names()
        imported = {
            module for module in imported if any(name.startswith(THREAD_NAME_PREFIXES[module]) for name in names)
        }
    _active_before_fork.update(imported)


def _read_thread_names() -> list[str]:
    names = []
    for directory in THREADS_DIRECTORY.iterdir():
        with suppress(OSError):  # The thread has ended.
            names.append((directory / "comm").read_text(errors="replace"))
    return names


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_record_thread_pools, after_in_child=lambda: _lost_thread_pools.update(_active_before_fork)
    )
