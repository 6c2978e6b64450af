"""Writes the files that users ask for."""

import contextlib
import os
from pathlib import Path

from kvrelay.common.errors import ConfigError


def check_writable(path: Path) -> None:
    """Call this before the slow work whose result goes there."""
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ConfigError(f"cannot write {path}: {problem}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: permission denied")


def write_atomically(path: Path, data: bytes) -> None:
    """If it fails, an older file stays as it was."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if path.exists() and not path.is_file():  # A pipe or a terminal.
            path.write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
