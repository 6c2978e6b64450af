"""Addresses the control messages that one rank sends about its rooms (KV transfer attempts)."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.common.faults import FaultPoints
from kvrelay.proto.handoff_pb2 import Peer, RoomMessage


@dataclass(frozen=True)
class ControlSender:
    """Stamps each outgoing message with its sender and its recipient. Safe from any thread."""

    incarnation: str  # This process's random id, which is new at each start.
    address: str  # HOST:PORT of this rank's inbox.
    # Sends a message to an address. Never blocks, and may lose the message.
    post: Callable[[str, RoomMessage], None]
    faults: FaultPoints

    def send(self, to: Peer, room: int, request_id: str = "", **body: Any) -> None:
        """Send one message, unless an injected fault drops or delays it.

        The keyword names a field of `RoomMessage.body`. `request_id` is not sent: it only selects
        the injected faults that apply.
        """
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
        """Answer a message, even if its room is not open here."""
        self.send(Peer(incarnation=to.from_incarnation, address=to.from_address), to.room, **body)
