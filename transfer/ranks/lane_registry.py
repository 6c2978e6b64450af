"""The table of one rank's open senders and receivers, each of which is one lane of a handoff."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.proto.handoff_pb2 import Drained, KVSpec, Peer, Pool, RoomMessage
from kvrelay.transfer.backend import Backend
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender
from kvrelay.transfer.plan import CopyPlan, plan_page_copy, shard_of
from kvrelay.transfer.room import ROOM_IS_GONE, Room, RoomContext
from kvrelay.transfer.safety.pending_fences import PendingFences

Lane = TypeVar("Lane", CommonKVSender, CommonKVReceiver)


class LaneRegistry:
    """Opens each lane on its pool's backend, and routes messages to it until it is cleared.

    `me` describes this rank to its peers. `rooms` has the open lanes, by their own room ids.
    """

    def __init__(
        self,
        spec: KVSpec,
        groups: Sequence[KVCacheSpec],
        pools: Mapping[KVCacheSpec, Sequence[Backend]],
        context: RoomContext,
    ) -> None:
        """`groups` are the whole model's cache groups.

        `pools` maps this rank's part of each group to the backends that were started on its pool.
        """
        first, *others = (
            Pool(offers=[backend.offer for backend in backends], shard=shard_of(pool_spec))
            for pool_spec, backends in pools.items()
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
        self._specs = {pool_spec.name: pool_spec for pool_spec in pools}
        self._backends = {
            (pool_spec.name, backend.offer.name): backend
            for pool_spec, backends in pools.items()
            for backend in backends
        }

    def open_sender(
        self, room_id: int, decode: Peer, backend: str, num_tokens: int, request_id: str = ""
    ) -> CommonKVSender:
        pool_spec = self._specs[decode.shard.group]
        cut = plan_page_copy(shard_of(pool_spec), decode.shard, pool_spec.block_bytes)
        room = self._room(room_id, decode, cut, request_id)
        return self._register(self._backends[pool_spec.name, backend].sender(room, num_tokens))

    def open_receiver(
        self, room_id: int, prefill: Peer, backend: str, request_id: str = ""
    ) -> CommonKVReceiver:
        pool_spec = self._specs[prefill.shard.group]
        cut = plan_page_copy(prefill.shard, shard_of(pool_spec), pool_spec.block_bytes)
        room = self._room(room_id, prefill, cut, request_id)
        return self._register(self._backends[pool_spec.name, backend].receiver(room))

    def dispatch(self, message: RoomMessage) -> None:
        """Pass an incoming message to its lane, or answer for a lane that is gone.

        A message never creates a room, so a late one cannot revive a room that was cleared.
        """
        lane = self.rooms.get(message.room) or self.pending_fences.receiver_of(message.room)
        if lane and lane.room.peer.incarnation == message.from_incarnation:
            lane.on_message(message)
        repeats = message.WhichOneof("body") in ("invite", "destinations", "working")
        if repeats and message.room not in self.rooms:
            # The peer still repeats itself, so it has missed the room's end.
            self.context.control.reply(message, abort=ROOM_IS_GONE)
        # Decode repeats `Abort` for as long as it lacks the `Drained` message of a failed room.
        write_failed = self.context.writes.drained.get(message.room)
        if message.HasField("abort") and write_failed is not None:
            self.context.control.reply(message, drained=Drained(write_failed=write_failed))

    def _room(self, room_id: int, peer: Peer, cut: CopyPlan, request_id: str) -> Room:
        return Room(room_id, peer, cut, self.context, partial(self._forget, room_id), request_id)

    def _register(self, lane: Lane) -> Lane:
        self.rooms[lane.room.id] = lane
        self.context.heartbeats.watch(lane.room.peer)
        return lane

    def _forget(self, room_id: int) -> None:
        if lane := self.rooms.pop(room_id, None):
            self.context.heartbeats.unwatch(lane.room.peer)
