"""One rank's part in its worker's rooms. It follows orders and votes, but decides nothing."""

from kvrelay.common.errors import KVTransferError
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.base import CommonKVSender
from kvrelay.transfer.ranks.commands import (
    ClearRoom,
    ExpectPages,
    InviteDecode,
    LanePlan,
    OpenRoom,
    RoomCommand,
    RoomVote,
    SendPages,
    combine_votes,
)
from kvrelay.transfer.ranks.lane_registry import LaneRegistry
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.safety.pending_fences import WriteHazard

Lane = CommonKVSender | CommonKVReceiver


def failure_of(lane: Lane) -> KVTransferError:
    """Of a lane that has failed."""
    try:
        lane.failure_exception()
    except KVTransferError as error:
        return error


class RankTransfers:
    def __init__(self, lane_registry: LaneRegistry) -> None:
        self.lane_registry = lane_registry
        self._lanes: dict[int, list[Lane]] = {}
        self._unsafe: dict[int, list[int]] = {}  # Cleared rooms, with the rooms of their lanes.

    def __len__(self) -> int:
        """The rooms that have deadlines to keep."""
        return len(self._lanes) + len(self._unsafe)

    def order(self, order: RoomCommand) -> None:
        if isinstance(order, OpenRoom):
            self._lanes[order.room] = [self._open(order, lane) for lane in order.lanes]
            return
        for lane in self._lanes[order.room]:
            group = lane.room.peer.shard.group
            match order, lane:
                case InviteDecode(), CommonKVSender() as sender:
                    sender.invite()
                case SendPages() as send, CommonKVSender() as sender:
                    sender.send(send.pages[group], send.num_computed, send.cached_tokens)
                    sender.poll()  # Starts the writes before the next chunk is computed.
                case ExpectPages() as expect, CommonKVReceiver() as receiver:
                    receiver.send_destinations(*expect.wanted[group])
                case ClearRoom() as clear, _:
                    self._clear(clear, lane)
        if isinstance(order, ClearRoom):
            del self._lanes[order.room]

    def vote(self, room: int) -> RoomVote:
        return combine_votes([_poll(lane) for lane in self._lanes[room]])

    def votes(self) -> dict[int, RoomVote]:
        return {room: self.vote(room) for room in self._lanes}

    def advance_fences(self) -> None:
        self.lane_registry.pending_fences.advance()
        self._unsafe = {room: self._unsafe[room] for room in self.hazards()}

    def hazards(self) -> dict[int, WriteHazard]:
        hazard_of = self.lane_registry.pending_fences.hazard_of
        return {
            room: hazard
            for room, lanes in self._unsafe.items()
            if (hazard := max(filter(None, map(hazard_of, lanes)), default=None))
        }

    def _open(self, order: OpenRoom, lane: LanePlan) -> Lane:
        peer, request_id = Peer.FromString(lane.far_end), order.request_id
        if order.num_tokens is None:
            return self.lane_registry.open_receiver(lane.room, peer, lane.backend, request_id)
        return self.lane_registry.open_sender(
            lane.room, peer, lane.backend, order.num_tokens, request_id
        )

    def _clear(self, order: ClearRoom, lane: Lane) -> None:
        lane.abort(order.cause, cancelled=order.cancelled)
        lane.clear()
        if isinstance(lane, CommonKVReceiver) and lane.may_be_written():
            self.lane_registry.pending_fences.add(lane)
            self._unsafe.setdefault(order.room, []).append(lane.room.id)


def _poll(lane: Lane) -> RoomVote:
    status = lane.poll()
    if status is KVPoll.Failed:
        error = failure_of(lane)
        return RoomVote(status, cause=str(error), cancelled=error.cancelled)
    if isinstance(lane, CommonKVReceiver):
        return RoomVote(status, lane.started, lane.cached_tokens)
    return RoomVote(status)
