"""The decode worker's loop: release transfers, reserve pages, run a batch, deliver its tokens."""

from itertools import chain

from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import (
    HandedBackError,
    InvalidRequestError,
    KvrelayError,
    NeedsPrefillError,
)
from kvrelay.decode.grammars import GrammarQueue
from kvrelay.decode.masks import MaskQueue
from kvrelay.decode.stream import OutputStream
from kvrelay.decode.transfers import TransferQueue
from kvrelay.engine.engine import Engine
from kvrelay.engine.scheduler.batch import Batch
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.proto.worker_pb2 import Job
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import decode_request
from kvrelay.worker.role import JobCall


class DecodeRole:
    def __init__(
        self, engine: Engine, transfer_manager: KVTransferManager, settings: WorkerSettings
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._transfers = TransferQueue(transfer_manager, engine.scheduler.cache)
        self._transfer_manager = transfer_manager
        self._clock = transfer_manager.context.clock
        self._grammars = GrammarQueue(engine.grammars, self._clock)
        self._masks = MaskQueue()
        self._max_local = settings.local_prefill_limit(engine.info.device)
        self._requests: dict[JobCall, Request] = {}
        self._streams: dict[Request, OutputStream] = {}
        self._checking: list[Request] = []  # Whether storage still has their pages.
        self._unanswered: list[Request] = []

    def __len__(self) -> int:
        return len(self._streams)

    def submit(self, call: JobCall) -> None:
        request = decode_request(call.job, self._engine)
        if grammar := call.job.generation.grammar:
            self._grammars.open(request, grammar)
        else:
            self._find_kv(request, call.job)
        self._requests[call], self._streams[request] = request, OutputStream(call, request)
        self._accept_jobs()

    def cancel(self, call: JobCall) -> None:
        if request := self._requests.pop(call, None):
            del self._streams[request]
            self._grammars.close(request)
            self._masks.discard(request)
            self._transfers.close(request)
            self._scheduler.remove(request)

    def step(self) -> bool:
        self._poll_grammars()
        self._poll_storage()
        if self._accept_jobs():
            # Reports are sent between steps. End this step, so that the router knows which jobs
            # the worker has accepted before one of them can hang it.
            return True
        self._poll_transfers()
        self._scheduler.cache.end_quarantine(self._transfer_manager.pop_safe_pages())
        started = self._scheduler.start_waiting()
        for request in started:
            self._streams[request].note_started(self._clock())
            if request.phase is Phase.RECEIVING:
                self._transfers.ask_for_missing_pages(request)
        completed = self._engine.run_batch(self._reclaim_pages)
        self._deliver(completed or [])
        # Before the masks: a mask may end its stream, and a stream must end only once.
        handed_back, self._scheduler.handed_back = self._scheduler.handed_back, []
        for request, why in handed_back:
            self._return_to_router(request, HandedBackError(why))
        masked = list(self._masks.update_some())
        for request in masked:
            self._send_token(request)
        return bool(started or masked or handed_back) or completed is not None

    def _find_kv(self, request: Request, job: Job) -> None:
        if job.HasField("handoff") and self._scheduler.check_storage(request):
            # Check that storage still has the prefix. If it is gone, a local prefill would be
            # long and stall the streams.
            self._checking.append(request)
        else:
            self._choose_source(request, job)

    def _choose_source(self, request: Request, job: Job) -> None:
        """Opens its room or queues its prefill, or raises why it can do neither."""
        # Only a worker that computes a prompt has its logits.
        handoff = None if request.needs_prompt_logprobs else self._transfers.handoff_of(job)
        missing, residency = self._scheduler.missing_tokens(request), self._scheduler.residency
        in_line = chain(self._scheduler.waiting, [request])
        if (
            handoff
            and missing
            and (missing > self._max_local or not residency.can_start_at_once(in_line))
        ):
            self._transfers.open(request, handoff)
        elif missing and not residency.can_prefill(request):
            why = (
                f"{request.prefill_length + 1} prompt tokens are more than its HiSparse device "
                "pool (--max-total-tokens) can prefill"
            )
            if request.needs_prompt_logprobs:
                raise InvalidRequestError(f"{why}, as it must for the prompt's logprobs")
            raise NeedsPrefillError(f"{why}, so they need a prefill worker")
        else:
            self._scheduler.add(request)
        self._unanswered.append(request)

    def _poll_grammars(self) -> None:
        for request, outcome in self._grammars.poll():
            try:
                if isinstance(outcome, KvrelayError):
                    raise outcome
                request.matcher = outcome
                self._find_kv(request, self._streams[request].call.job)
            except KvrelayError as error:
                self._return_to_router(request, error)

    def _poll_storage(self) -> None:
        tiers, checking, self._checking = self._scheduler.tiers, self._checking, []
        tiers.advance()
        for request in (request for request in checking if request in self._streams):
            try:
                if tiers.is_looking_up(request):
                    self._checking.append(request)
                else:
                    self._choose_source(request, self._streams[request].call.job)
            except KvrelayError as error:
                self._return_to_router(request, error)

    def _accept_jobs(self) -> bool:
        """True if it accepted any. The router calls prefill when it hears of an acceptance."""
        unanswered, self._unanswered, accepted = self._unanswered, [], False
        for request in (request for request in unanswered if request in self._streams):
            if not request.remote_prefill:
                self._streams[request].note_queued(self._clock())
            elif not self._transfers.can_be_invited(request):
                self._unanswered.append(request)
                continue
            self._streams[request].accept()
            accepted = True
        return accepted

    def _poll_transfers(self) -> None:
        for request, status in self._transfers.poll():
            if status is KVPoll.WaitingForInput:
                self._streams[request].note_queued(self._clock())
                self._scheduler.add(request)
            elif status is KVPoll.Success:
                self._transfers.release(request)
                self._scheduler.admit(request)
            else:
                self._return_to_router(request, self._transfers.failure(request))

    def _reclaim_pages(self) -> bool:
        if self._transfer_manager.quarantine.expects_pages_soon():
            return True
        if request := self._transfers.abort_newest_unstarted(self._may_revoke):
            self._return_to_router(request, self._transfers.failure(request))
        return request is not None

    def _may_revoke(self, request: Request) -> bool:
        """Whether running streams may take the pages that are reserved for this request's KV.

        They may not if the router has sent the job before, since it could then lose its pages
        every time. Nor may they while another API request runs more than its share of streams:
        one of those streams is retracted instead.
        """
        is_retry = self._streams[request].call.job.accepted
        return not (is_retry or self._scheduler.policy.outranks_any(request))

    def _return_to_router(self, request: Request, error: KvrelayError) -> None:
        call = self._streams[request].call
        call.report(error)
        self.cancel(call)

    def _deliver(self, batch: Batch) -> None:
        for entry in batch:
            if entry.needs_prompt_logprobs:
                self._streams[entry.request].take_prompt_scores()
            elif entry.samples and entry.request.awaits_mask:
                self._masks.add(entry.request)
            elif entry.samples:
                self._send_token(entry.request)

    def _send_token(self, request: Request) -> None:
        stream = self._streams[request]
        stream.send_token()
        if request.finish_reason:
            self.cancel(stream.call)
