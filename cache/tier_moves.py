"""What a worker's first rank asks of every rank about its tiers, as plain data."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol


class MoveKind(Enum):
    SAVE = auto()  # From the device to the host tier.
    LOAD = auto()  # And back.
    PROBE = auto()  # Whether storage has them.
    READ = auto()  # From storage to the device.
    STASH = auto()  # From the device to a buffer, so that no page waits for storage.
    STASH_HOST = auto()  # Likewise from the host tier.
    WRITE = auto()  # From the buffer to storage.

    @property
    def fills_device(self) -> bool:
        return self in (MoveKind.LOAD, MoveKind.READ)


class MoveItem(NamedTuple):
    """One page of one group. Its `digest` names it in storage."""

    group: str
    digest: bytes
    source: int = 0
    target: int = 0


@dataclass(frozen=True)
class TierMove:
    way: MoveKind
    items: list[MoveItem]
    batch: int = 0  # Joins a write to its stash.


class MoveExecutor(Protocol):
    """All ranks together. A move starts after the steps that were launched, and ends in time."""

    def start(self, number: int, move: TierMove) -> None: ...

    def pop_finished(self) -> list[tuple[int, list[bool]]]:
        """Each move that every rank has ended, with which of its items worked on all of them."""
