"""The table of one rank's open KV senders and receivers.

A handoff moves a prompt's KV from a prefill worker to a decode worker. A *lane* is the part of a
handoff between one prefill rank and one decode rank, for one cache group. Here a lane is its sender
or its receiver. Each lane has a `Room`, which holds the lane's status and the id that its messages
carry.
"""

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

LaneT = TypeVar("LaneT", CommonKVSender, CommonKVReceiver)
# Maps this rank's part of each cache group to the backends that were started on its pool.
PoolBackends = Mapping[KVCacheSpec, Sequence[Backend]]


class LaneRegistry:
    """Opens each lane on its pool's backend, and routes messages to it until it is cleared.

    `me` describes this rank to its peers, in the worker's first role. `lanes` has the open lanes,
    by room id. `pending_fences` has the receivers that were cleared while a late write could still
    land in their pages.
    """

    def __init__(
        self,
        spec: KVSpec,
        groups: Sequence[KVCacheSpec],
        pools: PoolBackends,
        context: RoomContext,
    ) -> None:
        """`groups` are the whole model's cache groups. `pools` are for the worker's first role."""
        self.groups = groups
        self.context = context
        self.lanes: dict[int, CommonKVSender | CommonKVReceiver] = {}
        self.pending_fences = PendingFences(context)
        self._spec = spec
        self._specs = {pool_spec.name: pool_spec for pool_spec in pools}
        self._backends = dict.fromkeys(("prefill", "decode"), _by_group_and_name(pools))
        self.me = self._describe(pools)

    def add_role(self, role: str, pools: PoolBackends) -> Peer:
        """Open the lanes of `role` on these backends, and return this rank's description in it.

        Any thread may call this while the worker has the other role.
        """
        self._backends[role] = _by_group_and_name(pools)
        return self._describe(pools)

    def open_sender(
        self, room_id: int, decode: Peer, backend: str, num_tokens: int, request_id: str = ""
    ) -> CommonKVSender:
        pool_spec = self._specs[decode.shard.group]
        copy_plan = plan_page_copy(shard_of(pool_spec), decode.shard, pool_spec.block_bytes)
        room = self._room(room_id, decode, copy_plan, request_id)
        sending = self._backends["prefill"][pool_spec.name, backend]
        return self._register(sending.sender(room, num_tokens))

    def open_receiver(
        self, room_id: int, prefill: Peer, backend: str, request_id: str = ""
    ) -> CommonKVReceiver:
        pool_spec = self._specs[prefill.shard.group]
        copy_plan = plan_page_copy(prefill.shard, shard_of(pool_spec), pool_spec.block_bytes)
        room = self._room(room_id, prefill, copy_plan, request_id)
        return self._register(self._backends["decode"][pool_spec.name, backend].receiver(room))

    def dispatch(self, message: RoomMessage) -> None:
        """Pass an incoming message to its lane, or answer for a lane that is gone.

        A message never creates a room, so a late one cannot revive a room that was cleared.
        """
        lane = self.lanes.get(message.room) or self.pending_fences.receiver_of(message.room)
        # The incarnation is the id of the peer's process, so a restarted peer does not match.
        if lane and lane.room.peer.incarnation == message.from_incarnation:
            lane.on_message(message)
        peer_is_waiting = message.WhichOneof("body") in ("invite", "destinations", "working")
        if peer_is_waiting and message.room not in self.lanes:
            # A peer sends these messages only while its room is open, so it has missed the end.
            self.context.control.reply(message, abort=ROOM_IS_GONE)
        # After a failure, decode retransmits `Abort` until prefill's `Drained` message confirms
        # that the room's writes are over. If `Drained` was sent before, send it again.
        write_failed = self.context.finished_writes.write_failed_by_room.get(message.room)
        if message.HasField("abort") and write_failed is not None:
            self.context.control.reply(message, drained=Drained(write_failed=write_failed))

    def _describe(self, pools: PoolBackends) -> Peer:
        first, *others = (
            Pool(offers=[backend.offer for backend in backends], shard=shard_of(pool_spec))
            for pool_spec, backends in pools.items()
        )
        return Peer(
            # A placeholder, used only in error texts. A worker does not know its own name: the
            # router fills in the name before it passes this description on to other workers.
            id="this worker",
            incarnation=self.context.control.incarnation,
            address=self.context.control.address,
            spec=self._spec,
            offers=first.offers,
            shard=first.shard,
            other_pools=others,
        )

    def _room(self, room_id: int, peer: Peer, copy_plan: CopyPlan, request_id: str) -> Room:
        return Room(
            room_id, peer, copy_plan, self.context, partial(self._forget, room_id), request_id
        )

    def _register(self, lane: LaneT) -> LaneT:
        self.lanes[lane.room.id] = lane
        self.context.heartbeats.watch(lane.room.peer)
        return lane

    def _forget(self, room_id: int) -> None:
        if lane := self.lanes.pop(room_id, None):
            self.context.heartbeats.unwatch(lane.room.peer)


def _by_group_and_name(pools: PoolBackends) -> dict[tuple[str, str], Backend]:
    return {
        (pool_spec.name, backend.offer.name): backend
        for pool_spec, backends in pools.items()
        for backend in backends
    }
