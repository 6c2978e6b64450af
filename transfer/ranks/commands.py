"""What a worker's first rank tells each rank about a room, and how a rank answers."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from kvrelay.transfer.ranks.page_lists import DestinationPages
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.safety.pending_fences import WriteHazard


class _RoomCommand(Struct, tag=True, frozen=True):
    room: int


class LanePlan(Struct, frozen=True):
    room: int  # Its own.
    far_end: bytes  # A `Peer`, whose shard names the group.
    backend: str


class OpenRoom(_RoomCommand, frozen=True):
    request_id: str
    lanes: list[LanePlan]
    num_tokens: int | None  # To send. None on the side that receives.


class InviteDecode(_RoomCommand, frozen=True):
    pass


class SendPages(_RoomCommand, frozen=True):
    pages: dict[str, list[int]]  # By group.
    num_computed: int
    cached_tokens: int


class ExpectPages(_RoomCommand, frozen=True):
    wanted: dict[str, DestinationPages]  # By group.


class ClearRoom(_RoomCommand, frozen=True):
    """Lanes that are still open are aborted, with this cause."""

    cause: str
    cancelled: bool


RoomCommand = OpenRoom | InviteDecode | SendPages | ExpectPages | ClearRoom


class RoomVote(Struct, frozen=True):
    status: KVPoll = KVPoll.Bootstrapping
    started: bool = False  # Whether any KV has been announced.
    cached_tokens: int = 0
    cause: str = ""
    cancelled: bool = False


def combine_votes(votes: Sequence[RoomVote]) -> RoomVote:
    """A room is as far as its slowest part, and has failed if any part has."""
    # A fault says more than the cancellations that follow from it.
    worst = min(votes, key=lambda vote: (vote.status, vote.cancelled))
    started, cached = any(v.started for v in votes), max(v.cached_tokens for v in votes)
    return RoomVote(worst.status, started, cached, worst.cause, worst.cancelled)


class TransferRank(Protocol):
    """It carries out its orders, and its share of each step, in the order given."""

    def order(self, order: RoomCommand) -> None: ...

    def vote(self, room: int) -> RoomVote | None:
        """May be out of date, but never ahead. None until it has opened the room."""

    def hazards(self) -> dict[int, WriteHazard]:
        """Each cleared room that is not known to be safe from writes."""
