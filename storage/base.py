"""The contract of a store. kvrelay itself adds the keys, the checksums and the deadlines."""

from collections.abc import Sequence
from typing import Protocol

Buffer = bytes | bytearray | memoryview  # A memoryview must be flat, with one-byte items.


class Store(Protocol):
    """A key-value store for KV pages.

    Keys have up to 128 lower-case letters, digits and hyphens, and entries are never empty. Two
    threads call the store at once, and other processes may share its data. Any call may block or
    raise, and any entry may vanish at any time.
    """

    def contains(self, keys: list[str]) -> list[bool]:
        """Whether each key has an entry.

        The keys are those of one prefix, first page first, and are about to be used. A store may
        take that as a hint for eviction.
        """

    def read(self, key: str) -> Buffer | None:
        """The whole entry, which the caller may keep, or None if there is none."""

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        """Store the parts end to end, all or nothing. An existing entry may be left as it is.

        The caller reuses the parts' memory once this returns.
        """

    def delete(self, key: str) -> None:
        """Remove the entry. A missing entry is not an error."""

    def close(self) -> None: ...
