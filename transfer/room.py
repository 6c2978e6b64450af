"""A room: the status and deadlines of one handoff, as its sender or its receiver sees them.

A *handoff* moves one prompt's KV from a prefill worker to a decode worker. The router gives each
handoff attempt a fresh room id, which both workers put in every message.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from kvrelay.cache.layout import Extent, PageMemory
from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import KVTransferError
from kvrelay.proto.handoff_pb2 import Abort, Peer, RoomMessage
from kvrelay.transfer.control.finished_writes import FinishedWrites
from kvrelay.transfer.control.heartbeats import Heartbeats
from kvrelay.transfer.control.sender import ControlSender
from kvrelay.transfer.plan import CopyPlan

# How often each side of an open room retransmits its last message, or sends a keepalive.
RETRANSMIT_INTERVAL_S = 0.5
ROOM_IS_GONE = Abort(cause="the room is gone", cancelled=True)


class KVPoll(IntEnum):
    """The status of a handoff. Ranks combine theirs by minimum, so one `Failed` fails all."""

    Failed = 0
    Bootstrapping = 1
    WaitingForInput = 2
    Transferring = 3
    Success = 4

    @property
    def is_open(self) -> bool:
        return KVPoll.Failed < self < KVPoll.Success


@dataclass
class ChecksumMismatches:
    """A counter for the worker's metrics, shared by all the rooms of a rank."""

    chunks: int = 0  # Received chunks that differed from their checksums.


@dataclass(frozen=True)
class RoomContext:
    """The clock, I/O and counters that all the rooms of one rank share."""

    control: ControlSender
    heartbeats: Heartbeats
    clock: Callable[[], float]
    # Runs a task on a writer thread, after the tasks queued earlier for the same peer.
    in_background: Callable[[Peer, Callable[[], None]], None]
    settings: WorkerSettings
    finished_writes: FinishedWrites = field(default_factory=FinishedWrites)
    mismatches: ChecksumMismatches = field(default_factory=ChecksumMismatches)

    def checksums(self, memory: PageMemory, pages: list[int], extents: list[Extent]) -> bytes:
        """The checksums of these extents of each page, or b"" under --kv-checksums off."""
        return memory.checksums(pages, extents) if self.settings.kv_checksums == "on" else b""


class Room:
    """The state that a sender or a receiver keeps about its handoff and the peer on the other end.

    `cut` is the room's `CopyPlan`: the byte ranges of each page that move, which are the layers and
    heads that both ranks hold. `forget` is a callback that removes the room from its owner's table,
    and `clear` calls it.
    """

    def __init__(
        self,
        room_id: int,
        peer: Peer,
        cut: CopyPlan,
        context: RoomContext,
        forget: Callable[[], object],
        request_id: str = "",
    ) -> None:
        self.id = room_id
        self.request_id = request_id
        self.peer = peer
        self.cut = cut
        self.context = context
        self._forget = forget
        self._status = KVPoll.Bootstrapping
        self._cause: KVTransferError | None = None
        self._last_received_s = self._last_sent_s = context.clock()

    @property
    def status(self) -> KVPoll:
        return self._status

    @property
    def is_open(self) -> bool:
        return self._status.is_open

    def advance(self, status: KVPoll) -> None:
        """Move the status forward. It never goes back, and Failed and Success are final."""
        if self.is_open:
            self._status = max(self._status, status)

    def fail(self, cause: str, *, cancelled: bool = False) -> None:
        """End the room as Failed, and tell the peer. Does nothing if the room has ended."""
        if self.is_open:
            self._end(cause, cancelled)
            self.send_message(abort=Abort(cause=cause, cancelled=cancelled))

    def raise_cause(self) -> NoReturn:
        """Raise the `KVTransferError` that ended the room."""
        raise self._cause or RuntimeError(f"room {self.id} has not failed")

    def clear(self) -> None:
        """Cancel the room if it is open, and have its owner forget it."""
        self.fail("the request was cancelled", cancelled=True)
        self._forget()

    def send_message(self, **body: Any) -> None:
        """Send the peer one message. The keyword names a field of `RoomMessage.body`."""
        self._last_sent_s = self.context.clock()
        self.context.control.send(self.peer, self.id, self.request_id, **body)

    def on_message(self, message: RoomMessage) -> bool:
        """Restart the deadline, and handle an `Abort`. Return whether the room is still open."""
        if not self.is_open:
            return False
        self.restart_deadline()
        if message.HasField("abort"):
            self._end(message.abort.cause, message.abort.cancelled)
        return self.is_open

    def restart_deadline(self) -> None:
        self._last_received_s = self.context.clock()

    def check_deadlines(self, awaited: str | None) -> bool:
        """Fail the room if its peer is dead or stuck. Return whether a retransmission is due.

        `awaited` names, for the error text, what this side expects from the peer. With None the
        peer may stay silent, so long as it answers heartbeats. Retransmissions make up for lost
        messages. They also show the peer that this worker's loop still runs, so that time spent in
        a queue never fails a room.
        """
        if not self.is_open:
            return False
        now_s = self.context.clock()
        if self.context.heartbeats.is_dead(self.peer):
            self.fail(f"{self.peer.id} is dead or cut off: it answers no heartbeat")
        elif awaited and now_s - self._last_received_s >= self.context.settings.handoff_timeout_s:
            self.fail(
                f"{self.peer.id} is alive but stuck: it has sent no {awaited}, nor anything else, "
                f"for {now_s - self._last_received_s:.0f} s (--handoff-timeout)"
            )
        return self.is_open and now_s - self._last_sent_s >= RETRANSMIT_INTERVAL_S

    def _end(self, cause: str, cancelled: bool) -> None:
        self._status = KVPoll.Failed
        self._cause = KVTransferError(cause, cancelled=cancelled)
