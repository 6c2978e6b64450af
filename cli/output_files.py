"""Writes the reports, plots and calibration files that the commands produce."""

import contextlib
import os
from pathlib import Path

from kvrelay.common.errors import ConfigError


def check_writable(path: Path) -> None:
    """Raise if `path` cannot be written. Call this before the slow work that will fill it."""
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ConfigError(f"cannot write {path}: {problem}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: permission denied")


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path`. If the write fails, an older file at `path` stays intact."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if path.exists() and not path.is_file():  # A pipe or a terminal cannot be replaced.
            path.write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
