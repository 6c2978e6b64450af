"""Which of this user's ranks on this machine are computing.

Each holds a lock on its own byte of one empty file. The system frees a dead process's locks.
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

_SEATS = 1 << 62  # So many that a rank can draw its own by lot.
_SLOWEST_LOOK_S = 100e-6  # Beyond this a server keeps the locks, and each layer would wait for it.

_KIND = [("kind", c_short), ("whence", c_short)]
_RANGE = [("start", c_int64), ("length", c_int64), ("pid", c_int)]


class _FileLock(ctypes.Structure):
    _fields_ = [*_KIND, *_RANGE] if sys.platform == "linux" else [*_RANGE, *_KIND]


def roster_path() -> Path:
    """Several machines may share one home folder."""
    return cache_folder() / "kvrelay" / f"computing-{socket.gethostname()}"


class BusyRanks:
    """Ranks in one process do not see each other. Every method may raise `OSError`; none waits."""

    def __init__(self, path: Path) -> None:
        self._file = _open(path)
        self._seat = secrets.randbelow(_SEATS)
        self._present = False
        self.enter()
        self.leave()
        if min(timeit.repeat(lambda: self._any_seat(0, _SEATS), number=1)) > _SLOWEST_LOOK_S:
            raise OSError(f"locks on {path} are slow, as on a network file system")
        weakref.finalize(self, fcntl.lockf, self._file, fcntl.LOCK_UN, 1, self._seat).atexit = False

    def enter(self) -> None:
        if not self._present:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._seat)
            self._present = True

    def leave(self) -> None:
        if self._present:
            self._present = False
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._seat)

    def others(self) -> tuple[int, int]:
        """How many come before this rank, and after it, in an order on which all agree."""
        return self._count(0, self._seat), self._count(self._seat + 1, _SEATS)

    def _count(self, start: int, stop: int) -> int:
        count, unseen = 0, [(start, stop)]
        while unseen:
            start, stop = unseen.pop()
            if start < stop and (lock := self._any_seat(start, stop)):
                count += 1
                # A length of 0 is to the end, as when a backup program locks the whole file.
                end = lock.start + lock.length if lock.length else stop
                unseen += [(start, lock.start), (end, stop)]
        return count

    def _any_seat(self, start: int, stop: int) -> _FileLock | None:
        """The system names one lock in the range, and not always the first."""
        question = bytes(_FileLock(kind=fcntl.F_WRLCK, start=start, length=stop - start))
        lock = _FileLock.from_buffer_copy(fcntl.fcntl(self._file, fcntl.F_GETLK, question))
        return None if lock.kind == fcntl.F_UNLCK else lock


@functools.cache
def _open(path: Path) -> int:
    """For good: to close any descriptor of a file frees all the process's locks on it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
