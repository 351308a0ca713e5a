"""Aligned buffers. Workspaces are pooled, because page faults on new memory cost more than the kernels' work."""

import ctypes
import math
import threading
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from rnnbuild.kernels.codegen.layout import CACHE_LINE_FLOATS
from rnnbuild.utils.arrays import Array

FloatArray = NDArray[np.float32]

FLOAT_BYTES = 4
MAX_POOLED_BUFFERS = 16  # In each pool.

_pools: dict[str, list[FloatArray]] = defaultdict(list)
_pools_lock = threading.Lock()


def get_address(array: Array) -> int:
    """Return `array.ctypes.data`, several times faster if `array` is writeable and not empty."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return array.ctypes.data


def allocate_aligned(*shape: int) -> FloatArray:
    """Return an uninitialised array that starts on a cache line, which also lets TensorFlow use it without a copy."""
    size = math.prod(shape)
    allocation = np.empty(size + CACHE_LINE_FLOATS, np.float32)
    offset = -get_address(allocation) // FLOAT_BYTES % CACHE_LINE_FLOATS
    return allocation[offset : offset + size].reshape(shape)


def release_pooled_buffers() -> None:
    with _pools_lock:
        for pool in _pools.values():
            pool.clear()


class KernelWorkspace:
    """A buffer of at least `size` floats, which returns to the pool `pool_name` when this object is collected."""

    def __init__(self, size: int, pool_name: str) -> None:
        with _pools_lock:
            self._pool = _pools[pool_name]
            del self._pool[:-MAX_POOLED_BUFFERS]
            candidates = [(len(buffer), index) for index, buffer in enumerate(self._pool) if size <= len(buffer)]
            if candidates:
                _, smallest_index = min(candidates)
                buffer = self._pool.pop(smallest_index)
            else:
                self._pool.clear()  # All are too small.
                # Batches differ in length, so leave headroom. Pages that are never touched use no memory.
                buffer = allocate_aligned(size + size // 2)
        self._buffer = buffer
        self.address = get_address(buffer)

    def __del__(self) -> None:
        # This can run while the lock is held, so it only appends, which invalidates no index.
        if hasattr(self, "_buffer"):
            self._pool.append(self._buffer)
