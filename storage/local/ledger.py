"""The ledger: a small locked file in which all the processes that share a folder keep its size."""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Iterator

_NAME = "ledger"
_RECORD = struct.Struct("<qq")  # `total_bytes` and `turnover_bytes`.
_LOCK_TIMEOUT_S = 5.0


class FolderLedger:
    """The contents of the ledger file, valid while `locked_ledger` holds its lock.

    Add a file's size before the file appears, and subtract it after the file is gone. A process
    that is killed in between then only overstates the total.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        record = os.pread(fd, _RECORD.size, 0)
        total, turnover = _RECORD.unpack(record) if len(record) == _RECORD.size else (-1, -1)
        # A ledger that is empty or damaged counts as new, and its total cannot be trusted.
        self.is_new = not 0 <= total <= turnover < 1 << 62
        self.total_bytes: int = 0 if self.is_new else total
        # The sum of the absolute sizes of all changes ever made. Its growth during a scan of the
        # folder bounds that scan's error.
        self.turnover_bytes: int = 0 if self.is_new else turnover

    def add(self, num_bytes: int, moved_bytes: int = 0) -> None:
        """Change the total by `num_bytes`.

        `moved_bytes` is the size of a renamed file. It adds only to the turnover, because a
        concurrent scan may count that file twice or not at all.
        """
        self.total_bytes = max(self.total_bytes + num_bytes, 0)
        self.turnover_bytes += abs(num_bytes) + moved_bytes
        os.pwrite(self._fd, _RECORD.pack(self.total_bytes, self.turnover_bytes), 0)

    def reconcile(self, counted_bytes: int, turnover_before: int) -> None:
        """Correct the total from a scan of the folder that was made without the lock.

        The scan's count is off by at most the turnover since `turnover_before`, so the total is
        only moved to within that distance of the count.
        """
        uncertainty = abs(self.turnover_bytes - turnover_before)
        total = min(max(self.total_bytes, counted_bytes - uncertainty), counted_bytes + uncertainty)
        self.add(total - self.total_bytes)


@contextlib.contextmanager
def locked_ledger(folder_fd: int) -> Iterator[FolderLedger]:
    """Lock the folder's ledger against other threads and processes, or raise `TimeoutError`."""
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
