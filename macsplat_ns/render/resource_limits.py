"""The CPUs and memory that this process may use, which in a container or a Slurm job are less than the machine's."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_cpu_limit() -> int:
    """Return the minimum of the CPU affinity, the cgroup quotas and Slurm's allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _read_positive_integer_variable("SLURM_CPUS_ON_NODE")
    for directory in _find_cgroup_directories("cpu"):
        match _read_positive_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def get_memory_limit() -> int:
    """Return the minimum of the physical memory, the cgroup limits and Slurm's allocation, in bytes."""
    limits = [psutil.virtual_memory().total]
    for megabytes in _read_positive_integer_variable("SLURM_MEM_PER_NODE"):
        limits.append(megabytes * 2**20)
    for megabytes in _read_positive_integer_variable("SLURM_MEM_PER_CPU"):
        limits.append(megabytes * 2**20 * get_cpu_limit())
    for directory in _find_cgroup_directories("memory"):
        limits += _read_positive_integers(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limits)


def _find_cgroup_directories(controller: str) -> list[Path]:
    """Return this process's cgroup and all its ancestors, whose limits also apply, for cgroup v1 and v2."""
    directories = []
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = PurePosixPath(name.lstrip("/"))
                directories += [CGROUP_ROOT / controllers / path for path in (cgroup, *cgroup.parents)]
    return directories


def _read_positive_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in the files that exist. "max" and -1, which mean no limit, are skipped."""
    words = []
    for file_name in file_names:
        with suppress(OSError):
            words += (directory / file_name).read_text().split()
    return _parse_positive_integers(words)


def _read_positive_integer_variable(name: str) -> list[int]:
    """Return an empty list if the environment variable is unset or 0, which to Slurm means no limit."""
    return _parse_positive_integers([os.environ.get(name, "")])


def _parse_positive_integers(words: list[str]) -> list[int]:
    return [int(word) for word in words if word.isdecimal() and int(word) > 0]
