"""A worker's rooms, as its first rank decides them from the votes of all its ranks."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.errors import InvalidRequestError, KVTransferError
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.pairing import check_specs, choose_backend
from kvrelay.transfer.plan import lane_ends_of, lane_room_id, plan_lanes
from kvrelay.transfer.ranks.commands import (
    ClearRoom,
    ExpectPages,
    InviteDecode,
    LanePlan,
    OpenRoom,
    RoomCommand,
    RoomVote,
    SendPages,
    TransferRank,
    combine_votes,
)
from kvrelay.transfer.ranks.page_lists import DestinationPages, destination_pages, source_pages
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.safety.quarantine import Quarantine

logger = logging.getLogger(__name__)

_CANCELLED = RoomVote(KVPoll.Failed, cause="the request was cancelled", cancelled=True)


class Transfer:
    """A room on all the ranks that have a lane of it. Its methods are those of one lane."""

    def __init__(
        self,
        opened: OpenRoom,
        peer: Peer,
        backend: str,
        groups: Sequence[KVCacheSpec],
        ranks: list[TransferRank],
        forget: Callable[[], object],
    ) -> None:
        self.id = opened.room
        self.request_id = opened.request_id
        self.peer = peer
        self.backend = backend
        self.invited = False
        self.wanted: dict[str, DestinationPages] = {}
        self.verdict = RoomVote()  # As of the last poll.
        self._groups = groups
        self._ranks = ranks
        self._forget = forget
        self._num_sent = 0

    def poll(self) -> KVPoll:
        if self.verdict.status.is_open:
            self.verdict = combine_votes([rank.vote(self.id) or RoomVote() for rank in self._ranks])
        return self.verdict.status

    def is_on_every_rank(self) -> bool:
        return all(rank.vote(self.id) for rank in self._ranks)

    def invite(self) -> None:
        self.invited = True
        self._order(InviteDecode(self.id))

    def send(self, table: PageTable, num_computed: int, cached_tokens: int) -> None:
        if num_computed > self._num_sent:
            self._num_sent = num_computed
            self._order(
                SendPages(self.id, source_pages(table, self._groups), num_computed, cached_tokens)
            )

    def send_destinations(self, table: PageTable, num_tokens: int) -> None:
        self.wanted = destination_pages(table, self._groups, num_tokens)
        self._order(ExpectPages(self.id, self.wanted))

    def revoke(self, cause: str) -> None:
        """Ends the room by choice. Call `clear` next."""
        self.verdict = RoomVote(KVPoll.Failed, cause=cause, cancelled=True)

    def clear(self) -> None:
        if self.verdict.status.is_open:
            self.verdict = _CANCELLED
        self._order(ClearRoom(self.id, self.verdict.cause, self.verdict.cancelled))
        self._forget()

    def may_be_written(self) -> bool:
        """After `clear`."""
        if not self.wanted or self.verdict.status is KVPoll.Success:
            return False
        return any(self.id in rank.hazards() for rank in self._ranks)

    def _order(self, order: RoomCommand) -> None:
        for rank in reversed(self._ranks):  # The followers work while this rank does.
            rank.order(order)


class KVTransferManager:
    def __init__(
        self, rank_transfers: RankTransfers, followers: Sequence[tuple[TransferRank, Peer]] = ()
    ) -> None:
        self.me = Peer(followers=[peer for _, peer in followers])
        self.me.MergeFrom(rank_transfers.lane_registry.me)
        self.context = rank_transfers.lane_registry.context
        self.rooms: dict[int, Transfer] = {}
        self.received_tokens: Counter[str] = Counter()  # By backend.
        self.received_pages: Counter[str] = Counter()  # By cache group.
        self.failed_transfers = 0
        self.last_error = ""
        self._rank_transfers = rank_transfers
        self._ranks: list[TransferRank] = [rank_transfers, *(rank for rank, _ in followers)]
        self._own_ends = lane_ends_of(self.me)
        self.quarantine = Quarantine(self._ranks, self.context.clock)

    @property
    def is_fake(self) -> bool:
        """Whether this worker stands in for its own prefill peer."""
        return self.me.offers[0].name == "fake"

    def open_sender(self, room: int, decode: Peer, num_tokens: int, request_id: str) -> Transfer:
        return self._open(OpenRoom(room, request_id, [], num_tokens), decode)

    def open_receiver(self, room: int, prefill: Peer, request_id: str) -> Transfer:
        return self._open(OpenRoom(room, request_id, [], None), prefill)

    def pop_safe_pages(self) -> list[int]:
        self._rank_transfers.advance_fences()
        return self.quarantine.pop_safe_pages()

    def count_failure(self, room: Transfer) -> KVTransferError:
        """Returns the cause of a failed room. One that was cancelled does not count."""
        if not room.verdict.cancelled:
            self.failed_transfers += 1
            self.last_error = room.verdict.cause
            logger.warning("request %s: a handoff failed: %s", room.request_id, room.verdict.cause)
        return KVTransferError(room.verdict.cause, cancelled=room.verdict.cancelled)

    def _open(self, order: OpenRoom, peer: Peer) -> Transfer:
        """Raises, before any rank has heard of the room, if one of its lanes cannot work."""
        if order.room in self.rooms or order.room in self.quarantine:
            raise InvalidRequestError(f"room {order.room} is already in use")
        sending, own, far = order.num_tokens is not None, self._own_ends, lane_ends_of(peer)
        prefill, decode = (own, far) if sending else (far, own)
        check_specs(prefill[0].peer, decode[0].peer)  # Two models may have no lane to fail on.
        lanes: dict[int, list[LanePlan]] = {}
        for lane, (source, destination) in enumerate(plan_lanes(prefill, decode)):
            here, there = (source, destination) if sending else (destination, source)
            backend = choose_backend(source.peer, destination.peer)
            plan = LanePlan(lane_room_id(order.room, lane), there.peer.SerializeToString(), backend)
            lanes.setdefault(here.rank, []).append(plan)
        for number, own_lanes in lanes.items():
            self._ranks[number].order(
                OpenRoom(order.room, order.request_id, own_lanes, order.num_tokens)
            )
        ranks = [self._ranks[number] for number in sorted(lanes)]
        forget = partial(self.rooms.pop, order.room)
        backend, groups = lanes[min(lanes)][0].backend, self._rank_transfers.lane_registry.groups
        self.rooms[order.room] = Transfer(order, peer, backend, groups, ranks, forget)
        return self.rooms[order.room]
