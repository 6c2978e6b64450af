"""The entry point of the KV handoff: the one object in this package that a role calls.

A *room* is one attempt to move a prompt's KV between two workers. A *lane* is the part of a room
between one prefill rank and one decode rank, for one cache group. The pages of a failed room are
*quarantined* (kept out of use) until the sender confirms that its writes are over, or until a
*fence* on the decode side has blocked those writes.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

from kvrelay.common.errors import InvalidRequestError, KVTransferError
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.pairing import check_specs, choose_backend
from kvrelay.transfer.plan import lane_ends_of, lane_room_id, plan_lanes
from kvrelay.transfer.ranks.commands import LanePlan, OpenRoom, TransferRank
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.transfer.ranks.transfer import Transfer
from kvrelay.transfer.safety.quarantine import Quarantine

logger = logging.getLogger(__name__)


class KVTransferManager:
    """Opens and closes a worker's KV transfers, and counts their outcomes.

    The manager lives on rank 0, and only the worker's loop thread may change it. Below it are two
    layers: a `Transfer` makes the ranks agree on one request's handoff, and each rank's
    `RankTransfers` drives that rank's senders and receivers.
    """

    def __init__(
        self, rank_transfers: RankTransfers, followers: Sequence[tuple[TransferRank, Peer]] = ()
    ) -> None:
        """`rank_transfers` is rank 0's. `followers` has each other rank, with its description."""
        self._rank_transfers = rank_transfers
        self._lane_registry = rank_transfers.lane_registry
        self._ranks: list[TransferRank] = [rank_transfers, *(rank for rank, _ in followers)]
        self.set_peers([self._lane_registry.me, *(peer for _, peer in followers)])
        self._serials = count()
        self.open_transfers: dict[int, Transfer] = {}  # By room id.
        self.quarantine = Quarantine(
            [rank.hazards for rank in self._ranks], self._lane_registry.context.clock
        )
        self.received_tokens: Counter[str] = Counter()  # By backend.
        self.received_pages: Counter[str] = Counter()  # By cache group.
        self.failed_transfers = 0
        self.last_error = ""

    @property
    def is_fake(self) -> bool:
        """Whether the `fake` backend is in use, with which decode needs no prefill worker."""
        return self.me.offers[0].name == "fake"

    @property
    def needs_polling(self) -> bool:
        """Whether a deadline or a fence is pending, so that the loop must not sleep for long."""
        return bool(self.open_transfers or self.quarantine)

    @property
    def num_checksum_mismatches(self) -> int:
        """The chunks that rank 0 has received with a wrong checksum. Followers report their own."""
        return self._rank_transfers.num_checksum_mismatches

    def set_peers(self, ranks: Sequence[Peer]) -> None:
        """Takes each rank's description in the worker's role. No transfer may be open."""
        me = Peer(followers=ranks[1:])
        me.MergeFrom(ranks[0])
        # What another worker must know to pair with this one: its ranks, KV layout and backends.
        self.me = me
        self._own_ends = lane_ends_of(me)

    def open_sender(self, room: int, decode: Peer, num_tokens: int, request_id: str) -> Transfer:
        """Opens the prefill side of a room, to send the KV of `num_tokens` tokens."""
        return self._open(room, decode, request_id, num_tokens)

    def open_receiver(self, room: int, prefill: Peer, request_id: str) -> Transfer:
        """Opens the decode side of a room."""
        return self._open(room, prefill, request_id, None)

    def close_sender(self, transfer: Transfer) -> None:
        """Ends a transfer on every rank, and aborts it if it is still under way."""
        self._close(transfer)

    def close_receiver(self, transfer: Transfer, take_pages: Callable[[], list[int]]) -> None:
        """Ends a transfer on every rank. Call this before its pages are freed or read.

        If a write could still land in the destination pages, they are quarantined: `take_pages`
        must then take them away from the request and return them. See `pop_safe_pages`.
        """
        self._close(transfer)
        if transfer.may_be_written():
            self.quarantine.hold(transfer.id, transfer.request_id, take_pages())

    def pop_safe_pages(self) -> list[int]:
        """Advances the fences, and returns the quarantined pages that no write can reach now."""
        self._rank_transfers.advance_fences()
        return self.quarantine.pop_safe_pages()

    def expects_pages_soon(self) -> bool:
        """Whether some quarantined pages await only a confirmation that is due from prefill."""
        return self.quarantine.is_draining()

    def record_success(self, transfer: Transfer, num_tokens: int) -> None:
        """Counts a transfer that has brought the KV of `num_tokens` tokens to this worker."""
        self.received_tokens[transfer.backend] += num_tokens
        for group, destinations in transfer.destinations.items():
            self.received_pages[group] += len(destinations.pages)

    def record_failure(self, transfer: Transfer) -> KVTransferError:
        """Counts and logs a failed transfer, unless it was cancelled. Returns its error."""
        error = transfer.error()
        if not error.cancelled:
            self.failed_transfers += 1
            self.last_error = str(error)
            logger.warning("request %s: a handoff failed: %s", transfer.request_id, error)
        return error

    def _open(self, room: int, peer: Peer, request_id: str, num_tokens: int | None) -> Transfer:
        """Opens a room on each rank that has a lane of it. `num_tokens` is None on decode."""
        if room in self.open_transfers or room in self.quarantine:
            raise InvalidRequestError(f"room {room} is already in use")
        lanes_by_rank = self._plan_lanes(room, peer, sending=num_tokens is not None)
        for number, lanes in lanes_by_rank.items():
            self._ranks[number].execute(OpenRoom(room, request_id, lanes, num_tokens))
        self.open_transfers[room] = Transfer(
            room,
            request_id,
            peer,
            backend=lanes_by_rank[min(lanes_by_rank)][0].backend,
            serial=next(self._serials),
            groups=self._lane_registry.groups,
            ranks=[self._ranks[number] for number in sorted(lanes_by_rank)],
        )
        return self.open_transfers[room]

    def _plan_lanes(self, room: int, peer: Peer, *, sending: bool) -> dict[int, list[LanePlan]]:
        """Each rank's lanes to `peer`. Raises if the workers cannot pair on one of the lanes."""
        own_ends, peer_ends = self._own_ends, lane_ends_of(peer)
        prefill, decode = (own_ends, peer_ends) if sending else (peer_ends, own_ends)
        # Compare the workers first: with different models they may have no lane in common, and
        # then the checks of each lane below would never run.
        check_specs(prefill[0].peer, decode[0].peer)
        lanes_by_rank: dict[int, list[LanePlan]] = {}
        for index, (source, destination) in enumerate(plan_lanes(prefill, decode)):
            local, remote = (source, destination) if sending else (destination, source)
            backend = choose_backend(source.peer, destination.peer)
            lane = LanePlan(lane_room_id(room, index), remote.peer.SerializeToString(), backend)
            lanes_by_rank.setdefault(local.rank, []).append(lane)
        return lanes_by_rank

    def _close(self, transfer: Transfer) -> None:
        transfer.clear()
        del self.open_transfers[transfer.id]
