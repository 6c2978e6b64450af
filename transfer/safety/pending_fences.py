"""A rank's ended rooms in which a write could still land, and its efforts to rule that out."""

import logging
from dataclasses import dataclass
from enum import IntEnum

from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import REPEAT_INTERVAL_S, ROOM_IS_GONE, RoomContext

logger = logging.getLogger(__name__)

# How long the sender has to say that it has drained, before decode turns to the dearer fence.
DRAIN_WAIT_S = 2.0
_ASK_THE_SILENT_EVERY_S = 10.0


class WriteHazard(IntEnum):
    """How far a room's pages are from being safe. Lanes and ranks combine by maximum."""

    DRAINING = 1
    OVERDUE = 2
    STRANDED = 3  # There is no fence, and no ack is to be expected.


@dataclass
class _Held:
    receiver: CommonKVReceiver
    since_s: float
    asked_s: float
    hazard: WriteHazard = WriteHazard.DRAINING


class PendingFences:
    def __init__(self, context: RoomContext) -> None:
        self._context = context
        self._held: dict[int, _Held] = {}

    def __len__(self) -> int:
        return len(self._held)

    def add(self, receiver: CommonKVReceiver) -> None:
        now_s = self._context.clock()
        self._held[receiver.room.id] = _Held(receiver, now_s, now_s)
        self._context.heartbeats.watch(receiver.room.peer)

    def receiver_of(self, room_id: int) -> CommonKVReceiver | None:
        return self._held[room_id].receiver if room_id in self._held else None

    def hazard_of(self, room_id: int) -> WriteHazard | None:
        return self._held[room_id].hazard if room_id in self._held else None

    def advance(self) -> None:
        """A paused sender may wake and write, so time only starts a fence, and frees nothing."""
        for room_id, held in list(self._held.items()):
            if held.receiver.may_be_written():
                self._pursue(held)
            if not held.receiver.may_be_written():
                del self._held[room_id]
                if held.hazard is not WriteHazard.STRANDED:
                    self._context.heartbeats.unwatch(held.receiver.room.peer)

    def _pursue(self, held: _Held) -> None:
        """Asks for the ack again, then tries the fence, and in the end gives up on both."""
        context, receiver, peer = self._context, held.receiver, held.receiver.room.peer
        now_s, stranded = context.clock(), held.hazard is WriteHazard.STRANDED
        if now_s - held.asked_s >= (_ASK_THE_SILENT_EVERY_S if stranded else REPEAT_INTERVAL_S):
            held.asked_s = now_s
            receiver.room.tell(abort=ROOM_IS_GONE)
        if stranded or now_s - held.since_s < DRAIN_WAIT_S:
            return
        if held.hazard is WriteHazard.DRAINING:
            logger.warning("%s has not confirmed that its writes are over", peer.id)
        held.hazard = WriteHazard.OVERDUE
        patience_s = context.settings.handoff_timeout_s + context.settings.transfer_timeout_s
        if not receiver.start_fence() and (
            receiver.write_failed
            or context.heartbeats.is_dead(peer)
            or now_s - held.since_s > patience_s
        ):
            logger.warning("%d pages are stranded: the backend has no fence", len(receiver.pages))
            held.hazard = WriteHazard.STRANDED
            context.heartbeats.unwatch(peer)
