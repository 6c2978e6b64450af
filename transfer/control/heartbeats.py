"""Heartbeats, by which a rank finds out that a peer has died or is cut off.

A *peer* is a rank of another worker with which this rank has a *room*, that is, a KV transfer.
Peers are known by their *incarnation*, a random id that is new each time a process starts.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.proto.handoff_pb2 import Heartbeat, Peer, RoomMessage
from kvrelay.transfer.control.sender import ControlSender

HEARTBEAT_INTERVAL_S = 0.25
# A peer is dead after this many unanswered heartbeats. They are counted rather than timed, so that
# a worker that was itself paused does not declare its peers dead.
MAX_UNANSWERED = 8


@dataclass
class _WatchedPeer:
    """A peer with which this rank has rooms, and its count of unanswered heartbeats."""

    peer: Peer
    num_rooms: int = 0
    unanswered: int = 0


class Heartbeats:
    """The failure detector for the peers of open rooms.

    `beat` and `on_message` run on the channel's thread, so a long step does not look like death. A
    peer is forgotten when its last room ends, so a peer that was declared dead gets a new chance
    with its next room.
    """

    def __init__(self, control: ControlSender, wake: Callable[[], None]) -> None:
        self._control = control
        self._wake = wake
        self._watched: dict[str, _WatchedPeer] = {}

    def watch(self, peer: Peer) -> None:
        self._watched.setdefault(peer.incarnation, _WatchedPeer(peer)).num_rooms += 1

    def unwatch(self, peer: Peer) -> None:
        self._watched[peer.incarnation].num_rooms -= 1
        if not self._watched[peer.incarnation].num_rooms:
            del self._watched[peer.incarnation]

    def is_dead(self, peer: Peer) -> bool:
        watched = self._watched.get(peer.incarnation)
        return watched is not None and watched.unanswered > MAX_UNANSWERED

    def beat(self) -> None:
        """Send each watched peer a heartbeat, and wake the worker's loop if a peer is dead."""
        for watched in list(self._watched.values()):
            watched.unanswered += 1
            self._control.send(watched.peer, 0, heartbeat=Heartbeat())
            if watched.unanswered > MAX_UNANSWERED:
                self._wake()

    def on_message(self, message: RoomMessage) -> bool:
        """Count any message as proof that its sender is alive, and answer a heartbeat.

        Returns True if the message is for a room, and is addressed to this incarnation.
        """
        if message.to_incarnation != self._control.incarnation:
            return False
        if watched := self._watched.get(message.from_incarnation):
            watched.unanswered = 0
        if not message.HasField("heartbeat"):
            return True
        if not message.heartbeat.is_answer:
            self._control.reply(message, heartbeat=Heartbeat(is_answer=True))
        return False
