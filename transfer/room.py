"""One side's view of a room: its status, its deadlines and its line to the other side."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from kvrelay.cache.layout import Extent, PageMemory
from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import KVTransferError
from kvrelay.proto.handoff_pb2 import Abort, Peer, RoomMessage
from kvrelay.transfer.control.sender import ControlSender, Heartbeats
from kvrelay.transfer.control.write_log import WriteLog
from kvrelay.transfer.plan import CopyPlan

REPEAT_INTERVAL_S = 0.5
ROOM_IS_GONE = Abort(cause="the room is gone", cancelled=True)


class KVPoll(IntEnum):
    """Ranks combine their polls by minimum, so one `Failed` fails them all."""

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
    chunks: int = 0  # That differed from their checksums.


@dataclass(frozen=True)
class RoomContext:
    """The clock and the I/O that a worker's rooms share."""

    control: ControlSender
    heartbeats: Heartbeats
    clock: Callable[[], float]
    # Runs a task in the background, after the earlier tasks for that peer.
    in_background: Callable[[Peer, Callable[[], None]], None]
    settings: WorkerSettings
    writes: WriteLog = field(default_factory=WriteLog)
    mismatches: ChecksumMismatches = field(default_factory=ChecksumMismatches)

    def checksums(self, memory: PageMemory, pages: list[int], extents: list[Extent]) -> bytes:
        return memory.checksums(pages, extents) if self.settings.kv_checksums == "on" else b""


class Room:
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
        self._heard_s = self._told_s = context.clock()

    @property
    def status(self) -> KVPoll:
        return self._status

    @property
    def is_open(self) -> bool:
        return self._status.is_open

    def advance(self, status: KVPoll) -> None:
        """The status only moves forward, and not at all once the room has ended."""
        if self.is_open:
            self._status = max(self._status, status)

    def fail(self, cause: str, *, cancelled: bool = False) -> None:
        """Ends an open room, and tells the other side."""
        if self.is_open:
            self._end(cause, cancelled)
            self.tell(abort=Abort(cause=cause, cancelled=cancelled))

    def raise_cause(self) -> NoReturn:
        raise self._cause or RuntimeError(f"room {self.id} has not failed")

    def clear(self) -> None:
        self.fail("the request was cancelled", cancelled=True)
        self._forget()

    def tell(self, **body: Any) -> None:
        self._told_s = self.context.clock()
        self.context.control.send(self.peer, self.id, self.request_id, **body)

    def hear(self, message: RoomMessage) -> bool:
        """Handles what is the same for both sides. True if the caller should read on."""
        if not self.is_open:
            return False
        self.restart_deadline()
        if message.HasField("abort"):
            self._end(message.abort.cause, message.abort.cancelled)
        return self.is_open

    def restart_deadline(self) -> None:
        self._heard_s = self.context.clock()

    def keep_time(self, awaited: str | None) -> bool:
        """Fails the room if its peer is dead, or stuck while something is `awaited` of it.

        True if it is time to repeat the last message. Repeats make up for lost messages, and show
        the peer that this loop still runs: so time in a queue never fails a room.
        """
        if not self.is_open:
            return False
        now_s = self.context.clock()
        if self.context.heartbeats.is_dead(self.peer):
            self.fail(f"{self.peer.id} is dead or cut off: it answers no heartbeat")
        elif awaited and now_s - self._heard_s >= self.context.settings.handoff_timeout_s:
            self.fail(
                f"{self.peer.id} is alive but stuck: it has sent no {awaited}, nor anything else, "
                f"for {now_s - self._heard_s:.0f} s (--handoff-timeout)"
            )
        return self.is_open and now_s - self._told_s >= REPEAT_INTERVAL_S

    def _end(self, cause: str, cancelled: bool) -> None:
        self._status = KVPoll.Failed
        self._cause = KVTransferError(cause, cancelled=cancelled)
