"""One rank's senders and receivers, driven by the commands of rank 0.

A *room* is one attempt to transfer a prompt's KV between two workers. A *lane* is the part of a
room between one prefill rank and one decode rank, for one cache group. A *vote* reports how far a
room has come. A room that was cleared (closed) has a *hazard* while a late write could still land
in its pages, until the sender confirms that its writes are over or a *fence* blocks them.
"""

from kvrelay.common.errors import KVTransferError
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender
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
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.safety.pending_fences import WriteHazard

Lane = CommonKVSender | CommonKVReceiver


def failure_of(lane: Lane) -> KVTransferError:
    """The error of a sender or receiver whose status is `Failed`."""
    try:
        lane.failure_exception()
    except KVTransferError as error:
        return error


class RankTransfers:
    """One rank's part in its worker's rooms: a sender or a receiver for each of its lanes.

    Every rank has one. It executes commands and votes on each room, but decides nothing: that is
    left to rank 0's `Transfer`. It implements `TransferRank`.
    """

    def __init__(self, lane_registry: LaneRegistry) -> None:
        self.lane_registry = lane_registry
        self._lanes: dict[int, list[Lane]] = {}  # By room id.
        # For each cleared room: the room ids of its lanes in which a write could still land.
        self._unsafe_lanes: dict[int, list[int]] = {}

    def __len__(self) -> int:
        """The number of rooms to poll: open ones, and cleared ones that await a fence."""
        return len(self._lanes) + len(self._unsafe_lanes)

    @property
    def num_checksum_mismatches(self) -> int:
        """The chunks that this rank has received with a wrong checksum."""
        return self.lane_registry.context.mismatches.chunks

    def execute(self, command: RoomCommand) -> None:
        if isinstance(command, OpenRoom):
            self._lanes[command.room] = [self._open_lane(command, lane) for lane in command.lanes]
            return
        for lane in self._lanes[command.room]:
            group = lane.room.peer.shard.group
            match command, lane:
                case InviteDecode(), CommonKVSender() as sender:
                    sender.invite()
                case SendPages() as send, CommonKVSender() as sender:
                    sender.send(send.pages[group], send.num_computed, send.cached_tokens)
                    sender.poll()  # Starts the writes before the next chunk is computed.
                case ExpectPages() as expect, CommonKVReceiver() as receiver:
                    receiver.send_destinations(*expect.destinations[group])
                case ClearRoom() as clear, _:
                    self._clear_lane(clear, lane)
        if isinstance(command, ClearRoom):
            del self._lanes[command.room]

    def vote(self, room: int) -> RoomVote:
        """Polls the room's lanes, which also moves their work along, and combines the results."""
        return combine_votes([_poll(lane) for lane in self._lanes[room]])

    def votes(self) -> dict[int, RoomVote]:
        return {room: self.vote(room) for room in self._lanes}

    def advance_fences(self) -> None:
        """Works on making the cleared rooms safe from late writes, and forgets the safe ones."""
        self.lane_registry.pending_fences.advance()
        self._unsafe_lanes = {room: self._unsafe_lanes[room] for room in self.hazards()}

    def hazards(self) -> dict[int, WriteHazard]:
        """For each cleared room that is not safe yet, the worst hazard among its lanes."""
        hazard_of = self.lane_registry.pending_fences.hazard_of
        return {
            room: hazard
            for room, lanes in self._unsafe_lanes.items()
            if (hazard := max(filter(None, map(hazard_of, lanes)), default=None))
        }

    def _open_lane(self, command: OpenRoom, lane: LanePlan) -> Lane:
        peer, request_id = Peer.FromString(lane.remote_peer), command.request_id
        if command.num_tokens is None:
            return self.lane_registry.open_receiver(lane.room, peer, lane.backend, request_id)
        return self.lane_registry.open_sender(
            lane.room, peer, lane.backend, command.num_tokens, request_id
        )

    def _clear_lane(self, command: ClearRoom, lane: Lane) -> None:
        lane.abort(command.cause, cancelled=command.cancelled)
        lane.clear()
        if isinstance(lane, CommonKVReceiver) and lane.may_be_written():
            self.lane_registry.pending_fences.add(lane)
            self._unsafe_lanes.setdefault(command.room, []).append(lane.room.id)


def _poll(lane: Lane) -> RoomVote:
    status = lane.poll()
    if status is KVPoll.Failed:
        error = failure_of(lane)
        return RoomVote(status, cause=str(error), cancelled=error.cancelled)
    if isinstance(lane, CommonKVReceiver):
        return RoomVote(status, lane.started, lane.cached_tokens)
    return RoomVote(status)
