"""How full a folder is, as all the processes that share it agree."""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Iterator

_NAME = "ledger"
_RECORD = struct.Struct("<qq")
_LOCK_TIMEOUT_S = 5.0


class FolderLedger:
    """Add before a file appears and subtract after it is gone: a kill then only overstates."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        record = os.pread(fd, _RECORD.size, 0)
        total, turnover = _RECORD.unpack(record) if len(record) == _RECORD.size else (-1, -1)
        self.is_new = not 0 <= total <= turnover < 1 << 62
        self.total_bytes: int = 0 if self.is_new else total
        self.turnover_bytes: int = 0 if self.is_new else turnover  # Of all that came or went.

    def add(self, num_bytes: int, moved_bytes: int = 0) -> None:
        self.total_bytes = max(self.total_bytes + num_bytes, 0)
        self.turnover_bytes += abs(num_bytes) + moved_bytes
        os.pwrite(self._fd, _RECORD.pack(self.total_bytes, self.turnover_bytes), 0)

    def reconcile(self, counted_bytes: int, turnover_before: int) -> None:
        """A count made without the lock is off by at most what came or went meanwhile."""
        doubt = abs(self.turnover_bytes - turnover_before)
        total = min(max(self.total_bytes, counted_bytes - doubt), counted_bytes + doubt)
        self.add(total - self.total_bytes)


@contextlib.contextmanager
def locked_ledger(folder_fd: int) -> Iterator[FolderLedger]:
    fd = os.open(_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder_fd)
    try:
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        while not try_lock(fd):
            if time.monotonic() > deadline:
                raise TimeoutError("another process has kept the folder's ledger locked")
            time.sleep(0.0005)
        yield FolderLedger(fd)
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
