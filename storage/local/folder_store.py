"""A store with one file for each entry, which any number of processes may share.

The processes keep the folder's total size in a locked file, the *ledger*.
"""

import contextlib
import errno
import os
import secrets
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvrelay.common.errors import ConfigError
from kvrelay.storage.base import Buffer
from kvrelay.storage.local.ledger import locked_ledger, try_lock
from kvrelay.storage.local.quota import (
    ENTRY,
    OTHER_KEY_PREFIX,
    FolderQuota,
    footprint,
    remove,
    stat_file,
)

SUBFOLDER = "kvrelay-pages"

# A *stamp* is a time of last use, in nanoseconds, that `_UseTimes` has chosen for a file.
_MAX_STAMPS = 1 << 15
_STAMP_LIFE_NS = 60 * 10**9
_STAMP_STEP_NS = 100  # The time resolution of some network file systems.


class FolderStore:
    """A `Store` in a private subfolder of `folder`, with LRU eviction at `max_bytes`.

    A file's modification time is the time of its last use. An entry is written to a *draft* file
    and then renamed, so that readers never see part of one.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._root = folder.absolute() / SUBFOLDER
        self._quota = FolderQuota(max_bytes)
        self._use_times = _UseTimes()
        for path, stat_path in ((folder, Path.stat), (self._root, Path.lstat)):
            try:
                problem = _unsafe_reason(stat_path(path))
            except NotADirectoryError:
                problem = "lies below a file"
            except OSError:
                problem = None  # The folder may be mounted or repaired later.
            if problem:
                raise ConfigError(
                    f"--storage-cache: {path} {problem}. Name a folder that only this user may "
                    "write, or one that does not exist yet."
                )

    def contains(self, keys: list[str]) -> list[bool]:
        names = [_file_name(key) for key in keys]
        stamps = self._use_times.issue(names)
        with contextlib.suppress(FileNotFoundError), self._folder() as folder_fd:
            return [_touch(folder_fd, *each) for each in zip(names, stamps, strict=True)]
        return [False] * len(keys)

    def read(self, key: str) -> Buffer | None:
        name = _file_name(key)
        with contextlib.suppress(FileNotFoundError), self._folder() as folder_fd:
            if status := stat_file(folder_fd, name):
                if (stamp := self._use_times.take(name)) > status.st_mtime_ns:
                    _touch(folder_fd, name, stamp)
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder_fd)
                try:
                    return os.read(fd, status.st_size)
                finally:
                    os.close(fd)
        return None

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        name = _file_name(key)
        stamp = self._use_times.take(name)
        with self._folder(create=True) as folder_fd:
            if stat_file(folder_fd, name):
                return
            try:
                self._write(folder_fd, name, parts, stamp)
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not is_full or not self._quota.free_space(folder_fd, sum(map(len, parts))):
                    raise
                self._write(folder_fd, name, parts, stamp)

    def delete(self, key: str) -> None:
        with (
            contextlib.suppress(FileNotFoundError),
            self._folder() as folder_fd,
            locked_ledger(folder_fd) as ledger,
        ):
            remove(folder_fd, _file_name(key), ledger)

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _write(self, folder_fd: int, name: str, parts: Sequence[Buffer], stamp: int) -> None:
        size = sum(map(len, parts))
        draft = f"{secrets.token_hex(16)}.draft"
        with contextlib.ExitStack() as stack:
            try:
                with self._quota.reserve(folder_fd, size):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    fd = os.open(draft, flags, 0o600, dir_fd=folder_fd)
                    stack.callback(os.close, fd)
                    try_lock(fd)  # Tells a scan of the folder that the draft's writer is alive.
                    os.ftruncate(fd, size)  # So that a scan counts the draft at its full size.
                _write_all(fd, parts)
                os.utime(fd, ns=(stamp, stamp))
                with locked_ledger(folder_fd) as ledger:
                    replaced = stat_file(folder_fd, name)
                    os.rename(draft, name, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)
                    ledger.add(-footprint(replaced.st_size if replaced else 0), footprint(size))
            except BaseException:
                # If this cleanup fails too, the quota's next scan of the folder deletes the draft.
                with contextlib.suppress(OSError):
                    if stat_file(folder_fd, draft):
                        with locked_ledger(folder_fd) as ledger:
                            remove(folder_fd, draft, ledger)
                raise

    @contextlib.contextmanager
    def _folder(self, *, create: bool = False) -> Iterator[int]:
        """Yield a descriptor of the subfolder, opened anew since a user may delete the folder."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            fd = os.open(self._root, flags)
        except FileNotFoundError:
            if not create:
                raise
            for path in (*reversed(self._root.parents), self._root):
                path.mkdir(0o700, exist_ok=True)
            fd = os.open(self._root, flags)
        try:
            if problem := _unsafe_reason(os.fstat(fd)):
                raise PermissionError(f"{self._root} {problem}")
            yield fd
        finally:
            os.close(fd)


class _UseTimes:
    """Chooses times of last use so that a prefix's later pages are evicted before its first.

    A later page is useless without the earlier ones, but pages are read and written first to last,
    so the real times would have the wrong order. Instead, `contains` issues each page of a prefix a
    slightly older time than the page before, and a read or write soon afterwards takes that time.
    """

    def __init__(self) -> None:
        self._issued: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()

    def issue(self, names: list[str]) -> list[int]:
        now = time.time_ns()
        stamps = [now - depth * _STAMP_STEP_NS for depth in range(len(names))]
        with self._lock:
            for name, stamp in zip(names, stamps, strict=True):
                self._issued[name] = stamp
                self._issued.move_to_end(name)
            while len(self._issued) > _MAX_STAMPS:
                self._issued.popitem(last=False)
        return stamps

    def take(self, name: str) -> int:
        now = time.time_ns()
        with self._lock:
            stamp = self._issued.pop(name, now)
        return stamp if now - stamp < _STAMP_LIFE_NS else now


def _file_name(key: str) -> str:
    is_page_key = ENTRY.fullmatch(f"{key}.page") and not key.startswith(OTHER_KEY_PREFIX)
    name = f"{key}.page" if is_page_key else f"{OTHER_KEY_PREFIX}{key}.page"
    if not ENTRY.fullmatch(name):
        raise ValueError(f"{key!r} is not a key")
    return name


def _unsafe_reason(status: os.stat_result) -> str | None:
    """Why a path must not hold pages, or None if it is a folder that only this user can write."""
    if not stat.S_ISDIR(status.st_mode):
        return "is not a folder"
    if status.st_uid != os.geteuid():
        return "belongs to another user"
    return "may be written by other users" if status.st_mode & 0o022 else None


def _touch(folder_fd: int, name: str, stamp: int) -> bool:
    """Set a file's time of last use. Return whether the file exists."""
    try:
        os.utime(name, ns=(stamp, stamp), dir_fd=folder_fd, follow_symlinks=False)
    except FileNotFoundError:
        return False
    except OSError:  # A disk that has become read-only can still serve reads.
        return stat_file(folder_fd, name) is not None
    return True


def _write_all(fd: int, parts: Sequence[Buffer]) -> None:
    for part in parts:
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(fd, rest) :]
