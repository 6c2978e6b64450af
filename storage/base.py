"""What a store must do. Keys, checksums and deadlines are not its business."""

from collections.abc import Sequence
from typing import Protocol

Buffer = bytes | bytearray | memoryview  # Flat, and of single bytes.


class Store(Protocol):
    """Non-empty entries under keys of up to 128 lower-case letters, digits and hyphens.

    Two threads call it at once, and other processes may share what is behind it. Any call may
    block or raise, and any entry may vanish at any time.
    """

    def contains(self, keys: list[str]) -> list[bool]:
        """The keys are those of a prefix, first page first, and are about to be used."""

    def read(self, key: str) -> Buffer | None:
        """The whole entry, which the caller may keep, or None if there is none."""

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        """Stores the parts end to end, all or nothing. An existing entry may be left as it is.

        The caller reuses the parts' memory once this returns.
        """

    def delete(self, key: str) -> None:
        """An entry that is not there is no error."""

    def close(self) -> None: ...
