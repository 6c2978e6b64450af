"""A worker's open rooms."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from kvrelay.common.errors import InvalidRequestError, KVTransferError
from kvrelay.proto.handoff_pb2 import Drained, KVSpec, Peer, RoomMessage
from kvrelay.transfer.backend import Backend
from kvrelay.transfer.pairing import choose_backend
from kvrelay.transfer.quarantine import Quarantine
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import ROOM_IS_GONE, Room, RoomContext
from kvrelay.transfer.sender import CommonKVSender

logger = logging.getLogger(__name__)

Side = TypeVar("Side", CommonKVSender, CommonKVReceiver)


class Handoffs:
    """Opens each room on the right backend, and routes messages to it until it is cleared."""

    def __init__(self, spec: KVSpec, backends: Sequence[Backend], context: RoomContext) -> None:
        self.me = Peer(
            id="this worker",
            incarnation=context.mail.incarnation,
            address=context.mail.address,
            spec=spec,
            offers=[backend.offer for backend in backends],
        )
        self.context = context
        self.rooms: dict[int, CommonKVSender | CommonKVReceiver] = {}
        self.quarantine = Quarantine(context)
        self.received_tokens: Counter[str] = Counter()
        self.failed_transfers = 0
        self.last_error = ""
        self._backends = {backend.offer.name: backend for backend in backends}

    @property
    def is_fake(self) -> bool:
        """Whether this worker stands in for its own prefill peer."""
        return "fake" in self._backends

    def open_sender(
        self, room_id: int, decode: Peer, num_tokens: int, request_id: str = ""
    ) -> CommonKVSender:
        backend = self._backends[choose_backend(self.me, decode)]
        return self._register(backend.sender(self._room(room_id, decode, request_id), num_tokens))

    def open_receiver(self, room_id: int, prefill: Peer, request_id: str = "") -> CommonKVReceiver:
        backend = self._backends[choose_backend(prefill, self.me)]
        return self._register(backend.receiver(self._room(room_id, prefill, request_id)))

    def dispatch(self, message: RoomMessage) -> None:
        """No message makes a room, so a late one cannot revive it."""
        side = self.rooms.get(message.room) or self.quarantine.receiver_of(message.room)
        if side and side.room.peer.incarnation == message.from_incarnation:
            side.on_message(message)
        repeats = message.WhichOneof("body") in ("invite", "destinations", "working")
        if repeats and message.room not in self.rooms:
            # The other side has missed the end.
            self.context.mail.reply(message, abort=ROOM_IS_GONE)
        write_failed = self.context.writes.drained.get(message.room)
        if message.HasField("abort") and write_failed is not None:
            self.context.mail.reply(message, drained=Drained(write_failed=write_failed))

    def count_received(self, receiver: CommonKVReceiver, num_tokens: int) -> None:
        self.received_tokens[choose_backend(receiver.room.peer, self.me)] += num_tokens

    def count_failure(self, side: CommonKVSender | CommonKVReceiver) -> KVTransferError:
        """Returns the cause of a failed room. One that was cancelled does not count."""
        try:
            side.failure_exception()
        except KVTransferError as error:
            if not error.cancelled:
                self.failed_transfers += 1
                self.last_error = str(error)
                logger.warning("a handoff failed: %s", error)
            return error

    def _room(self, room_id: int, peer: Peer, request_id: str) -> Room:
        if room_id in self.rooms or self.quarantine.receiver_of(room_id):
            raise InvalidRequestError(f"room {room_id} is already in use")
        return Room(room_id, peer, self.context, partial(self._forget, room_id), request_id)

    def _register(self, side: Side) -> Side:
        self.rooms[side.room.id] = side
        self.context.heartbeats.watch(side.room.peer)
        return side

    def _forget(self, room_id: int) -> None:
        if side := self.rooms.pop(room_id, None):
            self.context.heartbeats.unwatch(side.room.peer)
