"""One rank's failed rooms in which a write could still land, and the steps that make them safe.

A *room* is one attempt to transfer a prompt's KV. Decode *clears* a room when it stops using it.
The room's pages are safe to reuse once the sender's `Drained` message confirms that its writes are
over, or after a *fence*, by which decode blocks the writes itself. Pages are *stranded* if the
backend has no fence and `Drained` is no longer expected.
"""

import logging
from dataclasses import dataclass
from enum import IntEnum

from kvrelay.transfer.base import CommonKVReceiver
from kvrelay.transfer.room import RETRANSMIT_INTERVAL_S, ROOM_IS_GONE, RoomContext

logger = logging.getLogger(__name__)

# How long the sender has to confirm that its writes are over, before decode starts a fence, which
# costs a new mapping and registration of the pool.
DRAIN_WAIT_S = 2.0
_STRANDED_ASK_INTERVAL_S = 10.0


class WriteHazard(IntEnum):
    """The risk that a late write lands in a failed room's pages. Higher is further from safe.

    A transfer that has several receivers, on one rank or on many, takes their maximum.
    """

    DRAINING = 1  # The sender's `Drained` message is expected soon.
    OVERDUE = 2  # `Drained` is late. A fence has started, if the backend has one.
    STRANDED = 3  # There is no fence, and `Drained` is no longer expected.


@dataclass
class _PendingFence:
    """A cleared receiver whose pages are not yet safe."""

    receiver: CommonKVReceiver
    since_s: float  # When the receiver was cleared.
    asked_s: float  # When the sender was last asked for `Drained`.
    hazard: WriteHazard = WriteHazard.DRAINING


class PendingFences:
    """The cleared receivers of one rank, each kept until no write can reach its pages."""

    def __init__(self, context: RoomContext) -> None:
        self._context = context
        self._held: dict[int, _PendingFence] = {}

    def __len__(self) -> int:
        return len(self._held)

    def add(self, receiver: CommonKVReceiver) -> None:
        now_s = self._context.clock()
        self._held[receiver.room.id] = _PendingFence(receiver, now_s, now_s)
        self._context.heartbeats.watch(receiver.room.peer)

    def receiver_of(self, room_id: int) -> CommonKVReceiver | None:
        return self._held[room_id].receiver if room_id in self._held else None

    def hazard_of(self, room_id: int) -> WriteHazard | None:
        return self._held[room_id].hazard if room_id in self._held else None

    def advance(self) -> None:
        """Take the next step for each receiver, and drop those whose pages have become safe.

        A paused sender may wake up and write, so time alone never makes a page safe.
        """
        for room_id, pending in list(self._held.items()):
            if pending.receiver.may_be_written():
                self._escalate(pending)
            if not pending.receiver.may_be_written():
                del self._held[room_id]
                if pending.hazard is not WriteHazard.STRANDED:
                    self._context.heartbeats.unwatch(pending.receiver.room.peer)

    def _escalate(self, pending: _PendingFence) -> None:
        """Ask the sender for `Drained` again, then try the fence, then mark the pages stranded."""
        context, receiver, peer = self._context, pending.receiver, pending.receiver.room.peer
        now_s, stranded = context.clock(), pending.hazard is WriteHazard.STRANDED
        if now_s - pending.asked_s >= (
            _STRANDED_ASK_INTERVAL_S if stranded else RETRANSMIT_INTERVAL_S
        ):
            pending.asked_s = now_s
            receiver.room.send_message(abort=ROOM_IS_GONE)
        if stranded or now_s - pending.since_s < DRAIN_WAIT_S:
            return
        if pending.hazard is WriteHazard.DRAINING:
            logger.warning("%s has not confirmed that its writes are over", peer.id)
        pending.hazard = WriteHazard.OVERDUE
        give_up_after_s = context.settings.handoff_timeout_s + context.settings.transfer_timeout_s
        if not receiver.start_fence() and (
            receiver.write_failed
            or context.heartbeats.is_dead(peer)
            or now_s - pending.since_s > give_up_after_s
        ):
            logger.warning("%d pages are stranded: the backend has no fence", len(receiver.pages))
            pending.hazard = WriteHazard.STRANDED
            context.heartbeats.unwatch(peer)
