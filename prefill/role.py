"""The prefill worker's loop: invite, compute a chunk, send it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import HandedBackError, InvalidRequestError
from kvrelay.engine.engine import Engine
from kvrelay.engine.scheduler.policy import FairQueue
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.proto.worker_pb2 import Update
from kvrelay.transfer.manager import KVTransferManager, Transfer
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import prefill_request
from kvrelay.worker.role import JobCall

# Decode reserves pages when invited, so invite only as far ahead as keeps this worker busy.
_LOOKAHEAD_CHUNKS = 2
# Decode answers an invitation once it has room for the request. After this long without an answer,
# other requests are invited too, since decode may have room for them.
_ANSWER_WAIT_S = 0.25


@dataclass
class PrefillRecord:
    request: Request
    sender: Transfer
    accepted_s: float
    idle_before_s: float  # The worker's idle time so far, when it came.
    queued_s: float = 0
    idle_s: float = 0
    invited_s: float = 0
    scheduled: bool = False  # Only a room with destinations may take pages.


class PrefillRole:
    def __init__(
        self, engine: Engine, transfer_manager: KVTransferManager, settings: WorkerSettings
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._transfer_manager = transfer_manager
        self._sends: dict[JobCall, PrefillRecord] = {}  # Oldest first.
        self._uninvited = FairQueue()
        self._idle_s = 0.0
        self._idle_since_s: float | None = None

    def __len__(self) -> int:
        return len(self._sends)

    def submit(self, call: JobCall) -> None:
        request, handoff = prefill_request(call.job, self._engine), call.job.handoff
        if not call.job.HasField("handoff"):
            raise InvalidRequestError("a prefill worker needs a decode worker to hand KV to")
        sender = self._transfer_manager.open_sender(
            handoff.room, handoff.peer, request.prefill_length, request.id
        )
        self._sends[call] = PrefillRecord(request, sender, self._keep_time(), self._idle_s)
        self._uninvited.append(request)
        call.report(Update())

    def cancel(self, call: JobCall) -> None:
        if send := self._sends.pop(call, None):
            send.sender.clear()
            if send.request in self._uninvited:
                self._uninvited.remove(send.request)
            self._scheduler.remove(send.request)

    def step(self) -> bool:
        self._keep_time()
        self._idle_since_s = None
        self._poll_rooms()
        self._invite_next()
        if started := self._scheduler.start_waiting():
            self._note_starts(started)
            self._send_computed()  # What the cache had need not wait for the first chunk.
        completed = self._engine.run_batch()
        handed_back = self._hand_back()
        if completed:
            self._send_computed()
            self._report_progress({entry.request for entry in completed})
        computing = any(request.phase is Phase.PREFILLING for request in self._scheduler.started)
        if not computing and not self._scheduler.waiting:
            self._idle_since_s = self._keep_time()
        return bool(started) or handed_back or completed is not None

    def _keep_time(self) -> float:
        """Brings the idle time up to date. Returns the time."""
        now_s = self._transfer_manager.context.clock()
        if self._idle_since_s is not None:
            self._idle_s += now_s - self._idle_since_s
            self._idle_since_s = now_s
        return now_s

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
                    call.report(self._transfer_manager.count_failure(send.sender))
                    self.cancel(call)

    def _hand_back(self) -> bool:
        """Ends the rooms of the requests that the scheduler has given up. True if there are any."""
        if not (reasons := dict(self._scheduler.handed_back)):
            return False
        self._scheduler.handed_back.clear()
        for call, send in list(self._sends.items()):
            if send.request in reasons:
                send.sender.revoke(reasons[send.request])
                call.report(HandedBackError(reasons[send.request]))
                self.cancel(call)
        return True

    def _invite_next(self) -> None:
        """Invites rooms, one of each request in turn, until there is enough work ahead.

        An unanswered invitation counts as work ahead only for the same decode worker's rooms.
        """
        lookahead = _LOOKAHEAD_CHUNKS * self._scheduler.chunk_size
        backlog = self._scheduler.prefill_backlog()
        backlog += sum(request.prefill_length for request in self._scheduler.waiting)
        if not self._uninvited or backlog >= lookahead:
            return
        now_s, sends = self._keep_time(), {send.request: send for send in self._sends.values()}
        recent: Counter[str] = Counter()  # Tokens of unanswered invitations, by decode worker.
        overdue: Counter[tuple[str, Hashable]] = Counter()  # These hold up only their own group.
        for request, send in sends.items():
            if send.sender.invited and not send.scheduled:
                decode = send.sender.peer.incarnation
                if now_s - send.invited_s < _ANSWER_WAIT_S:
                    recent[decode] += request.prefill_length
                else:
                    overdue[decode, request.group] += request.prefill_length
        for request in self._uninvited.in_turns():
            send = sends[request]
            decode = send.sender.peer.incarnation
            if backlog + recent[decode] + overdue[decode, request.group] < lookahead:
                self._uninvited.take_turn(request)
                send.sender.invite()
                send.invited_s = now_s
                recent[decode] += request.prefill_length

    def _note_starts(self, started: list[Request]) -> None:
        for send in self._sends.values():
            if send.request in started:
                send.queued_s = self._keep_time() - send.accepted_s
                send.idle_s = self._idle_s - send.idle_before_s
        self._report_progress({request for request in started if request.phase is Phase.PREFILLED})

    def _report_progress(self, computed: set[Request]) -> None:
        for call, send in self._sends.items():
            if (request := send.request) in computed:
                to_go = request.prefill_length - request.num_computed
                call.report(Update(tokens_to_go=to_go, queued_s=send.queued_s, idle_s=send.idle_s))

    def _send_computed(self) -> None:
        for send in self._sends.values():
            if (request := send.request).num_computed:
                send.sender.send(
                    request.table, request.num_computed, request.num_cached_tokens or 0
                )
