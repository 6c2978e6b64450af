"""The prefill worker's step: invite decode workers, compute a chunk of prompt, send its KV.

An *invitation* asks a request's decode worker to reserve pages for the KV. A prompt is computed
only after decode has answered with the ids of those pages. To *hand back* a request is to return it
to the router, which sends it to another worker.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.common.errors import HandedBackError, InvalidRequestError, KvrelayError
from kvrelay.engine.scheduler.policy.fair_queue import FairQueue
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.proto import worker_pb2 as pb
from kvrelay.transfer.ranks.transfer import Transfer
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import prefill_request
from kvrelay.worker.role import JobCall, WorkerResources

# Decode reserves pages when invited, so invite only as far ahead as keeps this worker busy.
_LOOKAHEAD_CHUNKS = 2
# Decode answers an invitation once it has free pages for the request. After this long without an
# answer, other requests are invited too, since decode may have enough pages for them.
_ANSWER_WAIT_S = 0.25


class PrefillPhase(Enum):
    """How far a request has come on a prefill worker. It takes no pages here until SCHEDULED."""

    UNINVITED = auto()  # Waits for its turn. Decode has reserved nothing for it.
    INVITED = auto()  # Decode has been asked to reserve pages for its KV, and has yet to answer.
    SCHEDULED = auto()  # Decode has named its pages. The prompt is computed, and its KV is sent.


@dataclass(eq=False)
class PrefillRecord:
    """All the prefill role's state for one request."""

    call: JobCall
    request: Request
    transfer: Transfer
    accepted_s: float
    idle_at_acceptance_s: float  # The worker's total idle time when it accepted the job.
    phase: PrefillPhase = PrefillPhase.UNINVITED
    invited_s: float = 0
    queued_s: float = 0  # The time from the job's acceptance until the scheduler started it.
    idle_s: float = 0  # The part of `queued_s` in which this worker had nothing to compute.


