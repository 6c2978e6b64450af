"""The decode worker's step: admit finished transfers, reserve pages, run a batch, send tokens.

The router gives each KV transfer an id, its *room*. Prefill starts the transfer with an
*invitation*, which asks decode to reserve pages. The pages of a failed transfer are *quarantined*
(kept out of use) while a late write could still land in them. To *hand back* a request is to return
it to the router, which continues it on another worker.
"""

from itertools import chain, count

from kvrelay.common.errors import (
    HandedBackError,
    InvalidRequestError,
    KvrelayError,
    NeedsPrefillError,
)
from kvrelay.decode.grammars import GrammarPoller
from kvrelay.decode.masks import update_masks
from kvrelay.decode.record import DecodePhase, DecodeRecord, DecodeRecords
from kvrelay.decode.stream import OutputStream
from kvrelay.engine.scheduler.batch import Batch
from kvrelay.engine.scheduler.request import Phase
from kvrelay.proto.worker_pb2 import Handoff
from kvrelay.transfer.ranks.transfer import Transfer
from kvrelay.transfer.room import KVPoll
from kvrelay.worker.jobs import decode_request
from kvrelay.worker.role import JobCall, WorkerResources

# The phases in which a record may have an open transfer.
_TRANSFER_PHASES = (DecodePhase.ACCEPTING, DecodePhase.AWAITING_INVITATION, DecodePhase.AWAITING_KV)


