"""Decides which requests hold pages and what each step computes. It touches no tensor."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.cache.base import BasePrefixCache
from kvrelay.cache.layout import pages_for
from kvrelay.engine.batch import Batch, Entry
from kvrelay.engine.request import Phase, Request

# A new request must leave each stream this much room to grow, or it would be retracted at once.
HEADROOM_TOKENS = 32


@dataclass
class Totals:
    prefill_tokens: int = 0
    hit_tokens: int = 0
    retractions: int = 0


class Scheduler:
    """A request gets all its prompt's pages or none, so nobody holds pages while waiting."""

    def __init__(self, cache: BasePrefixCache, chunk_size: int, max_running: int) -> None:
        self.cache = cache
        self.chunk_size = chunk_size
        self._max_running = max_running
        self.waiting: deque[Request] = deque()
        self.started: list[Request] = []  # Those that hold pages, oldest first.
        self.totals = Totals()

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def start_waiting(self) -> list[Request]:
        """Gives pages to waiting requests, in order, until one does not fit. Returns those."""
        started = []
        while self.waiting and self._has_turn(self.waiting[0]) and self._reserve(self.waiting[0]):
            request = self.waiting.popleft()
            self.started.append(request)
            started.append(request)
            if request.remote_prefill:
                request.phase = Phase.RECEIVING
            else:
                request.phase = Phase.PREFILLING
                self._end_prefill_if_complete(request)
        return started

    def admit(self, request: Request) -> None:
        """The one door into decoding, whether the KV was received, computed or recomputed."""
        if request.phase not in (Phase.RECEIVING, Phase.PREFILLING):
            raise RuntimeError(f"request {request.id} cannot be admitted: {request.phase.name}")
        request.num_computed = request.prefill_length
        request.remote_prefill = False
        request.phase = Phase.ADMITTED
        self._share(request)

    def next_batch(self, reclaim: Callable[[], bool] = lambda: False) -> Batch:
        """A token for each stream, and one chunk of prefill.

        When pages run out, `reclaim` can spare a stream its retraction: True means that it has
        freed some, or that some are about to come back. Until they do, the stream sits out.
        """
        for request in self._streams():
            # Its own retraction, here or in an earlier round, also ends the wait.
            while request.phase is not Phase.WAITING and not self._grow(request) and not reclaim():
                self._retract(self._in_phase(Phase.PREFILLING, *_STREAM_PHASES)[-1])
        batch = [Entry.next_of(request, 1) for request in self._streams() if self._grow(request)]
        budget = self.chunk_size
        for request in self._in_phase(Phase.PREFILLING):
            if num_tokens := min(request.prefill_length - request.num_computed, budget):
                batch.append(Entry.next_of(request, num_tokens))
                budget -= num_tokens
        return batch

    def complete(self, batch: Batch, sampled: list[int]) -> None:
        """Records a step. `sampled` has a token for each entry that samples."""
        tokens = iter(sampled)
        for entry in batch:
            request = entry.request
            request.num_computed = entry.stop
            if entry.samples:
                request.phase = Phase.DECODING
                request.append(next(tokens))
                if request.finish_reason:
                    self.remove(request)
            else:
                self.totals.prefill_tokens += entry.stop - entry.start
                self._share(request)
                self._end_prefill_if_complete(request)

    def remove(self, request: Request) -> None:
        """Ends a request in any phase. The KV that it has stays in the cache."""
        if request in self.started:
            self._give_up_pages(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.phase = Phase.DONE

    def prefill_backlog(self) -> int:
        """Tokens that started requests have yet to compute here."""
        return sum(r.prefill_length - r.num_computed for r in self._in_phase(Phase.PREFILLING))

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

    def _reserve(self, request: Request) -> bool:
        table = self.cache.acquire(request.tokens[: request.prefill_length], request.cache_salt)
        headroom = sum(map(self._headroom_pages, self.started))
        if not self.cache.grow(table, self._pages_needed(request), headroom):
            self.cache.release(table)
            return False
        request.table = table
        request.num_computed = table.num_shared * self.cache.page_size
        if request.num_cached_tokens is None:
            request.num_cached_tokens = min(request.num_computed, request.num_prompt_tokens)
            self.totals.hit_tokens += request.num_cached_tokens
        return True

    def _headroom_pages(self, request: Request) -> int:
        reach = request.prefill_length + min(request.num_tokens_left, HEADROOM_TOKENS)
        return pages_for(reach, self.cache.page_size) - len(request.table.pages)

    def _grow(self, request: Request) -> bool:
        num_pages = self._pages_needed(request)
        return num_pages <= len(request.table.pages) or self.cache.grow(request.table, num_pages)

    def _end_prefill_if_complete(self, request: Request) -> None:
        if request.num_computed < request.prefill_length:
            return
        if request.generation:
            self.admit(request)
        else:
            request.phase = Phase.PREFILLED

    def _retract(self, request: Request) -> None:
        """It resumes ahead of every waiting request, and recomputes what was evicted."""
        self._give_up_pages(request)
        request.phase = Phase.WAITING
        self.waiting.appendleft(request)
        self.totals.retractions += 1

    def _give_up_pages(self, request: Request) -> None:
        self._share(request)
        self.cache.release(request.table)
        self.started.remove(request)
        request.num_computed = 0

    def _share(self, request: Request) -> None:
        self.cache.share(request.table, request.tokens[: request.num_computed])

    def _streams(self) -> list[Request]:
        return self._in_phase(*_STREAM_PHASES)

    def _in_phase(self, *phases: Phase) -> list[Request]:
        return [request for request in self.started if request.phase in phases]


_STREAM_PHASES = (Phase.ADMITTED, Phase.DECODING)
