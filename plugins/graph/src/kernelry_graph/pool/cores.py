"""How many cores the pool may use, and which."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import kernelry as kr

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


@dataclass(frozen=True)
class Cores:
    """The pool's share of the machine."""

    count: int
    affinity: tuple[int, ...] | None  # None where the system has no affinity.
    whole_machine: bool


def thread_environment(threads: int) -> dict[str, str]:
    """Return the variables that hold a new process's BLAS to this many threads."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def container_limit(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """Return the tightest CPU quota, in cores, of this process's control groups, or infinity."""
    groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _words(membership)} | {Path()}
    limit = math.inf
    for level in {level for group in groups for level in (group, *group.parents)}:
        legacy = root / "cpu" / level
        for quota in (
            _words(root / level / "cpu.max"),
            _words(legacy / "cpu.cfs_quota_us") + _words(legacy / "cpu.cfs_period_us"),
        ):
            if len(quota) == 2 and all(word.isdigit() and int(word) for word in quota):
                limit = min(limit, int(quota[0]) / int(quota[1]))
    return limit


def share(reserve: int) -> Cores:
    """Return what is left when the first `reserve` cores are kept for the caller."""
    affinity = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    visible = len(affinity) if affinity else os.cpu_count() or 1
    usable = max(1, math.floor(min(visible, container_limit())))
    if reserve >= usable:
        raise kr.InvalidArgumentError(
            f"reserve_cores={reserve} leaves no core for the pool: this process may use {usable}"
        )
    count = usable - reserve
    return Cores(count, tuple(affinity[reserve:]) if affinity else None, count == visible)