class DecodeRole:
    """The `Role` that generates tokens. It moves each request through the `DecodePhase`s.

    A request's KV either comes from a prefill worker, or is computed here if little of it is
    missing from the prefix cache or if the router asks for that. The calls for a request come in
    this order:

    - KV from prefill: `send_acceptance`, the invitation arrives, `Scheduler.add` queues the
      request, `start_queued_requests` reserves its pages, the KV arrives, `Scheduler.admit`.
    - KV computed here: `Scheduler.add`, `send_acceptance`, `start_queued_requests`. The scheduler
      admits the request to decoding by itself, once it has computed the prompt.
    """

    name = "decode"

    def __init__(self, resources: WorkerResources) -> None:
        self._engine = engine = resources.engine
        self._scheduler = engine.scheduler
        self._kv_cache = engine.scheduler.kv_cache
        self._transfer_manager = resources.transfer_manager
        self._clock = resources.clock
        self._max_local_prefill_tokens = resources.settings.local_prefill_limit(engine.info.device)
        self._grammars = GrammarPoller(engine.grammars, resources.clock)
        self._records = DecodeRecords()
        self._fake_room_ids = count(1)

    def __len__(self) -> int:
        return len(self._records)

    def submit(self, call: JobCall) -> None:
        request = decode_request(call.job, self._engine)
        record = DecodeRecord(call, request, OutputStream(request, call.report))
        if grammar := call.job.sampling_params.grammar:
            record.pending_matcher = self._grammars.start(request, grammar)
            self._records.add(record, DecodePhase.COMPILING_GRAMMAR)
        else:
            self._records.add(record, self._look_for_kv(record))
        self._accept_jobs()

    def cancel(self, call: JobCall) -> None:
        if record := self._records.find(call):
            self._remove(record)

    def step(self) -> bool:
        self._poll_grammars()
        self._poll_storage()
        if self._accept_jobs():
            # Reports are sent between steps. End this step, so that the router knows which jobs
            # the worker has accepted before one of those jobs can hang the worker.
            return True
        self._poll_transfers()
        self._kv_cache.end_quarantine(self._transfer_manager.pop_safe_pages())
        started = self._start_queued_requests()
        completed = self._engine.run_batch(self._reclaim_pages)
        self._deliver(completed or [])
        # Hand back before updating masks: a mask may end its stream, which must end only once.
        handed_back = self._hand_back()
        updated_masks = self._update_masks()
        return started or handed_back or updated_masks or completed is not None

    # Before a job is accepted: its grammar, and the source of its KV.

    def _poll_grammars(self) -> None:
        compiling = self._records.in_phase(DecodePhase.COMPILING_GRAMMAR)
        for record, outcome in self._grammars.poll(compiling):
            try:
                if isinstance(outcome, KvrelayError):
                    raise outcome
                record.request.matcher, record.pending_matcher = outcome, None
                self._records.set_phase(record, self._look_for_kv(record))
            except KvrelayError as error:
                self._fail(record, error)

    def _look_for_kv(self, record: DecodeRecord) -> DecodePhase:
        """Chooses the KV's source, or first checks storage. Returns the request's next phase."""
        if record.call.job.HasField("handoff"):
            # Check that storage still has the prefix. If it is gone, a local prefill would be
            # long and stall the streams.
            self._kv_cache.start_storage_recheck(record.request)
            if self._kv_cache.is_storage_lookup_pending(record.request):
                return DecodePhase.CHECKING_STORAGE
        self._choose_kv_source(record)
        return DecodePhase.ACCEPTING

    def _poll_storage(self) -> None:
        self._kv_cache.poll_tier_copies()
        for record in self._records.in_phase(DecodePhase.CHECKING_STORAGE):
            try:
                if not self._kv_cache.is_storage_lookup_pending(record.request):
                    self._choose_kv_source(record)
                    self._records.set_phase(record, DecodePhase.ACCEPTING)
            except KvrelayError as error:
                self._fail(record, error)

    def _choose_kv_source(self, record: DecodeRecord) -> None:
        """Opens a transfer from prefill, or queues a local prefill. Raises if neither can work."""
        request, kv_cache = record.request, self._kv_cache
        handoff = self._offered_handoff(record)
        num_missing = kv_cache.num_missing_tokens(request)
        max_local = max(self._max_local_prefill_tokens, record.call.job.local_prefill_tokens)
        queue = chain(self._scheduler.waiting, [request])
        if (
            handoff
            and num_missing
            and (num_missing > max_local or not kv_cache.device_has_room_for(queue))
        ):
            record.transfer = self._transfer_manager.open_receiver(
                handoff.room, handoff.peer, request.id
            )
            request.remote_prefill = True
        elif num_missing and not kv_cache.prefill_fits_device(request):
            # Only HiSparse gets here: it accepts prompts that fit in host memory, but prefills on
            # the device. The + 1 is the prompt's last token, which `prefill_length` leaves out.
            why = (
                f"{request.prefill_length + 1} prompt tokens are more than its HiSparse device "
                "pool (--max-total-tokens) can prefill"
            )
            if request.needs_prompt_logprobs:
                raise InvalidRequestError(f"{why}, as it must for the prompt's logprobs")
            raise NeedsPrefillError(f"{why}, so they need a prefill worker")
        else:
            self._scheduler.add(request)

    def _offered_handoff(self, record: DecodeRecord) -> Handoff | None:
        """The room and the prefill worker from which the request could get its KV, if any."""
        if record.request.needs_prompt_logprobs:
            return None  # Only the worker that computes a prompt has the prompt's logits.
        if self._transfer_manager.is_fake:
            return Handoff(room=next(self._fake_room_ids), peer=self._transfer_manager.me)
        return record.call.job.handoff if record.call.job.HasField("handoff") else None

    def _accept_jobs(self) -> bool:
        """Tells the router of the jobs that are ready to go ahead. True if there were any."""
        accepted_any = False
        for record in self._records.in_phase(DecodePhase.ACCEPTING):
            if record.transfer is None:
                record.output.note_queued(self._clock())
                self._records.set_phase(record, DecodePhase.SCHEDULED)
            elif record.transfer.is_open_on_every_rank():
                self._records.set_phase(record, DecodePhase.AWAITING_INVITATION)
            else:
                # The router calls prefill as soon as it hears of the acceptance. A rank that had
                # not opened the room yet would answer prefill's invitation with "the room is gone".
                continue
            record.output.send_acceptance()
            accepted_any = True
        return accepted_any

    # Transfers from prefill workers.

    def _open_transfers(self) -> list[tuple[DecodeRecord, Transfer]]:
        """The records that have a transfer, in the order in which the transfers were opened."""
        records = self._records.in_phase(*_TRANSFER_PHASES)
        pairs = [(record, record.transfer) for record in records if record.transfer]
        return sorted(pairs, key=lambda pair: pair[1].serial)

    def _poll_transfers(self) -> None:
        for record, transfer in self._open_transfers():
            match transfer.poll():
                case KVPoll.WaitingForInput if record.phase is DecodePhase.AWAITING_INVITATION:
                    record.output.note_queued(self._clock())
                    self._scheduler.add(record.request)
                    self._records.set_phase(record, DecodePhase.AWAITING_KV)
                case KVPoll.Success:
                    self._admit_received(record, transfer)
                case KVPoll.Failed:
                    self._fail(record, self._transfer_manager.record_failure(transfer))

    def _admit_received(self, record: DecodeRecord, transfer: Transfer) -> None:
        request = record.request
        if num_tokens := request.prefill_length - request.num_computed:
            self._transfer_manager.record_success(transfer, num_tokens)
            # Report prefill's cache hit and not this worker's: prefill computed every token that
            # its own cache lacked.
            request.num_cached_tokens = min(transfer.peer_cached_tokens, request.num_prompt_tokens)
        self._close_transfer(record)
        self._scheduler.admit(request)
        self._records.set_phase(record, DecodePhase.SCHEDULED)

    def _close_transfer(self, record: DecodeRecord) -> None:
        """Ends any transfer of the request. Call this before its pages are freed or read."""
        if transfer := record.transfer:
            record.transfer = None
            self._transfer_manager.close_receiver(
                transfer, lambda: self._kv_cache.quarantine(record.request)
            )

    def _reclaim_pages(self) -> bool:
        """Called by the scheduler before it retracts a stream for lack of pages.

        Revokes the newest reservation for which no KV has been sent. True if that has freed
        pages, or if quarantined pages are about to come back.
        """
        if self._transfer_manager.expects_pages_soon():
            return True
        for record, transfer in reversed(self._open_transfers()):
            has_pages = record.request.phase is Phase.RECEIVING
            if has_pages and transfer.is_revocable and self._may_revoke(record):
                transfer.revoke("decode needs the pages for its streams")
                self._fail(record, self._transfer_manager.record_failure(transfer))
                return True
        return False

    def _may_revoke(self, record: DecodeRecord) -> bool:
        """Whether running streams may take the pages that are reserved for this request's KV.

        They may not if workers have accepted the job's API request before, as in a retry, since the
        job could then lose its pages on every attempt. Nor may they if this request is entitled to
        preempt a stream, because some API request runs at least two more requests here than its own
        does. A stream is then retracted instead.
        """
        accepted_before = record.call.job.accepted_before
        return not (accepted_before or self._scheduler.policy.may_preempt_any(record.request))

    # Running, and the end of a request.

    def _start_queued_requests(self) -> bool:
        """Starts the queued requests whose pages fit. True if there were any."""
        started = self._scheduler.start_queued_requests()
        for request in started:
            record = self._records[request]
            record.output.note_started(self._clock())
            if record.transfer:
                record.transfer.send_destinations(request.table, request.prefill_length)
        return bool(started)

    def _deliver(self, batch: Batch) -> None:
        """Passes on the results of a completed batch."""
        for entry in batch:
            record = self._records[entry.request]
            if entry.needs_prompt_logprobs:
                record.output.collect_prompt_logprobs()
            elif entry.samples and entry.request.awaits_mask:
                # The grammar may end the stream, so the token is sent once the grammar has read it.
                self._records.set_phase(record, DecodePhase.AWAITING_MASK)
            elif entry.samples:
                self._send_tokens(record)

    def _update_masks(self) -> bool:
        """Updates some grammar masks, and sends their streams' tokens. True if there were any."""
        updated = update_masks(self._records.in_phase(DecodePhase.AWAITING_MASK))
        for record in updated:
            self._records.set_phase(record, DecodePhase.SCHEDULED)
            self._send_tokens(record)
        return bool(updated)

    def _send_tokens(self, record: DecodeRecord) -> None:
        record.output.send_tokens()
        if record.request.finish_reason:
            self._remove(record)

    def _hand_back(self) -> bool:
        """Returns to the router the requests that the scheduler has given up. True if any."""
        handed_back, self._scheduler.handed_back_requests = self._scheduler.handed_back_requests, []
        for request, why in handed_back:
            self._fail(self._records[request], HandedBackError(why))
        return bool(handed_back)

    def _fail(self, record: DecodeRecord, error: KvrelayError) -> None:
        """Ends the job here. The type of `error` tells the router whether to try elsewhere."""
        record.call.report(error)
        self._remove(record)

    def _remove(self, record: DecodeRecord) -> None:
        """Frees everything that the request holds, in any phase."""
        self._records.remove(record)
        if record.pending_matcher:
            record.pending_matcher.future.cancel()
        self._close_transfer(record)
        self._scheduler.remove(record.request)
