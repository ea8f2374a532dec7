"""How many workers to start, and on which cores."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

# A worker must be given about this much of each batch step, to repay the messages that it costs.
_SECONDS_FOR_A_WORKER = 0.0005


def usable_cores() -> int:
    """The cores that this process may use, with a container's quota taken into account."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # No file, or "max".
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def cores_for(workers: int) -> Sequence[int | None]:
    """A core for each worker if they fill all, so that two never queue for one. Else Nones."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores if len(cores) == workers else [None] * workers


def default_workers(num_envs: int, cores: int, step_seconds: float | None) -> int:
    """As many workers as pay for themselves. One alone never does, since the parent waits."""
    count = min(num_envs, cores)
    if step_seconds is not None:
        count = min(count, int(num_envs * step_seconds / _SECONDS_FOR_A_WORKER))
    return count if count > 1 else 0
