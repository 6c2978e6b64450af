"""The prefill worker's loop: invite, compute a chunk, send it."""

from collections import Counter
from dataclasses import dataclass

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.settings import WorkerSettings
from kvrelay.engine.batch import Batch
from kvrelay.engine.engine import Engine
from kvrelay.engine.request import Request
from kvrelay.proto.worker_pb2 import Update
from kvrelay.transfer.consensus import Consensus, GroupRoom
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import prefill_request
from kvrelay.worker.role import Call

# Decode reserves pages when invited, so invite only as far ahead as keeps this worker busy.
_LOOKAHEAD_CHUNKS = 2


@dataclass
class Send:
    request: Request
    sender: GroupRoom
    scheduled: bool = False  # Only a room with destinations may take pages.


class PrefillRole:
    def __init__(self, engine: Engine, consensus: Consensus, settings: WorkerSettings) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._consensus = consensus
        self._sends: dict[Call, Send] = {}  # Oldest first.

    def __len__(self) -> int:
        return len(self._sends)

    def submit(self, call: Call) -> None:
        request, handoff = prefill_request(call.job, self._engine), call.job.handoff
        if not call.job.HasField("handoff"):
            raise InvalidRequestError("a prefill worker needs a decode worker to hand KV to")
        sender = self._consensus.open_sender(
            handoff.room, handoff.peer, request.prefill_length, request.id
        )
        self._sends[call] = Send(request, sender)
        call.report(Update())

    def cancel(self, call: Call) -> None:
        if send := self._sends.pop(call, None):
            send.sender.clear()
            self._scheduler.remove(send.request)

    def step(self) -> bool:
        self._poll_rooms()
        self._invite_next()
        if started := self._scheduler.start_waiting():
            self._send_computed()  # What the cache had need not wait for the first chunk.
        if completed := self._engine.run_batch():
            self._send_computed()
            self._report_progress(completed)
        return bool(started) or completed is not None

    def _poll_rooms(self) -> None:
        for call, send in list(self._sends.items()):
            match send.sender.poll():
                case KVPoll.WaitingForInput if not send.scheduled:
                    send.scheduled = True
                    self._scheduler.add(send.request)
                case KVPoll.Success:
                    call.report(Update(finish_reason="sent"))
                    self.cancel(call)
                case KVPoll.Failed:
                    call.report(self._consensus.count_failure(send.sender))
                    self.cancel(call)

    def _invite_next(self) -> None:
        """A decode worker that is slow to answer holds up only its own later rooms."""
        lookahead = _LOOKAHEAD_CHUNKS * self._scheduler.chunk_size
        backlog = self._scheduler.prefill_backlog()
        backlog += sum(request.prefill_length for request in self._scheduler.waiting)
        unanswered: Counter[str] = Counter()
        for send in self._sends.values():
            decode = send.sender.peer.incarnation
            if not send.sender.invited and backlog + unanswered[decode] < lookahead:
                send.sender.invite()
            if not send.scheduled:
                unanswered[decode] += send.request.prefill_length

    def _report_progress(self, batch: Batch) -> None:
        computed = {entry.request for entry in batch}
        for call, send in self._sends.items():
            if (request := send.request) in computed:
                call.report(Update(tokens_to_go=request.prefill_length - request.num_computed))

    def _send_computed(self) -> None:
        for send in self._sends.values():
            if (request := send.request).num_computed:
                send.sender.send(
                    request.table.pages, request.num_computed, request.num_cached_tokens or 0
                )
