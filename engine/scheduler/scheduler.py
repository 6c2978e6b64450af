"""The scheduler: which requests run, and which of their tokens each step computes.

A *stream* is a request that has been *admitted* to decoding, because its prefill is done. The
worker's *role* is its prefill or decode loop. *HiSparse* keeps KV in host memory, and gives each
stream a *hot buffer* on the device. If its sparse attention is lossy, a resumed stream *replays*
its earlier outputs: it recomputes their KV with the same sparse attention.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from kvrelay.engine.scheduler.batch import (
    SAMPLING_MODES,
    Batch,
    ForwardMode,
    ScheduledRequest,
    classify,
)
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager, Shortage
from kvrelay.engine.scheduler.masks import matcher_of, update_masks_in_batches
from kvrelay.engine.scheduler.output_builder import SchedulerOutputBuilder
from kvrelay.engine.scheduler.outputs import ModelRunnerOutput, SchedulerOutput
from kvrelay.engine.scheduler.policy.fair_share import FairSharePolicy, WaitReason
from kvrelay.engine.scheduler.policy.pacer import ChunkBudget, Pacer
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.engine.scheduler.step_timer import StepTimer
from kvrelay.engine.speculation.speculator import Speculator

# A *stream* is a request in one of these phases: it has been admitted to decoding. The commonest
# phase comes first, because each step looks up every running request in this tuple.
_STREAM_PHASES = (Phase.DECODING, Phase.ADMITTED, Phase.REPLAYING)
_COMPUTING_PHASES = (*_STREAM_PHASES, Phase.PREFILLING)
# Looking a member up on its enum is slow enough to matter once per stream and step.
_REPLAYING, _DECODE = Phase.REPLAYING, ForwardMode.DECODE


@dataclass
class SchedulerTotals:
    """Counts since the worker started, for its metrics."""

    prefill_tokens: int = 0  # Tokens that this worker prefilled.
    hit_tokens: int = 0  # Prompt tokens that were found in any tier of the cache.
    # The hit tokens that were fetched from a lower tier, by tier.
    fetched_tokens: Counter[str] = field(default_factory=Counter)
    retractions: int = 0
    handed_back: int = 0
    draft_tokens: int = 0  # Draft tokens that steps have verified.
    accepted_tokens: int = 0  # The draft tokens that were right, each of which saved a step.


class Scheduler:
    """Moves requests through their phases, and forms the batch of each step.

    The worker's role calls `add`, `start_queued_requests`, `admit` and `remove`. The `Engine` calls
    `schedule` and `update_from_output`.

    A request starts only when all of its prompt's pages fit, so no request holds pages while it
    waits for more. When a running request cannot grow, some request is *retracted*: it gives up its
    pages, waits again, and later recomputes whatever the cache has lost. A request that could not
    resume on this worker is *handed back* instead: it ends here, and the router sends it again.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        pacer: Pacer,
        max_running: int,
        num_stages: int = 1,
        speculator: Speculator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`num_stages` counts the pipeline stages, each of which can work on its own step.

        With a `speculator`, each step must complete before the next one is scheduled.
        """
        self.speculator = speculator
        self.kv_cache = kv_cache
        self.pacer = pacer
        self.clock = clock
        self._timer = StepTimer(pacer, clock)
        self.num_stages = num_stages
        self._uses_hisparse = kv_cache.residency.cache_is_on_host
        self._max_running = max_running
        self._turns = count(1)
        max_pages = kv_cache.cache.max_tokens // kv_cache.page_size
        self.policy = FairSharePolicy[Request](pacer, max_pages, kv_cache.page_size, clock)
        self.waiting = self.policy.waiting
        self.started: list[Request] = []  # The requests that hold pages, oldest first.
        self.in_flight: deque[Batch] = deque()  # Steps that have not completed, oldest first.
        self._output_builder = SchedulerOutputBuilder(kv_cache, max_running)
        # Requests that were handed back, each with the reason. The role reports and clears them.
        self.handed_back_requests: list[tuple[Request, str]] = []
        self.totals = SchedulerTotals()

    def expect(self, request: Request) -> None:
        """Lets the policy rank a request that will be queued later. `remove` undoes this."""
        if not request.remote_prefill:
            num_missing = self.kv_cache.num_missing_tokens(request)
            request.expected_hit = request.prefill_length - num_missing
        self.policy.ranking.add(request)

    def add(self, request: Request) -> None:
        """Queues a new request."""
        self.expect(request)
        self.policy.add(request)
        if not request.remote_prefill:
            self.kv_cache.start_storage_lookup(request)

    def start_queued_requests(self) -> list[Request]:
        """Resumes requests that lost their hot buffer, then starts waiting ones while they fit.

        Returns all that were resumed or started.
        """
        kv_cache = self.kv_cache
        kv_cache.poll_tier_copies()
        started: list[Request] = []
        blocked: Request | None = None  # A retracted request for which there is no hot buffer yet.
        for request in self._in_phase(Phase.RETRACTED):
            if not kv_cache.residency.reserve(request, prefills_here=False):
                blocked = request
                break
            self.admit(request)
            started.append(request)
        if not self.waiting:
            return started
        kv_cache.reset_fetch_turn()
        for request in self.policy.candidates(kv_cache.num_held_prefix_pages):
            if blocked and not self.policy.may_preempt(request, blocked):
                break
            if reason := self._start_by_preempting(request):
                self.policy.note_blocked(request, reason)
            elif request.phase is not Phase.DONE:
                started.append(request)
        return started

    def admit(self, request: Request) -> None:
        """Lets a request decode, once the KV of its prefill is in its pages.

        This is the only way into decoding, whether the KV was received from a prefill worker,
        computed here, or kept through a retraction. So no path can forget to notify HiSparse.
        """
        if request.phase not in (Phase.RECEIVING, Phase.PREFILLING, Phase.RETRACTED):
            raise RuntimeError(f"request {request.id} cannot be admitted: {request.phase.name}")
        self.kv_cache.residency.admit_request_direct(request)
        if request.phase is Phase.RECEIVING:
            request.num_computed = request.prefill_length
        request.num_launched, request.remote_prefill = request.num_computed, False
        self._replay_or_continue(request)
        self.kv_cache.cache_computed(request)

    def schedule(
        self, reclaim: Callable[[], bool] = lambda: False, *, ahead: bool = False
    ) -> SchedulerOutput | None:
        """Plans the next step, which the caller must launch. None if there is nothing to compute.

        When pages run out, `reclaim` is called before any request is retracted. It returns True if
        it has freed pages, or if some are about to come back. A stream that still lacks a page then
        skips this step. With `ahead`, a stream may go on from a token that is still being sampled.
        """
        batch, budget = self._next_batch(reclaim, ahead=ahead)
        if not batch:
            self._timer.note_no_step()
            return None
        self._timer.note_launch()
        if self.speculator:
            self._add_drafts(batch, self.speculator, budget)
        self.in_flight.append(batch)
        return self._output_builder.build(batch)

    def pop_finished_slots(self) -> list[int]:
        """The finished requests' slots that no step has named. The runner must `release` them."""
        return self._output_builder.pop_finished_slots()

    def update_from_output(self, output: ModelRunnerOutput) -> Batch:
        """Applies the results of the oldest step in flight.

        Returns the step's batch, without the requests that ended or were retracted while it ran.
        """
        batch, completed = self.in_flight.popleft(), []
        self._timer.note_completion(batch)
        for index, logprobs in output.logprobs.items():
            if not batch[index].is_stale:
                batch[index].request.new_logprobs = logprobs
        for index, logprobs in output.prompt_logprobs.items():
            if not batch[index].is_stale:
                batch[index].request.prompt_logprobs += logprobs
                batch[index].request.num_prompt_logprobs += len(logprobs)
        has_aux_groups = bool(self.kv_cache.cache.aux_groups)
        need_masks_now = []  # Their next step is already launched, and needs their masks.
        for scheduled, token_ids in zip(batch, output.sampled_token_ids, strict=True):
            request = scheduled.request
            if scheduled.epoch != request.epoch:  # `is_stale`, without the cost of a call.
                continue
            completed.append(scheduled)
            request.num_computed = scheduled.stop
            if scheduled.samples:
                if request.draft:
                    self._drop_rejected_tokens(scheduled, num_accepted=len(token_ids) - 1)
                for token in token_ids:
                    request.append_output(token)
                    if request.finish_reason:
                        self.remove(request)
                        break
                if request.awaits_mask:
                    if request.num_launched > request.num_computed:
                        need_masks_now.append(request)
                    elif scheduled.mode is ForwardMode.VERIFY and matcher_of(request).has_ended:
                        request.finish_mask_update()  # The runner gave the grammar the last token.
                        self.remove(request)
                if has_aux_groups and not request.finish_reason:
                    # This also unlocks the window and state pages that the stream has left behind.
                    self.kv_cache.cache_computed(request)
            elif scheduled.mode is ForwardMode.REPLAY:
                self._replay_or_continue(request)
            else:
                self.totals.prefill_tokens += scheduled.stop - scheduled.start
                self.kv_cache.cache_computed(request)
                self._end_prefill_if_complete(request)
        if need_masks_now:
            self._update_masks(need_masks_now)
        if self.speculator:
            rows = [scheduled.stop - scheduled.start for scheduled in batch if scheduled.samples]
            has_prefill = len(rows) < len(batch)
            self.speculator.record(len(rows), sum(rows) - len(rows), has_prefill=has_prefill)
        return completed

    def _drop_rejected_tokens(self, scheduled: ScheduledRequest, num_accepted: int) -> None:
        """Ends a verification. KV after `num_computed` is never cached, and gets overwritten."""
        request = scheduled.request
        self.totals.draft_tokens += len(request.draft)
        self.totals.accepted_tokens += num_accepted
        request.draft = []
        request.num_computed = request.num_launched = scheduled.start + 1 + num_accepted
        self.kv_cache.free_draft_pages(request)

    def _update_masks(self, requests: list[Request]) -> None:
        for batch in update_masks_in_batches(requests):
            for request in batch:
                if request.finish_reason:
                    self.remove(request)

    def remove(self, request: Request) -> None:
        """Ends a request in any phase. The exact KV that it has computed stays in the cache."""
        if request in self.started:
            self._free(request)
        else:
            self.policy.remove(request)
        request.phase = Phase.DONE
        if not self.started:
            self.pacer.set_streams(0, 0)
            self._timer.note_no_step()

    def num_pages_for_first_waiting(self) -> int:
        """The pages that the first waiting request needs to start, or 0 if no request waits."""
        return self.kv_cache.num_pages_at_start(next(iter(self.waiting))) if self.waiting else 0

    # Starting a waiting request.

    def _start_by_preempting(self, request: Request) -> WaitReason | None:
        """Like `_start`, but retracts requests of groups that run more than their share."""
        while (reason := self._start(request)) in (WaitReason.NO_SLOT, WaitReason.NO_PAGES):
            if not (victim := self.policy.choose_preempted(request)):
                break
            self._retract(victim)
        return reason

    def _start(self, request: Request) -> WaitReason | None:
        """Tries to start a waiting request, and returns why it must wait, if it must.

        None means that the request has started, or has been handed back.
        """
        kv_cache = self.kv_cache
        if reason := kv_cache.fetch_prefix(request, self.started):
            return reason
        prefills_ahead = self.policy.ahead_of(request, self._in_phase(Phase.PREFILLING))
        if not request.remote_prefill and self._must_wait_for(prefills_ahead, request):
            return WaitReason.NOT_YET
        if len(self.started) >= self._max_running or not self._keeps_gaps(request, prefills_ahead):
            return WaitReason.NO_SLOT
        if not (
            request.remote_prefill
            or kv_cache.prefill_fits_device(request)
            or kv_cache.is_fully_cached(request)
        ):
            self._hand_back(request, "the prompt is too long to prefill on the device")
            return None
        if not (hit := kv_cache.allocate(request, self.started)):
            return WaitReason.NO_PAGES
        request.num_computed = request.num_launched = hit.num_tokens
        if request.num_cached_tokens is None:  # Hits after a retraction are not counted.
            request.num_cached_tokens = min(hit.num_tokens, request.num_prompt_tokens)
            self.totals.hit_tokens += request.num_cached_tokens
            if hit.fetched_tokens.total() <= request.num_cached_tokens:
                self.totals.fetched_tokens += hit.fetched_tokens
        self.policy.note_started(request)
        self.started.append(request)
        if request.remote_prefill:
            request.phase = Phase.RECEIVING
            self.policy.note_prompt_finished(request)
        else:
            request.phase = Phase.PREFILLING
            self._end_prefill_if_complete(request)
        return None

    def _must_wait_for(self, prefills_ahead: list[Request], request: Request) -> bool:
        """Whether `prefills_ahead` fill the next step, or are about to cache the request's prefix.

        A request that started too early would miss the pages that earlier ones will cache.
        """
        if not prefills_ahead:
            return False
        budget = self.pacer.chunk_budget()
        for earlier in prefills_ahead:
            start, stop = earlier.prompt_left
            if budget.max_stop(start) <= stop:
                return True
            budget.spend(start, stop)
        return any(self.kv_cache.will_cache_prefix_of(each, request) for each in prefills_ahead)

    def _keeps_gaps(self, request: Request, prefills_ahead: list[Request]) -> bool:
        """Whether the streams would stay within --itl-target once the request is one of them."""
        if not request.sampling_params:
            return True
        streams = [*self._in_phase(*_STREAM_PHASES, Phase.RECEIVING), *prefills_ahead, request]
        return self.pacer.has_room_for(
            len(streams),
            sum([len(stream.tokens) for stream in streams]),
            is_late=self.policy.ranking.urgency(request).is_postponed,
        )

    # Planning a step.

    def _next_batch(
        self, reclaim: Callable[[], bool], *, ahead: bool
    ) -> tuple[Batch, ChunkBudget | None]:
        """One token of each stream that is ready, then chunks of the most urgent prompts.

        Also returns what is left of the budget for chunks, if the step could have any.
        """
        batch: Batch = []
        budget: ChunkBudget | None = None
        streams = self._ready_streams(reclaim, ahead=ahead)
        # A stream that sits out this step, as for its grammar's mask, waits for the step too.
        paced = streams or self._in_phase(*_STREAM_PHASES)
        self.pacer.set_streams(len(paced), sum([request.num_launched for request in paced]))
        for request in streams:
            start = request.num_launched
            if request.phase is not _REPLAYING:
                batch.append(self._schedule_tokens(request, start + 1))
                continue
            budget = budget or self.pacer.chunk_budget()
            replay_stop = self.kv_cache.residency.replay_stop(start)
            # A replay leaves the last token to the step that samples.
            if start < (stop := min(len(request.tokens) - 1, replay_stop, budget.max_stop(start))):
                batch.append(self._schedule_tokens(request, stop))
                budget.spend(start, stop)
        if not (prefilling := self._in_phase(Phase.PREFILLING)):
            return batch, budget
        budget = budget or self.pacer.chunk_budget()
        for request in self.policy.by_urgency(prefilling):
            start = request.num_launched
            stop = min(request.prefill_length, budget.max_stop(start))
            stop = self.kv_cache.max_chunk_stop(request, stop)
            if start < stop and self._make_room(request, stop, reclaim):
                batch.append(self._schedule_tokens(request, stop))
                budget.spend(start, stop)
        # Making room for a prefill may have retracted a request that is already in the batch.
        return [scheduled for scheduled in batch if not scheduled.is_stale], budget

    def _add_drafts(self, batch: Batch, speculator: Speculator, budget: ChunkBudget | None) -> None:
        """Turns some of the batch's decodes into verifications.

        Drafts come last and take only the pages that are left, so they never cause a retraction.
        They also take only the time that chunks have left in `budget`.
        """
        decodes = [
            scheduled
            for scheduled in batch
            if scheduled.mode is _DECODE
            and not (scheduled.request.matcher and scheduled.request.matcher.is_slow)
        ]
        num_streams = sum([scheduled.samples for scheduled in batch])
        drafts = speculator.plan([scheduled.request for scheduled in decodes], num_streams)
        if not any(drafts):
            return
        budget = budget or self.pacer.chunk_budget()
        budget.num_tokens = sum(map(len, drafts))  # The chunk size does not limit drafts.
        for scheduled, draft in zip(decodes, drafts, strict=True):
            start = scheduled.stop
            if length := min(len(draft), budget.max_stop(start) - start):
                request = scheduled.request
                budget.spend(start, start + length)
                request.draft = draft[: self.kv_cache.grow_for_draft(request, length)]
                scheduled.mode = classify(request)
                scheduled.stop = request.num_launched = scheduled.stop + len(request.draft)
        # CUDA's decode kernel takes the leading requests that have one row. Prefills stay last.
        batch.sort(key=lambda scheduled: (not scheduled.samples, bool(scheduled.request.draft)))

    def _ready_streams(self, reclaim: Callable[[], bool], *, ahead: bool) -> list[Request]:
        """The streams that take part in the next step. Each has room for one more token."""
        streams = self._in_phase(*_STREAM_PHASES)
        ready = [request for request in streams if request.can_launch(ahead=ahead)]
        if growing := self.kv_cache.streams_to_grow(ready):
            stuck = {r for r in growing if not self._make_room(r, r.num_launched + 1, reclaim)}
            # Making room for one stream may have retracted any other.
            ready = [r for r in ready if r.phase in _STREAM_PHASES and r not in stuck]
        if self.num_stages > 1:  # Split the streams evenly over the steps in the pipeline.
            ready = self._take_turns(ready, -(-len(streams) // self.num_stages))
        return ready

    def _take_turns(self, ready: list[Request], num_streams: int) -> list[Request]:
        """The `num_streams` streams that have waited longest for a step, in `ready`'s order."""
        now = next(self._turns)
        for request in sorted(ready, key=lambda request: request.last_turn)[:num_streams]:
            request.last_turn = next(self._turns)
        return [request for request in ready if request.last_turn > now]

    def _make_room(self, request: Request, stop: int, reclaim: Callable[[], bool]) -> bool:
        """Gets the pages to compute a request up to token `stop`, retracting requests if need be.

        Returns False if the request must skip this step, or has itself been retracted.
        """
        reclaimed = False
        while request.phase in _COMPUTING_PHASES:
            if not (shortage := self.kv_cache.grow(request, stop)):
                return True
            if reclaimed or self.kv_cache.pages_return_soon():
                break
            if reclaimed := reclaim():
                continue
            if shortage is Shortage.HOT_BUFFER:
                self._drop_hot_buffer(self.policy.choose_retracted(self._in_phase(*_STREAM_PHASES)))
            else:
                holders = self._in_phase(Phase.RETRACTED, *_COMPUTING_PHASES)
                self._take_pages(self.policy.choose_retracted(holders))
        return False

    def _schedule_tokens(self, request: Request, stop: int) -> ScheduledRequest:
        """Records that the next step computes the request's tokens up to `stop`."""
        mode, start = classify(request), request.num_launched
        request.num_launched = stop
        if mode is _DECODE and not self._uses_hisparse:  # Nearly every call, so it is kept short.
            return ScheduledRequest(request, mode, start, stop, True, request.epoch)
        if mode is ForwardMode.CONTINUATION:
            request.phase = Phase.DECODING
        return ScheduledRequest(
            request,
            mode,
            start,
            stop,
            mode in SAMPLING_MODES,
            request.epoch,
            self.kv_cache.residency.pages_for_step(request, mode),
            mode is ForwardMode.PREFILL and request.needs_prompt_logprobs,
        )

    # Changes of phase.

    def _end_prefill_if_complete(self, request: Request) -> None:
        if request.num_computed < request.prefill_length:
            return
        self.policy.note_prompt_finished(request)
        if request.sampling_params:
            self.admit(request)
        else:
            request.phase = Phase.PREFILLED

    def _replay_or_continue(self, request: Request) -> None:
        has_outputs_without_kv = request.num_computed < len(request.tokens) - 1
        request.phase = Phase.REPLAYING if has_outputs_without_kv else Phase.ADMITTED

    def _drop_hot_buffer(self, request: Request) -> None:
        """Retracts a stream under HiSparse. It keeps its KV in the host pool."""
        self.kv_cache.residency.release(request)
        self._end_epoch(request)
        request.phase = Phase.RETRACTED
        self.totals.retractions += 1

    def _take_pages(self, request: Request) -> None:
        """Retracts the request, or hands it back if it could not resume on this worker."""
        if self.kv_cache.residency.cache_is_on_host:
            self._hand_back(request, "the host pool is full")
        elif not request.sampling_params:  # A prefill worker may already be sending the pages.
            self._hand_back(request, "the pool of its window or states is full")
        else:
            self._retract(request)

    def _retract(self, request: Request) -> None:
        self._free(request)
        request.phase = Phase.WAITING
        self.expect(request)
        self.policy.add_retracted(request)
        self.totals.retractions += 1

    def _hand_back(self, request: Request, reason: str) -> None:
        self.remove(request)
        self.handed_back_requests.append((request, reason))
        self.totals.handed_back += 1

    def _free(self, request: Request) -> None:
        """Stops a started request, and takes back its pages."""
        self.kv_cache.free(request)
        self.started.remove(request)
        self.policy.remove(request)
        request.num_computed = request.num_launched = 0
        self._end_epoch(request)

    def _end_epoch(self, request: Request) -> None:
        """Makes the request's part of every step in flight stale, and has the runner forget it."""
        request.epoch += 1
        request.draft = []
        if self.speculator:
            self.speculator.release(request)
        self._output_builder.free_slot(request)

    def _in_phase(self, *phases: Phase) -> list[Request]:
        return [request for request in self.started if request.phase in phases]
