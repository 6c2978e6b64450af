"""The decode worker's loop: release transfers, reserve pages, run a batch, deliver its tokens."""

from itertools import chain

from kvrelay.common.errors import HandedBackError, KvrelayError, NeedsPrefillError
from kvrelay.common.settings import WorkerSettings
from kvrelay.decode.transfers import TransferQueue
from kvrelay.engine.batch import Batch
from kvrelay.engine.engine import Engine
from kvrelay.engine.request import Phase, Request
from kvrelay.proto.worker_pb2 import Update
from kvrelay.transfer.consensus import Consensus
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import decode_request
from kvrelay.worker.role import Call

_NOT_FINITE = "the model's logits are NaN or infinite. Check its weights, or try another --dtype."


class DecodeRole:
    def __init__(self, engine: Engine, consensus: Consensus, settings: WorkerSettings) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._transfers = TransferQueue(consensus, engine.scheduler.cache)
        self._consensus = consensus
        self._max_local = settings.local_prefill_limit(engine.info.device)
        self._requests: dict[Call, Request] = {}
        self._calls: dict[Request, Call] = {}
        self._unanswered: list[Request] = []
        self._queued_since_s: dict[Request, float] = {}
        self._queued_s: dict[Request, float] = {}  # From its start until its first token.

    def __len__(self) -> int:
        return len(self._calls)

    def submit(self, call: Call) -> None:
        request = decode_request(call.job, self._engine)
        handoff = self._transfers.handoff_of(call.job)
        missing, residency = self._scheduler.missing_tokens(request), self._scheduler.residency
        in_line = chain(self._scheduler.waiting, [request])
        if (
            handoff
            and missing
            and (missing > self._max_local or not residency.can_start_at_once(in_line))
        ):
            self._transfers.open(request, handoff)
        elif missing and not residency.can_prefill(request):
            raise NeedsPrefillError(
                f"{request.prefill_length + 1} prompt tokens are more than its HiSparse device "
                "pool (--max-total-tokens) can prefill, so they need a prefill worker"
            )
        else:
            self._enqueue(request)
        self._requests[call], self._calls[request] = request, call
        self._unanswered.append(request)
        self._accept_jobs()

    def cancel(self, call: Call) -> None:
        if request := self._requests.pop(call, None):
            del self._calls[request]
            self._queued_since_s.pop(request, None)
            self._queued_s.pop(request, None)
            self._transfers.close(request)
            self._scheduler.remove(request)

    def step(self) -> bool:
        self._accept_jobs()
        self._poll_transfers()
        self._scheduler.cache.end_quarantine(self._consensus.pop_safe_pages())
        started = self._scheduler.start_waiting()
        for request in started:
            if (since_s := self._queued_since_s.pop(request, None)) is not None:
                self._queued_s[request] = self._consensus.context.clock() - since_s
            if request.phase is Phase.RECEIVING:
                self._transfers.ask_for_missing_pages(request)
        completed = self._engine.run_batch(self._reclaim_pages)
        self._deliver(completed or [])
        handed_back, self._scheduler.handed_back = self._scheduler.handed_back, []
        for request, why in handed_back:
            self._return_to_router(request, HandedBackError(why))
        return bool(started or handed_back) or completed is not None

    def _enqueue(self, request: Request) -> None:
        self._queued_since_s[request] = self._consensus.context.clock()
        self._scheduler.add(request)

    def _accept_jobs(self) -> None:
        """The router calls prefill when it hears of this."""
        unanswered, self._unanswered = self._unanswered, []
        for request in (request for request in unanswered if request in self._calls):
            awaits, budget = (
                request.remote_prefill,
                len(request.output_ids) + request.num_tokens_left,
            )
            if awaits and not self._transfers.can_be_invited(request):
                self._unanswered.append(request)
            else:
                update = Update(
                    awaits_handoff=awaits, budget=budget, replays_outputs=request.is_lossy
                )
                self._calls[request].report(update)

    def _poll_transfers(self) -> None:
        for request, status in self._transfers.poll():
            if status is KVPoll.WaitingForInput:
                self._enqueue(request)
            elif status is KVPoll.Success:
                self._transfers.release(request)
                self._scheduler.admit(request)
            else:
                self._return_to_router(request, self._transfers.failure(request))

    def _reclaim_pages(self) -> bool:
        if self._consensus.quarantine.expects_pages_soon():
            return True
        if request := self._transfers.abort_newest_unstarted():
            self._return_to_router(request, self._transfers.failure(request))
        return request is not None

    def _return_to_router(self, request: Request, error: KvrelayError) -> None:
        call = self._calls[request]
        call.report(error)
        self.cancel(call)

    def _deliver(self, batch: Batch) -> None:
        for request in (entry.request for entry in batch if entry.samples):
            call = self._calls[request]
            update = Update(
                token_ids=request.tokens[-1:],
                finish_reason=request.finish_reason,
                cached_tokens=request.num_cached_tokens or 0,
                queued_s=self._queued_s.pop(request, 0),
            )
            call.report(KvrelayError(_NOT_FINITE) if request.finish_reason == "error" else update)
            if request.finish_reason:
                self.cancel(call)
