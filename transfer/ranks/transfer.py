"""One request's KV handoff, as rank 0 decides it from the votes of all the worker's ranks.

A *handoff* moves a prompt's KV from a prefill worker to a decode worker, and a *room* is one
attempt at it. A rank's *vote* is its report of how far the room has come.
"""

from collections.abc import Sequence

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.errors import KVTransferError
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.ranks.commands import (
    ClearRoom,
    ExpectPages,
    InviteDecode,
    RoomCommand,
    RoomVote,
    SendPages,
    TransferRank,
    combine_votes,
)
from kvrelay.transfer.ranks.page_lists import DestinationPages, destination_pages, source_pages
from kvrelay.transfer.room import KVPoll

_CANCELLED = RoomVote(KVPoll.Failed, cause="the request was cancelled", cancelled=True)


class Transfer:
    """This worker's side of one room, across all the ranks that take part in it.

    `PrefillRole` or `DecodeRole` gets a `Transfer` from the `KVTransferManager`, and ends it with
    the manager's `close_sender` or `close_receiver`. Prefill calls `invite` and `send`, decode
    calls `send_destinations`, and both `poll` until the transfer ends. The transfer succeeds once
    every rank has succeeded, and fails as soon as one rank has failed.
    """

    def __init__(
        self,
        room: int,
        request_id: str,
        peer: Peer,
        *,
        backend: str,
        serial: int,
        groups: Sequence[KVCacheSpec],
        ranks: list[TransferRank],
    ) -> None:
        self.id = room
        self.request_id = request_id
        self.peer = peer  # The worker on the other side.
        # For the metrics' label. If ranks or pools use different backends, this is the first one.
        self.backend = backend
        self.serial = serial  # Higher for a transfer that was opened later.
        self.destinations: dict[str, DestinationPages] = {}  # On decode, by cache group.
        self._groups = groups
        self._ranks = ranks
        self._outcome = RoomVote()  # The ranks' combined vote at the last `poll`.
        self._num_sent_tokens = 0

    @property
    def is_revocable(self) -> bool:
        """On decode: whether the transfer is open, and prefill has announced no KV so far."""
        return self._outcome.status.is_open and not self._outcome.started

    @property
    def peer_cached_tokens(self) -> int:
        """On decode: the prompt tokens that prefill found in its own prefix cache."""
        return self._outcome.cached_tokens

    def poll(self) -> KVPoll:
        """The status of the slowest rank. `Success` and `Failed` are final."""
        if self._outcome.status.is_open:
            votes = [rank.vote(self.id) or RoomVote() for rank in self._ranks]
            self._outcome = combine_votes(votes)
        return self._outcome.status

    def error(self) -> KVTransferError:
        """Why the transfer has failed."""
        return KVTransferError(self._outcome.cause, cancelled=self._outcome.cancelled)

    def is_open_on_every_rank(self) -> bool:
        """Whether every rank has carried out the command to open the room, and so has a vote."""
        return all(rank.vote(self.id) for rank in self._ranks)

    def invite(self) -> None:
        """On prefill: asks decode to reserve pages for the KV, and to reply with their numbers."""
        self._broadcast(InviteDecode(self.id))

    def send(self, table: PageTable, num_computed: int, cached_tokens: int) -> None:
        """On prefill: sends what has not been sent yet of the first `num_computed` tokens' KV."""
        if num_computed > self._num_sent_tokens:
            self._num_sent_tokens = num_computed
            pages = source_pages(table, self._groups)
            self._broadcast(SendPages(self.id, pages, num_computed, cached_tokens))

    def send_destinations(self, table: PageTable, num_tokens: int) -> None:
        """On decode: tells prefill which pages of the first `num_tokens` tokens it must fill."""
        self.destinations = destination_pages(table, self._groups, num_tokens)
        self._broadcast(ExpectPages(self.id, self.destinations))

    def revoke(self, cause: str) -> None:
        """Fails the transfer by choice, so that the router blames neither worker.

        This tells no rank. The caller must then close the transfer through the manager.
        """
        self._outcome = RoomVote(KVPoll.Failed, cause=cause, cancelled=True)

    def clear(self) -> None:
        """For the manager: makes every rank forget the room, and abort it if it is still open."""
        if self._outcome.status.is_open:
            self._outcome = _CANCELLED
        self._broadcast(ClearRoom(self.id, self._outcome.cause, self._outcome.cancelled))

    def may_be_written(self) -> bool:
        """After `clear`: whether a write could still land in the destination pages of any rank."""
        if not self.destinations or self._outcome.status is KVPoll.Success:
            return False
        return any(self.id in rank.hazards() for rank in self._ranks)

    def _broadcast(self, command: RoomCommand) -> None:
        # Rank 0 executes a command inline, so it goes last and the other ranks work meanwhile.
        for rank in reversed(self._ranks):
            rank.execute(command)
