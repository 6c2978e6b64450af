"""The cores and memory that this process may really use, container limits included."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that the affinity mask and the cgroups' CPU quotas allow."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Count physical cores: two hardware threads of one core share its vector units.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for group in _cgroups(root, "cpu"):
        quota = _read_numbers(group / "cpu.max") or (
            _read_numbers(group / "cpu.cfs_quota_us") + _read_numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory_bytes(root: Path = Path("/")) -> int:
    """The memory that can still be allocated, within the host's and the cgroups' limits."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        limit = _memory_limit(group)
        used = _read_numbers(group / "memory.current") or _read_numbers(
            group / "memory.usage_in_bytes"
        )
        if limit and used:
            available = min(available, limit[0] - used[0] + _file_cache_bytes(group))
    return max(available, 0)


def total_memory_bytes(root: Path = Path("/")) -> int:
    """The host's memory, or the least of the cgroups' limits if that is lower."""
    limits = [limit for group in _cgroups(root, "memory") for limit in _memory_limit(group)]
    return min([int(psutil.virtual_memory().total), *limits])


def has_gpu() -> bool:
    """Whether an NVIDIA or AMD GPU has a device file here."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists()


def largest_gpu_bytes() -> int | None:
    """The memory of the largest NVIDIA GPU, without starting CUDA. None if it is unknown."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        sizes_mib = subprocess.run(query, capture_output=True, check=True, timeout=30).stdout
        return max(map(int, sizes_mib.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def cache_folder() -> Path:
    """The account's folder for files that can be regenerated, such as compiled kernels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors (v1 or v2). Each may set a limit."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _memory_limit(group: Path) -> list[int]:
    return _read_numbers(group / "memory.max") or _read_numbers(group / "memory.limit_in_bytes")


def _file_cache_bytes(group: Path) -> int:
    """The size of a cgroup's page cache, which counts as used but is dropped on demand."""
    stats = dict(line.split() for line in _read_or_empty(group / "memory.stat").splitlines())
    return int(stats.get("inactive_file", 0)) + int(stats.get("active_file", 0))


def _read_numbers(path: Path) -> list[int]:
    """The numbers in a file. Empty if the file is missing or says `max`."""
    try:
        return [int(word) for word in _read_or_empty(path).split()]
    except ValueError:
        return []


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
