"""The decode worker's loop: release transfers, reserve pages, run a batch, deliver its tokens."""

from kvrelay.common.errors import KvrelayError
from kvrelay.common.settings import WorkerSettings
from kvrelay.decode.transfers import TransferQueue
from kvrelay.engine.batch import Batch
from kvrelay.engine.engine import Engine
from kvrelay.engine.request import Phase, Request
from kvrelay.proto.worker_pb2 import Update
from kvrelay.transfer.handoffs import Handoffs
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import decode_request
from kvrelay.worker.role import Call

# Up to here, a local prefill stalls the streams for about as long as a step or two.
_LOCAL_PREFILL_TOKENS = {"cpu": 32, "cuda": 256}
_NOT_FINITE = "the model's logits are NaN or infinite. Check its weights, or try another --dtype."


class DecodeRole:
    def __init__(self, engine: Engine, handoffs: Handoffs, settings: WorkerSettings) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._transfers = TransferQueue(handoffs, engine.scheduler.cache)
        self._quarantine = handoffs.quarantine
        limit = settings.max_local_prefill_tokens
        self._max_local = _LOCAL_PREFILL_TOKENS[engine.info.device] if limit is None else limit
        self._requests: dict[Call, Request] = {}
        self._calls: dict[Request, Call] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def submit(self, call: Call) -> None:
        request = decode_request(call.job, self._engine)
        handoff = self._transfers.handoff_of(call.job)
        if handoff and self._missing_tokens(request) > self._max_local:
            self._transfers.open(request, handoff)
        else:
            self._scheduler.add(request)
        self._requests[call], self._calls[request] = request, call
        budget = len(request.output_ids) + request.num_tokens_left
        call.report(Update(awaits_handoff=request.remote_prefill, budget=budget))

    def cancel(self, call: Call) -> None:
        if request := self._requests.pop(call, None):
            del self._calls[request]
            self._transfers.close(request)
            self._scheduler.remove(request)

    def step(self) -> bool:
        self._poll_transfers()
        self._scheduler.cache.end_quarantine(self._quarantine.pop_safe_pages())
        started = self._scheduler.start_waiting()
        for request in started:
            if request.phase is Phase.RECEIVING:
                self._transfers.ask_for_missing_pages(request)
        batch = self._engine.run_batch(self._reclaim_pages)
        self._deliver(batch)
        return bool(started or batch)

    def _missing_tokens(self, request: Request) -> int:
        prefix = request.tokens[: request.prefill_length]
        return len(prefix) - self._scheduler.cache.cached_length(prefix, request.cache_salt)

    def _poll_transfers(self) -> None:
        for request, status in self._transfers.poll():
            if status is KVPoll.WaitingForInput:
                self._scheduler.add(request)
            elif status is KVPoll.Success:
                self._transfers.release(request)
                self._scheduler.admit(request)
            else:
                self._return_to_router(request)

    def _reclaim_pages(self) -> bool:
        if self._quarantine.expects_pages_soon():
            return True
        if request := self._transfers.abort_newest_unstarted():
            self._return_to_router(request)
        return request is not None

    def _return_to_router(self, request: Request) -> None:
        call = self._calls[request]
        call.report(self._transfers.failure(request))
        self.cancel(call)

    def _deliver(self, batch: Batch) -> None:
        for request in (entry.request for entry in batch if entry.samples):
            call = self._calls[request]
            update = Update(
                token_ids=request.tokens[-1:],
                finish_reason=request.finish_reason,
                cached_tokens=request.num_cached_tokens or 0,
            )
            call.report(KvrelayError(_NOT_FINITE) if request.finish_reason == "error" else update)
            if request.finish_reason:
                self.cancel(call)
