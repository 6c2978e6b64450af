"""The commands that rank 0 gives each rank about a room, and the votes with which ranks answer.

A *room* is one request's handoff between two workers. A *lane* is the part of a room that joins
one prefill rank to one decode rank, for one cache group. A *vote* is a rank's report of how far a
room has come. Commands and votes are msgspec structs, because they travel between the ranks'
processes.
"""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from kvrelay.transfer.ranks.page_lists import DestinationPages
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.safety.pending_fences import WriteHazard


class _RoomCommand(Struct, tag=True, frozen=True):
    """The base of all commands."""

    room: int


class LanePlan(Struct, frozen=True):
    """What a rank must know to open one lane."""

    room: int  # Each lane has a room id of its own. See `lane_room_id`.
    remote_peer: bytes  # The other end, as a serialized `Peer`. Its shard names the cache group.
    backend: str


class OpenRoom(_RoomCommand, frozen=True):
    """Create a sender or a receiver for each of this rank's lanes."""

    request_id: str
    lanes: list[LanePlan]
    num_tokens: int | None  # On prefill, the tokens whose KV is to be sent. None on decode.


class InviteDecode(_RoomCommand, frozen=True):
    """On prefill: ask decode for its destination pages."""


class SendPages(_RoomCommand, frozen=True):
    """On prefill: send the KV that has been computed since the last `SendPages`."""

    pages: dict[str, list[int]]  # The request's page tables, by cache group.
    num_computed: int  # The leading tokens whose KV is ready.
    cached_tokens: int  # The prompt tokens that prefill found in its prefix cache.


class ExpectPages(_RoomCommand, frozen=True):
    """On decode: tell prefill where the KV is to land, and get ready to receive it."""

    destinations: dict[str, DestinationPages]  # By cache group.


class ClearRoom(_RoomCommand, frozen=True):
    """Forget the room. Lanes that are still open are aborted with `cause`."""

    cause: str
    cancelled: bool


RoomCommand = OpenRoom | InviteDecode | SendPages | ExpectPages | ClearRoom


class RoomVote(Struct, frozen=True):
    """How far a room has come on one lane, on one rank, or on all of a worker's ranks."""

    status: KVPoll = KVPoll.Bootstrapping
    started: bool = False  # On decode: whether prefill has announced any KV.
    cached_tokens: int = 0  # On decode: the prompt tokens that prefill found in its prefix cache.
    cause: str = ""  # Why the room has failed.
    cancelled: bool = False  # Whether one side ended the room by choice, with nobody at fault.


def combine_votes(votes: Sequence[RoomVote]) -> RoomVote:
    """A room is as far along as its slowest part, and has failed if any part has failed."""
    # Among failures, prefer a real fault to the cancellations that it caused elsewhere.
    worst = min(votes, key=lambda vote: (vote.status, vote.cancelled))
    started = any(vote.started for vote in votes)
    cached_tokens = max(vote.cached_tokens for vote in votes)
    return RoomVote(worst.status, started, cached_tokens, worst.cause, worst.cancelled)


class TransferRank(Protocol):
    """A rank, as rank 0's transfers see it: rank 0's own `RankTransfers`, or a follower's proxy."""

    def execute(self, command: RoomCommand) -> None:
        """A rank runs its commands and its model steps in the order in which they were given."""

    def vote(self, room: int) -> RoomVote | None:
        """The rank's vote, which may lag behind the truth. None until it has opened the room."""

    def hazards(self) -> dict[int, WriteHazard]:
        """The rooms whose pages a late write could still reach on this rank after `ClearRoom`."""
