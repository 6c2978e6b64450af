"""One rank's part in its worker's rooms. It follows orders and votes, but decides nothing."""

from kvrelay.common.errors import KVTransferError
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.handoffs import Handoffs
from kvrelay.transfer.orders import Clear, Expect, Invite, LanePlan, Open, Order, Send, Vote, tally
from kvrelay.transfer.pursuits import Hazard
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import KVPoll
from kvrelay.transfer.sender import CommonKVSender

Lane = CommonKVSender | CommonKVReceiver


def cause_of(lane: Lane) -> KVTransferError:
    """Of a lane that has failed."""
    try:
        lane.failure_exception()
    except KVTransferError as error:
        return error


class Desk:
    def __init__(self, handoffs: Handoffs) -> None:
        self.handoffs = handoffs
        self._lanes: dict[int, list[Lane]] = {}
        self._unsafe: dict[int, list[int]] = {}  # Cleared rooms, with the rooms of their lanes.

    def __len__(self) -> int:
        """The rooms that have deadlines to keep."""
        return len(self._lanes) + len(self._unsafe)

    def order(self, order: Order) -> None:
        if isinstance(order, Open):
            self._lanes[order.room] = [self._open(order, lane) for lane in order.lanes]
            return
        for lane in self._lanes[order.room]:
            group = lane.room.peer.shard.group
            match order, lane:
                case Invite(), CommonKVSender() as sender:
                    sender.invite()
                case Send() as send, CommonKVSender() as sender:
                    sender.send(send.pages[group], send.num_computed, send.cached_tokens)
                    sender.poll()  # Starts the writes before the next chunk is computed.
                case Expect() as expect, CommonKVReceiver() as receiver:
                    receiver.send_destinations(*expect.wanted[group])
                case Clear() as clear, _:
                    self._clear(clear, lane)
        if isinstance(order, Clear):
            del self._lanes[order.room]

    def vote(self, room: int) -> Vote:
        return tally([_poll(lane) for lane in self._lanes[room]])

    def votes(self) -> dict[int, Vote]:
        return {room: self.vote(room) for room in self._lanes}

    def pursue(self) -> None:
        self.handoffs.pursuits.advance()
        self._unsafe = {room: self._unsafe[room] for room in self.hazards()}

    def hazards(self) -> dict[int, Hazard]:
        hazard_of = self.handoffs.pursuits.hazard_of
        return {
            room: hazard
            for room, lanes in self._unsafe.items()
            if (hazard := max(filter(None, map(hazard_of, lanes)), default=None))
        }

    def _open(self, order: Open, lane: LanePlan) -> Lane:
        peer, request_id = Peer.FromString(lane.far_end), order.request_id
        if order.num_tokens is None:
            return self.handoffs.open_receiver(lane.room, peer, lane.backend, request_id)
        return self.handoffs.open_sender(
            lane.room, peer, lane.backend, order.num_tokens, request_id
        )

    def _clear(self, order: Clear, lane: Lane) -> None:
        lane.abort(order.cause, cancelled=order.cancelled)
        lane.clear()
        if isinstance(lane, CommonKVReceiver) and lane.may_be_written():
            self.handoffs.pursuits.add(lane)
            self._unsafe.setdefault(order.room, []).append(lane.room.id)


def _poll(lane: Lane) -> Vote:
    status = lane.poll()
    if status is KVPoll.Failed:
        error = cause_of(lane)
        return Vote(status, cause=str(error), cancelled=error.cancelled)
    if isinstance(lane, CommonKVReceiver):
        return Vote(status, lane.started, lane.cached_tokens)
    return Vote(status)
