"""Addresses a worker's messages, and listens for its peers' heartbeats."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.common.faults import FaultPoints
from kvrelay.proto.handoff_pb2 import Heartbeat, Peer, RoomMessage

HEARTBEAT_INTERVAL_S = 0.25
# Counted rather than timed, so that a worker that was itself held up blames nobody.
MAX_UNANSWERED = 8


@dataclass(frozen=True)
class ControlSender:
    """For any thread."""

    incarnation: str
    address: str
    post: Callable[[str, RoomMessage], None]  # Never blocks. The message may be lost.
    faults: FaultPoints

    def send(self, to: Peer, room: int, request_id: str = "", **body: Any) -> None:
        message = RoomMessage(
            room=room,
            from_incarnation=self.incarnation,
            from_address=self.address,
            to_incarnation=to.incarnation,
            **body,
        )
        fault = self.faults.fire(f"send.{next(iter(body))}", [request_id])
        if fault is None:
            self.post(to.address, message)
        elif fault.action == "delay":
            timer = threading.Timer(fault.delay_s, self.post, [to.address, message])
            timer.daemon = True
            timer.start()

    def reply(self, to: RoomMessage, **body: Any) -> None:
        self.send(Peer(incarnation=to.from_incarnation, address=to.from_address), to.room, **body)


@dataclass
class _Watched:
    peer: Peer
    rooms: int = 0
    unanswered: int = 0


class Heartbeats:
    """Watches the peers of open rooms. `beat` and `hear` run on the channel's thread.

    A peer is forgotten with its last room, so one that was dead starts afresh.
    """

    def __init__(self, control: ControlSender, wake: Callable[[], None]) -> None:
        self._mail = control
        self._wake = wake
        self._watched: dict[str, _Watched] = {}

    def watch(self, peer: Peer) -> None:
        self._watched.setdefault(peer.incarnation, _Watched(peer)).rooms += 1

    def unwatch(self, peer: Peer) -> None:
        self._watched[peer.incarnation].rooms -= 1
        if not self._watched[peer.incarnation].rooms:
            del self._watched[peer.incarnation]

    def is_dead(self, peer: Peer) -> bool:
        watched = self._watched.get(peer.incarnation)
        return watched is not None and watched.unanswered > MAX_UNANSWERED

    def beat(self) -> None:
        for watched in list(self._watched.values()):
            watched.unanswered += 1
            self._mail.send(watched.peer, 0, heartbeat=Heartbeat())
            if watched.unanswered > MAX_UNANSWERED:
                self._wake()

    def hear(self, message: RoomMessage) -> bool:
        """True if the message is for a room of this incarnation."""
        if message.to_incarnation != self._mail.incarnation:
            return False
        if watched := self._watched.get(message.from_incarnation):
            watched.unanswered = 0
        if not message.HasField("heartbeat"):
            return True
        if not message.heartbeat.is_answer:
            self._mail.reply(message, heartbeat=Heartbeat(is_answer=True))
        return False
