"""The cores and memory that this process may really use, container limits included."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Two hardware threads of one core share its vector units, so the second adds nothing.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory_bytes(root: Path = Path("/")) -> int:
    available = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            available = min(available, limit[0] - used[0] + _file_cache_bytes(group))
    return max(available, 0)


def cache_folder() -> Path:
    """Where programs keep files that they can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version: any of them may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _file_cache_bytes(group: Path) -> int:
    """Cached files count as used, but the kernel drops them on demand."""
    stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return int(stats.get("inactive_file", 0)) + int(stats.get("active_file", 0))


def _numbers(path: Path) -> list[int]:
    """A file's numbers; none if it is missing or says `max`."""
    try:
        return [int(word) for word in _read(path).split()]
    except ValueError:
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
