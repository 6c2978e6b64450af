"""Keeps a folder within its size limit, by evicting the least recently used entries.

The processes that share the folder keep its total size in a locked file, the *ledger*.
"""

import contextlib
import errno
import heapq
import os
import re
import stat
from collections.abc import Iterator

from kvrelay.storage.local.ledger import FolderLedger, locked_ledger, try_lock

# The folder may hold a user's own files, so only names that match ENTRY or DRAFT are counted or
# deleted. A KV page's file is named after its key: "kvrelay", a format number, and a hash. A store
# also accepts other keys, whose files start with OTHER_KEY_PREFIX to mark them as kvrelay's.
OTHER_KEY_PREFIX = "kvrelay-key-"
ENTRY = re.compile(rf"(kvrelay[0-9]+-[0-9a-f]{{64}}|{OTHER_KEY_PREFIX}[a-z0-9-]{{1,128}})\.page")
# An entry that is being written. Its writer keeps the file locked.
DRAFT = re.compile(r"[0-9a-f]{32}\.draft")

_BLOCK_BYTES = 4096
_MAX_VICTIMS = 1 << 16
_MAX_SCANS = 8


def footprint(num_bytes: int) -> int:
    """The disk space that a file of this size is counted as: whole disk blocks."""
    return -(-num_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def stat_file(folder_fd: int, name: str) -> os.stat_result | None:
    """The status of a regular file. None if it is missing, or is a link or anything else."""
    try:
        status = os.stat(name, dir_fd=folder_fd, follow_symlinks=False)
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def remove(folder_fd: int, name: str, ledger: FolderLedger) -> None:
    """Delete a file, if it exists, and take its size off the ledger."""
    if status := stat_file(folder_fd, name):
        os.unlink(name, dir_fd=folder_fd)
        ledger.add(-footprint(status.st_size))


class FolderQuota:
    """Makes room for new entries. One scan of the folder finds the victims for many writes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        # Candidates for eviction, as (time of last use, file name), the oldest last.
        self._victims: list[tuple[int, str]] = []
        self._has_scanned = False

    @contextlib.contextmanager
    def reserve(self, folder_fd: int, num_bytes: int) -> Iterator[None]:
        """Make room for a file of `num_bytes`, and keep the ledger locked while it is created."""
        needed = footprint(num_bytes)
        if needed > self._max_bytes:
            raise OSError(errno.EFBIG, f"an entry of {num_bytes} bytes exceeds --storage-cache-gb")
        for _ in range(_MAX_SCANS):
            with locked_ledger(folder_fd) as ledger:
                total_is_trusted = self._has_scanned and not ledger.is_new
                if total_is_trusted and self._evict(folder_fd, ledger, self._max_bytes - needed):
                    ledger.add(needed)
                    try:
                        yield
                    except OSError:
                        ledger.add(-needed)
                        raise
                    return
            self._scan(folder_fd)
        raise OSError(errno.EBUSY, "all of --storage-cache-gb is taken by writes under way")

    def free_space(self, folder_fd: int, num_bytes: int) -> bool:
        """Evict `num_bytes`, for a disk that filled up before the quota did.

        Returns False if the folder has too little to evict.
        """
        for _ in range(2):
            with locked_ledger(folder_fd) as ledger:
                target = ledger.total_bytes - footprint(num_bytes)
                if target < 0 or self._evict(folder_fd, ledger, target):
                    return target >= 0
            self._scan(folder_fd)
        return False

    def _evict(self, folder_fd: int, ledger: FolderLedger, target_bytes: int) -> bool:
        """Evict until the folder holds at most `target_bytes`, sparing files used since the scan.

        Returns False if the last scan's candidates ran out first.
        """
        while ledger.total_bytes > target_bytes:
            if not self._victims:
                return False
            used_ns, name = self._victims.pop()
            if (status := stat_file(folder_fd, name)) and status.st_mtime_ns == used_ns:
                remove(folder_fd, name, ledger)
        return True

    def _scan(self, folder_fd: int) -> None:
        """Find new victims, correct the ledger, and delete the drafts of dead writers.

        The listing itself runs without the ledger's lock, so that other writers go on meanwhile.
        """
        counted_bytes = 0
        drafts = []

        def entries() -> Iterator[tuple[int, str]]:
            nonlocal counted_bytes
            with os.scandir(folder_fd) as listing:
                for name in (each.name for each in listing):
                    is_entry = ENTRY.fullmatch(name)
                    if (is_entry or DRAFT.fullmatch(name)) and (
                        status := stat_file(folder_fd, name)
                    ):
                        counted_bytes += footprint(status.st_size)
                        if is_entry:
                            yield status.st_mtime_ns, name
                        else:
                            drafts.append(name)

        with locked_ledger(folder_fd) as ledger:
            turnover_before = ledger.turnover_bytes
        victims = heapq.nsmallest(_MAX_VICTIMS, entries())[::-1]
        with locked_ledger(folder_fd) as ledger:
            ledger.reconcile(counted_bytes, turnover_before)
            for name in drafts:
                if _is_abandoned(folder_fd, name):
                    remove(folder_fd, name, ledger)
            self._victims, self._has_scanned = victims, True


def _is_abandoned(folder_fd: int, draft: str) -> bool:
    try:
        fd = os.open(draft, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=folder_fd)
    except FileNotFoundError:
        return False
    try:
        return try_lock(fd)
    finally:
        os.close(fd)
