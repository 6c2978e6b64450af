"""What a worker's first rank tells each rank about a room, and how a rank answers."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from kvrelay.transfer.pursuits import Hazard
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.tables import Wanted


class _Order(Struct, tag=True, frozen=True):
    room: int


class LanePlan(Struct, frozen=True):
    room: int  # Its own.
    far_end: bytes  # A `Peer`, whose shard names the group.
    backend: str


class Open(_Order, frozen=True):
    request_id: str
    lanes: list[LanePlan]
    num_tokens: int | None  # To send. None on the side that receives.


class Invite(_Order, frozen=True):
    pass


class Send(_Order, frozen=True):
    pages: dict[str, list[int]]  # By group.
    num_computed: int
    cached_tokens: int


class Expect(_Order, frozen=True):
    wanted: dict[str, Wanted]  # By group.


class Clear(_Order, frozen=True):
    """Lanes that are still open are aborted, with this cause."""

    cause: str
    cancelled: bool


Order = Open | Invite | Send | Expect | Clear


class Vote(Struct, frozen=True):
    status: KVPoll = KVPoll.Bootstrapping
    started: bool = False  # Whether any KV has been announced.
    cached_tokens: int = 0
    cause: str = ""
    cancelled: bool = False


def tally(votes: Sequence[Vote]) -> Vote:
    """A room is as far as its slowest part, and has failed if any part has."""
    # A fault says more than the cancellations that follow from it.
    worst = min(votes, key=lambda vote: (vote.status, vote.cancelled))
    started, cached = any(v.started for v in votes), max(v.cached_tokens for v in votes)
    return Vote(worst.status, started, cached, worst.cause, worst.cancelled)


class Rank(Protocol):
    """It carries out its orders, and its share of each step, in the order given."""

    def order(self, order: Order) -> None: ...

    def vote(self, room: int) -> Vote | None:
        """May be out of date, but never ahead. None until it has opened the room."""

    def hazards(self) -> dict[int, Hazard]:
        """Each cleared room that is not known to be safe from writes."""
