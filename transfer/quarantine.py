"""Pages of ended rooms, kept out of use for as long as a write could still land in them."""

import logging
from dataclasses import dataclass

from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import REPEAT_INTERVAL_S, ROOM_IS_GONE, RoomContext

logger = logging.getLogger(__name__)

# How long the sender has to say that it has drained, before decode turns to the dearer fence.
DRAIN_WAIT_S = 2.0
_ASK_THE_SILENT_EVERY_S = 10.0


@dataclass
class _Held:
    receiver: CommonKVReceiver
    pages: list[int]
    since_s: float
    asked_s: float
    overdue: bool = False
    stranded: bool = False  # There is no fence, and no ack is to be expected.


class Quarantine:
    def __init__(self, context: RoomContext) -> None:
        self._context = context
        self._held: dict[int, _Held] = {}
        self.total_pages = 0

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, receiver: CommonKVReceiver, pages: list[int]) -> None:
        now_s = self._context.clock()
        self._held[receiver.room.id] = _Held(receiver, pages, now_s, now_s)
        self.total_pages += len(pages)
        self._context.heartbeats.watch(receiver.room.peer)

    def receiver_of(self, room_id: int) -> CommonKVReceiver | None:
        return self._held[room_id].receiver if room_id in self._held else None

    def pop_safe_pages(self) -> list[int]:
        """A paused sender may wake and write, so time only starts a fence and never frees."""
        pages = []
        for room_id, held in list(self._held.items()):
            if held.receiver.may_be_written():
                self._pursue(held)
            if not held.receiver.may_be_written():
                pages += self._held.pop(room_id).pages
                if not held.stranded:
                    self._context.heartbeats.unwatch(held.receiver.room.peer)
        return pages

    def expects_pages_soon(self) -> bool:
        return not all(held.overdue for held in self._held.values())

    def num_stranded_pages(self) -> int:
        """Those that only a restart, or a sender that comes back to life, can free."""
        return sum(len(held.pages) for held in self._held.values() if held.stranded)

    def num_pages_of(self, request_prefix: str) -> int:
        return sum(
            len(held.pages)
            for held in self._held.values()
            if held.receiver.room.request_id.startswith(request_prefix)
        )

    def _pursue(self, held: _Held) -> None:
        """Asks for the ack again, then tries the fence, and in the end gives up on both."""
        context, receiver, peer = self._context, held.receiver, held.receiver.room.peer
        now_s = context.clock()
        if now_s - held.asked_s >= (
            _ASK_THE_SILENT_EVERY_S if held.stranded else REPEAT_INTERVAL_S
        ):
            held.asked_s = now_s
            receiver.room.tell(abort=ROOM_IS_GONE)
        if held.stranded or now_s - held.since_s < DRAIN_WAIT_S:
            return
        if not held.overdue:
            logger.warning("%s has not confirmed that its writes are over", peer.id)
        held.overdue = True
        patience_s = context.settings.handoff_timeout_s + context.settings.transfer_timeout_s
        if not receiver.start_fence() and (
            receiver.write_failed
            or context.heartbeats.is_dead(peer)
            or now_s - held.since_s > patience_s
        ):
            logger.warning("%d pages are stranded: the backend has no fence", len(held.pages))
            held.stranded = True
            context.heartbeats.unwatch(peer)
