"""Decides which requests hold pages and what each step computes. It touches no tensor."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from kvrelay.cache.layout import pages_for
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.tiers import TieredCache, TokenPrefix
from kvrelay.engine.scheduler.batch import Batch, ForwardMode, ScheduledRequest, classify
from kvrelay.engine.scheduler.kv_cache_manager import fits, pages_needed, reusable, will_cache
from kvrelay.engine.scheduler.policy import FairSharePolicy, WaitReason
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.engine.scheduler.residency import Residency

# The commonest phase comes first, as each step looks up every running request in these.
_STREAM_PHASES = (Phase.DECODING, Phase.ADMITTED, Phase.REPLAYING)
_COMPUTING_PHASES = (*_STREAM_PHASES, Phase.PREFILLING)


@dataclass
class SchedulerTotals:
    prefill_tokens: int = 0
    hit_tokens: int = 0
    fetched_tokens: Counter[str] = field(default_factory=Counter)  # Of those, by lower tier.
    retractions: int = 0
    handed_back: int = 0


class Scheduler:
    """A request gets all its prompt's pages or none, so nobody holds pages while waiting."""

    def __init__(
        self,
        cache: RadixCache,
        chunk_size: int,
        max_running: int,
        num_stages: int = 1,
        residency: Residency | None = None,
        tiers: TieredCache | None = None,
        settle: Callable[[], None] = lambda: None,
    ) -> None:
        """`settle` waits for a step that runs beside the loop, and may write to freed pages."""
        self.cache = cache
        self.tiers = tiers or TieredCache(cache)
        self._settle = settle
        self.chunk_size = chunk_size
        self.num_stages = num_stages
        self.residency = residency or Residency()
        self._max_running = max_running
        self._turns = count(1)
        self.policy = FairSharePolicy(
            chunk_size, cache.max_tokens // cache.page_size, cache.page_size
        )
        self.waiting = self.policy.waiting
        self._fetcher: Request | None = None  # The tiers fetch for one waiting request at a time.
        self.started: list[Request] = []  # Those that hold pages, oldest first.
        # Requests that it has ended because they need a fresh prefill elsewhere, each with why.
        self.handed_back: list[tuple[Request, str]] = []
        self.totals = SchedulerTotals()

    def add(self, request: Request) -> None:
        self.policy.add(request)
        if not request.remote_prefill:
            self.tiers.look_up(request, reusable(request))

    def start_waiting(self) -> list[Request]:
        """Resumes retracted requests, then starts waiting ones in the policy's order.

        Returns all that were resumed or started.
        """
        self.tiers.advance()
        started: list[Request] = []
        stuck: Request | None = None  # A retracted request for which there is no hot buffer yet.
        for request in self._in_phase(Phase.RETRACTED):
            if not self.residency.reserve(request, prefills_here=False):
                stuck = request
                break
            self.admit(request)
            started.append(request)
        self._fetcher = None
        for request in self.policy.candidates(self._num_held_pages) if self.waiting else ():
            if stuck and not self.policy.outranks(request, stuck):
                break
            if obstacle := self._start_by_preempting(request):
                self.policy.note_blocked(request, obstacle)
            elif request.phase is not Phase.DONE:
                started.append(request)
        return started

    def admit(self, request: Request) -> None:
        """The one door into decoding, whether the KV was received, computed or kept."""
        if request.phase not in (Phase.RECEIVING, Phase.PREFILLING, Phase.RETRACTED):
            raise RuntimeError(f"request {request.id} cannot be admitted: {request.phase.name}")
        self.residency.admit_request_direct(request)
        if request.phase is Phase.RECEIVING:
            request.num_computed = request.prefill_length
        request.num_launched, request.remote_prefill = request.num_computed, False
        self._replay_or_continue(request)
        self._share(request)

    def next_batch(
        self, reclaim: Callable[[], bool] = lambda: False, *, ahead: bool = False
    ) -> Batch:
        """A token for each stream of one stage's share, and one chunk of prefill.

        When pages run out, `reclaim` can spare a stream its retraction: True means that it has
        freed some, or that some are about to come back. Until they do, the stream sits out.
        With `ahead`, a stream may go on from a token that is still being sampled.
        """
        streams = self._in_phase(*_STREAM_PHASES)
        ready = [r for r in streams if r.can_launch(ahead=ahead)]
        ready = [r for r in ready if self._make_room(r, r.num_launched + 1, reclaim)]
        ready = [r for r in ready if r.phase in _STREAM_PHASES]  # A later one may have needed room.
        if self.num_stages > 1:
            ready = self._take_turns(ready, -(-len(streams) // self.num_stages))
        batch, budget = [], self.policy.token_budget()
        for request in ready:
            if request.phase is not Phase.REPLAYING:
                batch.append(self._launch(request, 1))
            elif budget:
                stop = min(
                    len(request.tokens) - 1, self.residency.replay_stop(request.num_computed)
                )
                batch.append(self._launch(request, min(stop - request.num_computed, budget)))
                budget -= batch[-1].stop - batch[-1].start
        for request in self._in_phase(Phase.PREFILLING):
            start = request.num_launched
            stop = min(request.prefill_length, start + budget)
            stop = self.cache.max_step_end(request.table, start, stop)
            if start < stop and self._make_room(request, stop, reclaim):
                batch.append(self._launch(request, stop - start))
                budget -= stop - start
        return [entry for entry in batch if not entry.is_stale]

    def complete(self, batch: Batch, sampled: list[int]) -> Batch:
        """`sampled` has a token for each entry that samples. Returns the entries not yet void."""
        tokens, valid = iter(sampled), []
        for entry in batch:
            request, token = entry.request, next(tokens) if entry.samples else None
            if entry.is_stale:
                continue
            valid.append(entry)
            request.num_computed = entry.stop
            if token is not None:
                request.append(token)
                if request.finish_reason:
                    self.remove(request)
                elif self.cache.aux_groups:  # Its lock on their pages moves on with it.
                    self._share(request)
            elif entry.kind is ForwardMode.REPLAY:
                self._replay_or_continue(request)
            else:
                self.totals.prefill_tokens += entry.stop - entry.start
                self._share(request)
                self._end_prefill_if_complete(request)
        return valid

    def remove(self, request: Request) -> None:
        """Ends a request in any phase. The exact KV that it has stays in the cache."""
        if request in self.started:
            self._give_up_pages(request)
        else:
            self.policy.remove(request)
        request.phase = Phase.DONE

    def prefill_backlog(self) -> int:
        """Tokens that started requests have yet to launch here."""
        return sum(r.prefill_length - r.num_launched for r in self._in_phase(Phase.PREFILLING))

    def missing_tokens(self, request: Request) -> int:
        """Of its prefill, those that no tier is known to have."""
        return request.prefill_length - self.tiers.cached_length(reusable(request))

    def check_storage(self, request: Request) -> bool:
        """If `missing_tokens` counts on storage, asks whether that still has the pages.

        Then wait while `tiers.is_looking_up(request)`.
        """
        prefix, tiers = reusable(request), self.tiers
        if prefix.length_in(tiers.stored) > max(map(prefix.length_in, (self.cache, tiers.host))):
            tiers.look_up(request, prefix)
        return tiers.is_looking_up(request)

    def pages_for_next(self) -> int:
        """What the first waiting request needs, even with the worker to itself."""
        return pages_needed(next(iter(self.waiting)), self.cache.page_size) if self.waiting else 0

    def _num_held_pages(self, request: Request) -> int:
        prefix = reusable(request)
        return self.cache.num_held_pages(prefix.tokens, prefix.cache_salt)

    def _start_by_preempting(self, request: Request) -> WaitReason | None:
        """Like `_start`, but takes slots and pages from groups that have more than their share."""
        while (obstacle := self._start(request)) in (WaitReason.NO_SLOT, WaitReason.NO_PAGES):
            if not (victim := self.policy.choose_preempted(request)):
                break
            self._retract(victim)
        return obstacle

    def _start(self, request: Request) -> WaitReason | None:
        """Starts a waiting request or hands it back. Otherwise returns what it waits for."""
        if obstacle := self._fetch(request):
            return obstacle
        if not self._has_turn(request):
            return WaitReason.NOT_YET
        if len(self.started) >= self._max_running:
            return WaitReason.NO_SLOT
        if not self._can_get_its_kv(request):
            self._hand_back(request, "the prompt is too long to prefill on the device")
            return None
        if not self._reserve(request):
            return WaitReason.NO_PAGES
        self.policy.note_started(request)
        self.started.append(request)
        if request.remote_prefill:
            self._settle()
            request.phase = Phase.RECEIVING
        else:
            request.phase = Phase.PREFILLING
            self._end_prefill_if_complete(request)
        return None

    def _fetch(self, request: Request) -> WaitReason | None:
        """Fetches its prefix from the lower tiers, once all of it would fit. None when done."""
        if request.remote_prefill or not self.tiers.lower:
            return None
        prefix, tiers = reusable(request), self.tiers
        table = self.cache.acquire(prefix.tokens, prefix.cache_salt)
        has_room = fits(self.cache, request, table, self.started)
        self.cache.release(table)
        if not has_room:
            return WaitReason.NO_PAGES
        if tiers.is_looking_up(request):
            return WaitReason.NOT_YET
        if self._fetcher in (None, request):
            self._fetcher = request
            is_done = tiers.fetch(request, prefix)
        else:
            is_done = tiers.cached_length(prefix) == prefix.length_in(self.cache)
        return None if is_done else WaitReason.NOT_YET

    def _has_turn(self, request: Request) -> bool:
        # A prompt that started too early would miss what those ahead of it are about to cache.
        ahead = self._in_phase(Phase.PREFILLING)
        return request.remote_prefill or (
            self.prefill_backlog() < self.policy.token_budget()
            and not any(will_cache(r, request, self.cache.page_size) for r in ahead)
        )

    def _can_get_its_kv(self, request: Request) -> bool:
        return (
            request.remote_prefill
            or self.residency.can_prefill(request)
            or reusable(request).length_in(self.cache) == request.prefill_length
        )

    def _reserve(self, request: Request) -> bool:
        table = self.cache.acquire(reusable(request).tokens, request.cache_salt)
        num_cached = table.num_shared * self.cache.page_size
        prefills_here = not request.remote_prefill and num_cached < request.prefill_length
        if not (
            fits(self.cache, request, table, self.started)
            and self.residency.reserve(request, prefills_here=prefills_here)
            and self.cache.grow(table, pages_needed(request, self.cache.page_size))
            and (
                not request.remote_prefill
                or self.cache.allocate_aux_for_receive(table, request.prefill_length)
            )
        ):
            self.residency.release(request)
            self.cache.release(table)
            return False
        request.table = table
        request.num_computed = request.num_launched = num_cached
        fetched: Counter[str] = Counter()
        if request is self._fetcher:
            fetched, self._fetcher = self.tiers.pop_fetched_tokens(), None
        if request.num_cached_tokens is None:
            request.num_cached_tokens = min(request.num_computed, request.num_prompt_tokens)
            self.totals.hit_tokens += request.num_cached_tokens
            if fetched.total() <= request.num_cached_tokens:
                self.totals.fetched_tokens += fetched
        return True

    def _take_turns(self, ready: list[Request], count: int) -> list[Request]:
        """The `count` streams that have waited longest for a batch, in the order of `ready`."""
        now = next(self._turns)
        for request in sorted(ready, key=lambda request: request.last_turn)[:count]:
            request.last_turn = next(self._turns)
        return [request for request in ready if request.last_turn > now]

    def _make_room(self, request: Request, stop: int, reclaim: Callable[[], bool]) -> bool:
        """For its next entry. The policy picks who gives way, which may be this request."""
        cache, table, reclaimed = self.cache, request.table, False
        num_pages = pages_for(stop, cache.page_size)
        while request.phase in _COMPUTING_PHASES:
            has_pages = num_pages <= len(table.pages) or cache.grow(table, num_pages)
            if has_pages and cache.aux_groups:
                has_pages = cache.allocate_aux_for_step(table, request.num_launched, stop)
            if has_pages and (request.phase not in _STREAM_PHASES or self.residency.grow(request)):
                return True
            if reclaimed or self.tiers.holds_pages():
                break
            if reclaimed := reclaim():
                continue
            if has_pages:
                self._drop_hot_buffer(self.policy.choose_retracted(self._in_phase(*_STREAM_PHASES)))
            else:
                holders = self._in_phase(Phase.PREFILLING, Phase.RETRACTED, *_STREAM_PHASES)
                self._take_pages(self.policy.choose_retracted(holders))
        return False

    def _launch(self, request: Request, num_tokens: int) -> ScheduledRequest:
        kind, start = classify(request), request.num_launched
        request.num_launched += num_tokens
        place = self.residency.place(request, kind)
        if kind is ForwardMode.CONTINUATION:
            request.phase = Phase.DECODING
        needs_prompt_logprobs = kind is ForwardMode.PREFILL and request.needs_prompt_logprobs
        return ScheduledRequest(
            request, kind, start, request.num_launched, request.epoch, place, needs_prompt_logprobs
        )

    def _end_prefill_if_complete(self, request: Request) -> None:
        if request.num_computed < request.prefill_length:
            return
        if request.generation:
            self.admit(request)
        else:
            request.phase = Phase.PREFILLED

    def _replay_or_continue(self, request: Request) -> None:
        is_behind = request.num_computed < len(request.tokens) - 1
        request.phase = Phase.REPLAYING if is_behind else Phase.ADMITTED

    def _drop_hot_buffer(self, request: Request) -> None:
        self.residency.release(request)
        request.epoch += 1
        request.phase = Phase.RETRACTED
        self.totals.retractions += 1

    def _take_pages(self, request: Request) -> None:
        """Retracts the request, or hands it back if it cannot resume on this worker."""
        if self.residency.uses_host:
            self._hand_back(request, "the host pool is full")
            return
        if not request.generation:  # Its pages may be on their way to decode.
            self._hand_back(request, "the pool of its window or states is full")
            return
        self._retract(request)

    def _retract(self, request: Request) -> None:
        """The request waits again. When it resumes, it recomputes what was evicted meanwhile."""
        self._give_up_pages(request)
        request.phase = Phase.WAITING
        self.policy.add_retracted(request)
        self.totals.retractions += 1

    def _hand_back(self, request: Request, why: str) -> None:
        self.remove(request)
        self.handed_back.append((request, why))
        self.totals.handed_back += 1

    def _give_up_pages(self, request: Request) -> None:
        self._share(request)
        self._write_down(request, request.table.num_shared)
        self.cache.release(request.table)
        self.residency.release(request)
        self.started.remove(request)
        self.policy.remove(request)
        request.num_computed = request.num_launched = 0
        request.epoch += 1

    def _share(self, request: Request) -> None:
        """KV past a lossy request's prefill never enters the cache."""
        table, exact = request.table, min(request.num_computed, request.prefill_length)
        if exact // self.cache.page_size > (before := table.num_shared):
            self.cache.insert(table, request.tokens[:exact])
            for mark in {mark for mark in table.resume_points if before < mark <= table.num_shared}:
                self._write_down(request, mark)

    def _write_down(self, request: Request, num_pages: int) -> None:
        tokens = request.tokens[: num_pages * self.cache.page_size]
        self.tiers.offload(TokenPrefix(tokens, request.cache_salt))

    def _in_phase(self, *phases: Phase) -> list[Request]:
        return [request for request in self.started if request.phase in phases]
