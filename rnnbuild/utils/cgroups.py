"""Reads the Linux control groups that limit this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def read_cgroup_files(controller: str, *file_names: str) -> Iterator[list[str]]:
    """Yield the contents of `file_names` for this process's cgroup, and each ancestor, that has all of them.

    A limit on an ancestor binds too. In a container the mount point is often the process's own cgroup.
    """
    for directory in _find_directories(controller):
        with suppress(OSError):
            yield [(directory / name).read_text().strip() for name in file_names]


def _find_directories(controller: str) -> list[Path]:
    directories = [CGROUP_ROOT, CGROUP_ROOT / controller]  # The mount points of v2 and of v1.
    with suppress(OSError):
        for line in MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount_point = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
                relative_path = Path(path.lstrip("/"))
                directories += [mount_point / ancestor for ancestor in (relative_path, *relative_path.parents)]
    return list(dict.fromkeys(directories))
