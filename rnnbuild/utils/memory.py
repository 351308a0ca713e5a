"""Rejects an operation that would run out of memory, before it allocates."""

import sys

import psutil

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.cgroups import read_cgroup_files

MIN_CHECKED_BYTES = 64 << 20  # Below this, reading the limits would cost more than the allocation.


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, under physical memory, cgroups and rlimits."""
    process = psutil.Process()
    usage = process.memory_info()
    headrooms = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if sys.platform == "linux":
        for file_name in ("memory.max", "memory.limit_in_bytes"):
            # The cgroup's own usage counter includes the page cache, which the kernel frees on demand.
            limits = (int(limit) for (limit,) in read_cgroup_files("memory", file_name) if limit.isdigit())
            headrooms += [limit - (usage.rss - usage.shared) for limit in limits]
        for resource, used in ((psutil.RLIMIT_DATA, usage.data), (psutil.RLIMIT_AS, usage.vms)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                headrooms.append(limit - used)
    return max(0, min(headrooms))


def require_memory(byte_count: float, cause: str, advice: str = "") -> None:
    """Raise RnnbuildError unless `byte_count` more bytes are available. `cause` is the subject of the message."""
    if byte_count >= MIN_CHECKED_BYTES and byte_count > (available := get_available_memory()):
        raise RnnbuildError(
            f"{cause} would need about {byte_count / 2**30:,.1f} GiB of memory, "
            f"but {available / 2**30:,.1f} GiB is available. {advice}".strip()
        )