class PrefillRole:
    """The `Role` that computes prompts and sends their KV to decode workers, chunk by chunk."""

    name = "prefill"

    def __init__(self, resources: WorkerResources) -> None:
        self._engine = resources.engine
        self._scheduler = resources.engine.scheduler
        self._transfer_manager = resources.transfer_manager
        self._clock = resources.clock
        self._records: dict[JobCall, PrefillRecord] = {}  # Oldest first.
        # The UNINVITED requests. API requests take turns in this queue.
        self._invitation_queue = FairQueue[Request]()
        self._total_idle_s = 0.0
        self._idle_since_s: float | None = None  # None while there is something to compute.

    def __len__(self) -> int:
        return len(self._records)

    def submit(self, call: JobCall) -> None:
        request, handoff = prefill_request(call.job, self._engine), call.job.handoff
        if not call.job.HasField("handoff"):
            raise InvalidRequestError("a prefill worker needs a decode worker to hand KV to")
        transfer = self._transfer_manager.open_sender(
            handoff.room, handoff.peer, request.prefill_length, request.id
        )
        now_s = self._update_idle_time()
        self._records[call] = PrefillRecord(call, request, transfer, now_s, self._total_idle_s)
        self._invitation_queue.append(request)
        self._scheduler.expect(request)
        call.report(pb.Update(accepted=pb.Accepted()))

    def cancel(self, call: JobCall) -> None:
        if record := self._records.get(call):
            # Decode may hear of a failed write, and the router cancel the job, before this worker's
            # next step has seen the failure. The failure must still be counted and logged here.
            if record.transfer.poll() is KVPoll.Failed:
                self._transfer_manager.record_failure(record.transfer)
            self._remove(record)

    def step(self) -> bool:
        self._update_idle_time()
        self._idle_since_s = None
        self._poll_transfers()
        self._invite_next()
        if started := self._scheduler.start_queued_requests():
            self._note_starts(started)
            self._send_computed_kv()  # A cached prefix need not wait for the first chunk.
        completed = self._engine.run_batch()
        handed_back = self._hand_back()
        if completed:
            self._send_computed_kv()
            self._report_progress({entry.request for entry in completed})
        computing = any(request.phase is Phase.PREFILLING for request in self._scheduler.started)
        if not computing and not self._scheduler.waiting:
            self._idle_since_s = self._update_idle_time()
        return bool(started) or handed_back or completed is not None

    def _update_idle_time(self) -> float:
        """Brings the total idle time up to date. Returns the current time."""
        now_s = self._clock()
        if self._idle_since_s is not None:
            self._total_idle_s += now_s - self._idle_since_s
            self._idle_since_s = now_s
        return now_s

    def _poll_transfers(self) -> None:
        for record in list(self._records.values()):
            match record.transfer.poll():
                case KVPoll.WaitingForInput if record.phase is not PrefillPhase.SCHEDULED:
                    record.phase = PrefillPhase.SCHEDULED
                    self._scheduler.add(record.request)
                case KVPoll.Success:
                    self._end(record, pb.Update(kv_sent=pb.KVSent()))
                case KVPoll.Failed:
                    self._end(record, self._transfer_manager.record_failure(record.transfer))

    def _invite_next(self) -> None:
        """Invites the most urgent requests until there is enough work ahead of the next one.

        Equally urgent API requests take turns. The work ahead of a request is the prompt tokens
        that the scheduler would compute first, plus those of some unanswered invitations. A recent
        invitation holds back only the requests that go to the same decode worker. One that is older
        than `_ANSWER_WAIT_S` holds back only the requests that go to the same decode worker and
        also belong to the same API request.
        """
        if not self._invitation_queue:
            return
        scheduler, policy = self._scheduler, self._scheduler.policy
        lookahead = _LOOKAHEAD_CHUNKS * scheduler.pacer.chunk_size
        scheduled = [*scheduler.started, *scheduler.waiting]
        now_s = self._update_idle_time()
        records = {record.request: record for record in self._records.values()}
        # The tokens of unanswered invitations, keyed by the id of the decode worker's process (its
        # incarnation). Overdue ones are also keyed by their API request (`request.group`).
        recent: Counter[str] = Counter()
        overdue: Counter[tuple[str, Hashable]] = Counter()
        for request, record in records.items():
            if record.phase is PrefillPhase.INVITED:
                decode = record.transfer.peer.incarnation
                if now_s - record.invited_s < _ANSWER_WAIT_S:
                    recent[decode] += request.prefill_length
                else:
                    overdue[decode, request.group] += request.prefill_length
        for request in policy.by_urgency(self._invitation_queue.in_turns()):
            ahead = policy.ahead_of(request, scheduled)
            if (backlog := sum(r.prefill_length - r.num_launched for r in ahead)) >= lookahead:
                return
            record = records[request]
            decode = record.transfer.peer.incarnation
            if backlog + recent[decode] + overdue[decode, request.group] < lookahead:
                self._invitation_queue.take_turn(request)
                record.transfer.invite()
                # If the job's transfer id (its room) was used before, decode may have named its
                # pages without an invitation. The request is then SCHEDULED already.
                if record.phase is PrefillPhase.UNINVITED:
                    record.phase, record.invited_s = PrefillPhase.INVITED, now_s
                recent[decode] += request.prefill_length

    def _note_starts(self, started: list[Request]) -> None:
        for record in self._records.values():
            if record.request in started:
                record.queued_s = self._update_idle_time() - record.accepted_s
                record.idle_s = self._total_idle_s - record.idle_at_acceptance_s
        # A fully cached prompt is in no batch, so its progress is reported here.
        self._report_progress({request for request in started if request.phase is Phase.PREFILLED})

    def _send_computed_kv(self) -> None:
        for record in self._records.values():
            if (request := record.request).num_computed:
                num_cached = request.num_cached_tokens or 0
                record.transfer.send(request.table, request.num_computed, num_cached)

    def _report_progress(self, advanced: set[Request]) -> None:
        """Tells the router how many tokens each of the `advanced` requests has left to compute."""
        for record in self._records.values():
            if (request := record.request) in advanced:
                progress = pb.Progress(
                    tokens_to_go=request.prefill_length - request.num_computed,
                    queued_s=record.queued_s,
                    idle_s=record.idle_s,
                )
                record.call.report(pb.Update(progress=progress))

    def _hand_back(self) -> bool:
        """Returns to the router the requests that the scheduler has given up. True if any."""
        if not (reasons := dict(self._scheduler.handed_back_requests)):
            return False
        self._scheduler.handed_back_requests.clear()
        for record in list(self._records.values()):
            if record.request in reasons:
                record.transfer.revoke(reasons[record.request])
                self._end(record, HandedBackError(reasons[record.request]))
        return True

    def _end(self, record: PrefillRecord, last_report: pb.Update | KvrelayError) -> None:
        record.call.report(last_report)
        self._remove(record)

    def _remove(self, record: PrefillRecord) -> None:
        del self._records[record.call]
        self._transfer_manager.close_sender(record.transfer)
        if record.request in self._invitation_queue:
            self._invitation_queue.remove(record.request)
        self._scheduler.remove(record.request)
