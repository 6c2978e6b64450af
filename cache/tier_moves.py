"""Moves of pages between tiers, as plain data that rank 0 sends to every rank."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol


class MoveKind(Enum):
    """What a move does.

    A write to storage takes two moves. The first *stashes* the pages: it copies them to a buffer,
    so that no page stays locked while storage is slow. The second writes the buffer.
    """

    SAVE = auto()  # From the device to the host tier.
    LOAD = auto()  # From the host tier to the device.
    PROBE = auto()  # Ask whether storage has the pages.
    READ = auto()  # From storage to the device.
    STASH = auto()  # From the device to a stash.
    STASH_HOST = auto()  # From the host tier to a stash.
    WRITE = auto()  # From a stash to storage.

    @property
    def fills_device(self) -> bool:
        return self in (MoveKind.LOAD, MoveKind.READ)


class MoveItem(NamedTuple):
    """One page of one cache group, within a move."""

    group: str
    digest: bytes  # Names the page in storage.
    source: int = 0  # Page id in the source pool, if the move has one.
    target: int = 0  # Page id in the target pool, if the move has one.


@dataclass(frozen=True)
class TierMove:
    """One operation on a list of pages. Each rank carries it out on its own shard of each page."""

    kind: MoveKind
    items: list[MoveItem]
    stash_id: int = 0  # Names the buffer that a STASH or STASH_HOST fills and that a WRITE reads.


MoveOutcome = tuple[int, list[bool]]  # A move's number, and which of its items succeeded.


class MoveExecutor(Protocol):
    """Runs moves on all of a worker's ranks, for `TieredCache`.

    A move starts after the model steps that were already launched, and ends within a bounded time.
    """

    def start(self, number: int, move: TierMove) -> None:
        """Start a move in the background. `pop_finished` reports it under `number`."""

    def pop_finished(self) -> list[MoveOutcome]:
        """The outcomes of moves that every rank has ended. An item must succeed on every rank."""


class FollowerMovers(Protocol):
    """Rank 0's connection to the worker's other ranks, each of which moves its own shard."""

    def announce_move(self, number: int, move: TierMove) -> None:
        """Have every other rank start the move."""

    def pop_move_outcome(self) -> MoveOutcome | None:
        """One rank's outcome of one move, or None if no outcome is waiting."""
