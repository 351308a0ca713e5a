"""Runs native kernel calls in parallel."""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from rnnbuild.kernels.codegen.target import get_host_target, wrap_native_function
from rnnbuild.kernels.runtime import buffers
from rnnbuild.kernels.runtime.work_queue import (
    WORK_ITEM_SIZE,
    QueueField,
    SubmitArguments,
    WorkerArguments,
    compile_work_queue,
)

WorkItem = Sequence[int]  # A function's address, followed by its arguments.

WORK_ITEM_STRUCT = struct.Struct(f"{WORK_ITEM_SIZE}q")
WORK_ITEM_PADDING = (0,) * WORK_ITEM_SIZE


class ThreadPool:
    """Worker threads that poll the work queue for about a millisecond after their last item, and then sleep."""

    def __init__(self) -> None:
        library = compile_work_queue(get_host_target())
        self._poll_queue = library.get_function("poll_queue")
        self._submit_and_wait = library.get_function("submit_and_wait")
        self._queue = buffers.allocate_aligned(2 * QueueField.SIZE).view(np.int64)
        self._queue.fill(0)
        self.queue_address = self._queue.ctypes.data
        self.lock = threading.Lock()  # Held by the one caller that is using the pool.
        self._wake_locks: list[threading.Lock] = []  # One binary semaphore per worker: releasing it wakes the worker.

    def wake_workers(self, thread_count: int) -> None:
        """Wake `thread_count - 1` workers, starting any that do not exist yet. The caller is thread 0."""
        self._queue[QueueField.THREAD_COUNT] = thread_count
        while len(self._wake_locks) < thread_count - 1:
            wake_lock = threading.Lock()
            self._wake_locks.append(wake_lock)
            arguments = WorkerArguments(queue=self.queue_address, thread_index=len(self._wake_locks))
            threading.Thread(target=self._run_worker, args=(wake_lock, arguments), name="rnnbuild", daemon=True).start()
        for wake_lock in self._wake_locks[: thread_count - 1]:
            if wake_lock.locked():
                wake_lock.release()

    def run_items(self, items: Sequence[WorkItem]) -> None:
        """Run `items` on the workers and the calling thread. Return when all have finished."""
        rows = (WORK_ITEM_STRUCT.pack(*item, *WORK_ITEM_PADDING[len(item) :]) for item in items)
        table = np.frombuffer(bytearray().join(rows))
        self._submit_and_wait(*SubmitArguments(self.queue_address, buffers.get_address(table), len(items)))

    def _run_worker(self, wake_lock: threading.Lock, arguments: WorkerArguments[int, int]) -> None:
        while wake_lock.acquire():
            self._poll_queue(*arguments)


@cache
def _get_thread_pool(process_id: int) -> ThreadPool:
    """Return the pool of a process. Threads do not survive a fork, so a child needs its own."""
    return ThreadPool()


@contextmanager
def acquire_thread_pool(thread_count: int) -> Iterator[ThreadPool | None]:
    """Yield the pool with its workers awake, or None if `thread_count` is 1 or another caller is using the pool."""
    pool = _get_thread_pool(os.getpid()) if thread_count > 1 else None
    if pool is None or not pool.lock.acquire(blocking=False):
        yield None
        return
    try:
        pool.wake_workers(thread_count)
        yield pool
    finally:
        pool.lock.release()


@contextmanager
def disable_thread_pool() -> Iterator[None]:
    """Make each kernel call in the block run on its calling thread. For callers that already use every core."""
    lock = _get_thread_pool(os.getpid()).lock
    is_acquired = lock.acquire(blocking=False)
    try:
        yield
    finally:
        if is_acquired:
            lock.release()


def run_work_items(items: Sequence[WorkItem], pool: ThreadPool | None) -> None:
    """Run `items` in parallel on `pool`, or in order on the calling thread if `pool` is None."""
    if pool and len(items) > 1:
        pool.run_items(items)
        return
    for address, *arguments in items:
        wrap_native_function(address, len(arguments))(*arguments)
