"""The temporary folder of a private Ray, and the removal of those that killed servers left."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "kv-"
# This file marks a folder as kvrelay's. The process that owns the folder keeps the file locked, so
# an unlocked file means that the owner has died.
_LOCK_NAME = "kvrelay.lock"


@contextlib.contextmanager
def temporary_home(parent: Path) -> Iterator[Path]:
    """Remove the abandoned folders in `parent`, then yield a new folder and remove it after."""
    for folder in parent.glob(f"{_PREFIX}*"):
        _remove_if_abandoned(folder)
    home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with (home / f"{_LOCK_NAME}.new").open("w") as lock:
        try:
            # Rename the file only once it is locked. Otherwise another server that is starting
            # could take `home` for abandoned, and remove it.
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(lock.name).rename(home / _LOCK_NAME)
            yield home
        finally:
            shutil.rmtree(home, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    # OSError: the folder is gone, is not kvrelay's, or is locked by a running server.
    with contextlib.suppress(OSError):
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
            with (folder / _LOCK_NAME).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
