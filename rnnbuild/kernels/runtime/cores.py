"""Counts the cores that this process can keep busy."""

import math
import os
from functools import cache

from rnnbuild.utils.cgroups import read_cgroup_files


@cache
def count_usable_cores() -> int:
    """Return the number of cores in the CPU affinity, or the smallest cgroup CPU quota, rounded up, if that is less."""
    v1_limits = read_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    v2_limits = (content.split() for (content,) in read_cgroup_files("cpu", "cpu.max"))
    # No quota is -1 in v1, and "max" in v2.
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in (*v1_limits, *v2_limits) if quota.isdigit()]
    return max(1, min([os.process_cpu_count() or 1, *quotas]))
