"""`WatchedFile`, with which a checkpoint notices that its files changed while they were loaded."""

import os
from collections.abc import Sequence
from pathlib import Path

from kvrelay.common.errors import ConfigError


class WatchedFile:
    """One open weights file. Renaming another file over the path does not affect reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.file = path.open("rb")
        except OSError as error:
            raise self.read_error(error) from error
        self.when_opened = os.fstat(self.file.fileno())

    def was_written(self) -> bool:
        now, before = os.fstat(self.file.fileno()), self.when_opened
        return (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)

    def was_replaced(self) -> bool:
        try:
            return not os.path.samestat(self.when_opened, self.path.stat())
        except OSError:
            return True

    def read_error(self, cause: Exception) -> ConfigError:
        return ConfigError(f"cannot read the weights in {self.path}: {cause}")

    def changed_error(self) -> ConfigError:
        return ConfigError(
            f"{self.path} changed while it was being loaded. Start again when the new weights are "
            "complete."
        )

    def close(self) -> None:
        self.file.close()


def close_unchanged(files: Sequence[WatchedFile]) -> None:
    """Close a checkpoint's files. Raise if the loaded tensors may come from two checkpoints."""
    # An update replaces the files one by one, so some may have been opened before the update and
    # others after it.
    changed = [f for f in files if f.was_written() or (len(files) > 1 and f.was_replaced())]
    for file in files:
        file.close()
    if changed:
        raise changed[0].changed_error()
