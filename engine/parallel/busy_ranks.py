"""Tracks which of this user's ranks on this machine are computing right now.

A rank that computes holds a lock on its own byte of one empty file, and counts the other ranks by
asking the system for their locks. The system frees the locks of a process that dies.

A *rank* is one process of a worker. The ranks use the count to divide the CPU cores.
"""

import ctypes
import fcntl
import functools
import os
import secrets
import socket
import sys
import timeit
import weakref
from ctypes import c_int, c_int64, c_short
from pathlib import Path

from kvrelay.common.machine import cache_folder

# Each rank picks its byte at random. With so many bytes, a collision is negligible.
_NUM_LOCK_BYTES = 1 << 62
# A lock query that takes longer than this means that the file is on a network file system. Every
# layer would then wait for the file server.
_MAX_QUERY_S = 100e-6

_KIND = [("kind", c_short), ("whence", c_short)]
_RANGE = [("start", c_int64), ("length", c_int64), ("pid", c_int)]


class _FileLock(ctypes.Structure):
    """C's `struct flock`, whose fields have another order on macOS than on Linux."""

    _fields_ = [*_KIND, *_RANGE] if sys.platform == "linux" else [*_RANGE, *_KIND]


def busy_ranks_path() -> Path:
    """The lock file. Its name includes the host name, because machines may share a home folder."""
    return cache_folder() / "kvrelay" / f"computing-{socket.gethostname()}"


class BusyRanks:
    """One rank's view of the lock file. `DynamicCoreShare` uses it before every layer.

    No method waits, and any may raise `OSError`. Ranks in one process do not see each other.
    """

    def __init__(self, path: Path) -> None:
        self._file = _open(path)
        self._own_byte = secrets.randbelow(_NUM_LOCK_BYTES)
        self._is_busy = False
        self.enter()  # Take the lock once, to raise now if the file system has no locks.
        self.leave()
        if min(timeit.repeat(lambda: self._find_lock(0, _NUM_LOCK_BYTES), number=1)) > _MAX_QUERY_S:
            raise OSError(f"locks on {path} are slow, as on a network file system")
        weakref.finalize(
            self, fcntl.lockf, self._file, fcntl.LOCK_UN, 1, self._own_byte
        ).atexit = False

    def enter(self) -> None:
        """Count this rank as computing, until `leave`."""
        if not self._is_busy:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._own_byte)
            self._is_busy = True

    def leave(self) -> None:
        if self._is_busy:
            self._is_busy = False
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._own_byte)

    def others(self) -> tuple[int, int]:
        """Count the busy ranks before this one and after it, in an order on which all agree."""
        return self._count(0, self._own_byte), self._count(self._own_byte + 1, _NUM_LOCK_BYTES)

    def _count(self, start: int, stop: int) -> int:
        count, unseen = 0, [(start, stop)]
        while unseen:
            start, stop = unseen.pop()
            if start < stop and (lock := self._find_lock(start, stop)):
                count += 1
                # A length of 0 means "to the end", as when a backup program locks the whole file.
                end = lock.start + lock.length if lock.length else stop
                unseen += [(start, lock.start), (end, stop)]
        return count

    def _find_lock(self, start: int, stop: int) -> _FileLock | None:
        """Return another process's lock in the range, which need not be the first one there."""
        query = bytes(_FileLock(kind=fcntl.F_WRLCK, start=start, length=stop - start))
        lock = _FileLock.from_buffer_copy(fcntl.fcntl(self._file, fcntl.F_GETLK, query))
        return None if lock.kind == fcntl.F_UNLCK else lock


@functools.cache
def _open(path: Path) -> int:
    """Open the file once and never close it: any close frees all the process's locks on a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
