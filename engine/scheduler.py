"""Decides which requests hold pages and what each step computes. It touches no tensor."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from kvrelay.cache.base import BasePrefixCache
from kvrelay.cache.layout import pages_for
from kvrelay.engine.batch import Batch, Entry, Kind, classify
from kvrelay.engine.request import Phase, Request
from kvrelay.engine.residency import Residency

# A new request must leave each stream this much room to grow, or it would be retracted at once.
HEADROOM_TOKENS = 32
_STREAM_PHASES = (Phase.REPLAYING, Phase.ADMITTED, Phase.DECODING)


@dataclass
class Totals:
    prefill_tokens: int = 0
    hit_tokens: int = 0
    retractions: int = 0
    handed_back: int = 0


class Scheduler:
    """A request gets all its prompt's pages or none, so nobody holds pages while waiting."""

    def __init__(
        self,
        cache: BasePrefixCache,
        chunk_size: int,
        max_running: int,
        num_stages: int = 1,
        residency: Residency | None = None,
    ) -> None:
        self.cache = cache
        self.chunk_size = chunk_size
        self.num_stages = num_stages
        self.residency = residency or Residency()
        self._max_running = max_running
        self._turns = count(1)
        self.waiting: deque[Request] = deque()
        self.started: list[Request] = []  # Those that hold pages, oldest first.
        # Requests that it has ended because they need a fresh prefill elsewhere, each with why.
        self.handed_back: list[tuple[Request, str]] = []
        self.totals = Totals()

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def start_waiting(self) -> list[Request]:
        """Resumes and starts requests, in order, until one does not fit. Returns those."""
        started: list[Request] = []
        for request in self._in_phase(Phase.RETRACTED):
            if not self.residency.reserve(request, prefills_here=False):
                return started
            self.admit(request)
            started.append(request)
        while self.waiting and self._has_turn(request := self.waiting[0]):
            if not self._can_get_its_kv(request):
                self._hand_back(request, "the prompt is too long to prefill on the device")
                continue
            if not self._reserve(request):
                break
            self.started.append(self.waiting.popleft())
            started.append(request)
            if request.remote_prefill:
                request.phase = Phase.RECEIVING
            else:
                request.phase = Phase.PREFILLING
                self._end_prefill_if_complete(request)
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

    def next_batch(self, reclaim: Callable[[], bool] = lambda: False) -> Batch:
        """A token for each stream of one stage's share, and one chunk of prefill.

        When pages run out, `reclaim` can spare a stream its retraction: True means that it has
        freed some, or that some are about to come back. Until they do, the stream sits out.
        """
        streams = self._in_phase(*_STREAM_PHASES)
        ready = [r for r in streams if r.num_launched == r.num_computed]
        ready = [r for r in ready if self._make_room(r, reclaim)]
        ready = [r for r in ready if r.phase in _STREAM_PHASES]  # A later one may have needed room.
        now, share = next(self._turns), -(-len(streams) // self.num_stages)
        for request in sorted(ready, key=lambda request: request.last_turn)[:share]:
            request.last_turn = next(self._turns)
        batch, budget = [], self.chunk_size
        for request in (request for request in ready if request.last_turn > now):
            if request.phase is not Phase.REPLAYING:
                batch.append(self._launch(request, 1))
            elif budget:
                stop = min(
                    len(request.tokens) - 1, self.residency.replay_stop(request.num_computed)
                )
                batch.append(self._launch(request, min(stop - request.num_computed, budget)))
                budget -= batch[-1].stop - batch[-1].start
        for request in self._in_phase(Phase.PREFILLING):
            if num_tokens := min(request.prefill_length - request.num_launched, budget):
                batch.append(self._launch(request, num_tokens))
                budget -= num_tokens
        return batch

    def complete(self, batch: Batch, sampled: list[int]) -> Batch:
        """`sampled` has a token for each entry that samples. Returns the entries not yet void."""
        tokens, valid = iter(sampled), []
        for entry in batch:
            request, token = entry.request, next(tokens) if entry.samples else None
            if entry.is_void:
                continue
            valid.append(entry)
            request.num_computed = entry.stop
            if token is not None:
                request.phase = Phase.DECODING
                request.append(token)
                if request.finish_reason:
                    self.remove(request)
            elif entry.kind is Kind.REPLAY:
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
        elif request in self.waiting:
            self.waiting.remove(request)
        request.phase = Phase.DONE

    def prefill_backlog(self) -> int:
        """Tokens that started requests have yet to launch here."""
        return sum(r.prefill_length - r.num_launched for r in self._in_phase(Phase.PREFILLING))

    def missing_tokens(self, request: Request) -> int:
        """Of its prefill, those that the cache lacks."""
        cached = self.cache.cached_length(_reusable(request), request.cache_salt)
        return request.prefill_length - cached

    def pages_for_next(self) -> int:
        """What the first waiting request needs, even with the worker to itself."""
        return self._pages_needed(self.waiting[0]) if self.waiting else 0

    def _pages_needed(self, request: Request) -> int:
        num_tokens = len(request.tokens) if request.generation else request.prefill_length
        return pages_for(num_tokens, self.cache.page_size)

    def _has_turn(self, request: Request) -> bool:
        if len(self.started) >= self._max_running:
            return False
        # A prompt that started too early would miss what those ahead of it are about to cache.
        return request.remote_prefill or (
            self.prefill_backlog() < self.chunk_size
            and not any(self._will_cache(r, request) for r in self._in_phase(Phase.PREFILLING))
        )

    def _will_cache(self, ahead: Request, request: Request) -> bool:
        """Whether the next page that `ahead` completes is one of `request`'s too."""
        stop = (ahead.table.num_shared + 1) * self.cache.page_size
        return (
            stop <= min(ahead.prefill_length, request.prefill_length)
            and ahead.cache_salt == request.cache_salt
            and ahead.tokens[:stop] == request.tokens[:stop]
        )

    def _can_get_its_kv(self, request: Request) -> bool:
        return (
            request.remote_prefill
            or self.residency.can_prefill(request)
            or not self.missing_tokens(request)
        )

    def _reserve(self, request: Request) -> bool:
        table = self.cache.acquire(_reusable(request), request.cache_salt)
        num_cached = table.num_shared * self.cache.page_size
        prefills_here = not request.remote_prefill and num_cached < request.prefill_length
        headroom = sum(map(self._headroom_pages, self.started))
        if not (
            self.residency.reserve(request, prefills_here=prefills_here)
            and self.cache.grow(table, self._pages_needed(request), headroom)
        ):
            self.residency.release(request)
            self.cache.release(table)
            return False
        request.table = table
        request.num_computed = request.num_launched = num_cached
        if request.num_cached_tokens is None:
            request.num_cached_tokens = min(request.num_computed, request.num_prompt_tokens)
            self.totals.hit_tokens += request.num_cached_tokens
        return True

    def _headroom_pages(self, request: Request) -> int:
        reach = len(request.tokens) - 1 + min(request.num_tokens_left, HEADROOM_TOKENS)
        return pages_for(reach, self.cache.page_size) - len(request.table.pages)

    def _make_room(self, request: Request, reclaim: Callable[[], bool]) -> bool:
        """For a stream's newest token. The youngest request gives way, which may be this one."""
        reclaimed = False
        while request.phase in _STREAM_PHASES:
            num_pages = self._pages_needed(request)
            has_pages = num_pages <= len(request.table.pages)
            has_pages = has_pages or self.cache.grow(request.table, num_pages)
            if has_pages and self.residency.grow(request):
                return True
            if reclaimed:
                break
            if reclaimed := reclaim():
                continue
            if has_pages:
                self._drop_hot_buffer(self._in_phase(*_STREAM_PHASES)[-1])
            else:
                self._take_pages(
                    self._in_phase(Phase.PREFILLING, Phase.RETRACTED, *_STREAM_PHASES)[-1]
                )
        return False

    def _launch(self, request: Request, num_tokens: int) -> Entry:
        kind, start = classify(request), request.num_launched
        request.num_launched += num_tokens
        place = self.residency.place(request, kind)
        scores = kind is Kind.PREFILL and request.scores_prompt
        return Entry(request, kind, start, request.num_launched, request.epoch, place, scores)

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
        """It resumes ahead of every waiting request, and recomputes what was evicted."""
        if self.residency.uses_host:
            self._hand_back(request, "the host pool is full")
            return
        self._give_up_pages(request)
        request.phase = Phase.WAITING
        self.waiting.appendleft(request)
        self.totals.retractions += 1

    def _hand_back(self, request: Request, why: str) -> None:
        self.remove(request)
        self.handed_back.append((request, why))
        self.totals.handed_back += 1

    def _give_up_pages(self, request: Request) -> None:
        self._share(request)
        self.cache.release(request.table)
        self.residency.release(request)
        self.started.remove(request)
        request.num_computed = request.num_launched = 0
        request.epoch += 1

    def _share(self, request: Request) -> None:
        """KV past a lossy request's prefill never enters the cache."""
        exact = min(request.num_computed, request.prefill_length)
        self.cache.share(request.table, request.tokens[:exact])

    def _in_phase(self, *phases: Phase) -> list[Request]:
        return [request for request in self.started if request.phase in phases]


def _reusable(request: Request) -> list[int]:
    """The tokens whose KV may come from a cache."""
    return [] if request.scores_prompt else request.tokens[: request.prefill_length]
