"""A rank's open rooms. Each is one lane of a worker's room."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.proto.handoff_pb2 import Drained, KVSpec, Peer, Pool, RoomMessage
from kvrelay.transfer.backend import Backend
from kvrelay.transfer.base import CommonKVSender
from kvrelay.transfer.plan import CopyPlan, plan_page_copy, shard_of
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import ROOM_IS_GONE, Room, RoomContext
from kvrelay.transfer.safety.pending_fences import PendingFences

Side = TypeVar("Side", CommonKVSender, CommonKVReceiver)


class LaneRegistry:
    """Opens each room on its pool's backend, and routes messages to it until it is cleared."""

    def __init__(
        self,
        spec: KVSpec,
        groups: Sequence[KVCacheSpec],
        pools: Mapping[KVCacheSpec, Sequence[Backend]],
        context: RoomContext,
    ) -> None:
        """`groups` are the whole model's. `pools` has the backends of each share that is here."""
        first, *others = (
            Pool(offers=[backend.offer for backend in backends], shard=shard_of(share))
            for share, backends in pools.items()
        )
        self.me = Peer(
            id="this worker",
            incarnation=context.control.incarnation,
            address=context.control.address,
            spec=spec,
            offers=first.offers,
            shard=first.shard,
            other_pools=others,
        )
        self.groups = groups
        self.context = context
        self.rooms: dict[int, CommonKVSender | CommonKVReceiver] = {}
        self.pending_fences = PendingFences(context)
        self._shares = {share.name: share for share in pools}
        self._backends = {
            (share.name, backend.offer.name): backend
            for share, backends in pools.items()
            for backend in backends
        }

    def open_sender(
        self, room_id: int, decode: Peer, backend: str, num_tokens: int, request_id: str = ""
    ) -> CommonKVSender:
        share = self._shares[decode.shard.group]
        cut = plan_page_copy(shard_of(share), decode.shard, share.block_bytes)
        room = self._room(room_id, decode, cut, request_id)
        return self._register(self._backends[share.name, backend].sender(room, num_tokens))

    def open_receiver(
        self, room_id: int, prefill: Peer, backend: str, request_id: str = ""
    ) -> CommonKVReceiver:
        share = self._shares[prefill.shard.group]
        cut = plan_page_copy(prefill.shard, shard_of(share), share.block_bytes)
        room = self._room(room_id, prefill, cut, request_id)
        return self._register(self._backends[share.name, backend].receiver(room))

    def dispatch(self, message: RoomMessage) -> None:
        """No message makes a room, so a late one cannot revive it."""
        side = self.rooms.get(message.room) or self.pending_fences.receiver_of(message.room)
        if side and side.room.peer.incarnation == message.from_incarnation:
            side.on_message(message)
        repeats = message.WhichOneof("body") in ("invite", "destinations", "working")
        if repeats and message.room not in self.rooms:
            # The other side has missed the end.
            self.context.control.reply(message, abort=ROOM_IS_GONE)
        write_failed = self.context.writes.drained.get(message.room)
        if message.HasField("abort") and write_failed is not None:
            self.context.control.reply(message, drained=Drained(write_failed=write_failed))

    def _room(self, room_id: int, peer: Peer, cut: CopyPlan, request_id: str) -> Room:
        return Room(room_id, peer, cut, self.context, partial(self._forget, room_id), request_id)

    def _register(self, side: Side) -> Side:
        self.rooms[side.room.id] = side
        self.context.heartbeats.watch(side.room.peer)
        return side

    def _forget(self, room_id: int) -> None:
        if side := self.rooms.pop(room_id, None):
            self.context.heartbeats.unwatch(side.room.peer)
