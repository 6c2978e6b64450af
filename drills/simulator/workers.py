"""Workers without a model: the real cache and recorder, and a cost for each piece of work.

A block of the trace is one page of one token, which is the block's id.
"""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import PageTable
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.layout import pages_for
from kvrelay.cache.radix import RadixCache
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.prompt import PageHashing


class VirtualClock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def after(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now_s + delay_s, next(self._order), action))

    def run_until(self, time_s: float | None) -> None:
        """With None, until nothing is left to do."""
        while self._due and (time_s is None or self._due[0][0] <= time_s):
            self.now_s, _, action = heapq.heappop(self._due)
            action()
        self.now_s = time_s or self.now_s


@dataclass(eq=False)
class SimulatedRequest:
    """A request on its way through the cluster."""

    request: TraceRequest
    arrival_s: float
    claims: dict[str, LoadClaim] = field(default_factory=dict)  # By role.
    found_blocks: int = 0
    first_token_s: float = 0
    last_token_s: float = 0

    def end_claim(self, role: str) -> None:
        claim = self.claims.pop(role)
        claim.release()
        claim.forget_pages()


class SimulatedCache:
    """A worker's cache, and the router's view of it."""

    def __init__(self, worker_id: str, role: str, num_blocks: int) -> None:
        self.view = WorkerLoad(worker_id, role, PageHashing(BLOCK_TOKENS))
        self.view.capacity_tokens = max(num_blocks, 1) * BLOCK_TOKENS
        self._num_blocks = num_blocks
        self._cache = RadixCache(PageAllocator(num_blocks), 1, KVCacheEventRecorder(True, 1))

    def hold(self, blocks: list[int], spare_blocks: int = 0) -> tuple[PageTable, int] | None:
        """Stores the blocks, or as many as the pool has. Also returns how many it had already."""
        blocks = blocks[: self._num_blocks]
        table = self._cache.acquire(blocks, None)
        found = table.num_shared
        if not self._cache.grow(table, min(len(blocks) + spare_blocks, self._num_blocks)):
            self._cache.release(table)
            return None
        self._cache.insert(table, blocks)
        self.view.index.apply(self._cache.take_events())
        return table, found

    def release(self, table: PageTable) -> None:
        self._cache.release(table)

    def touch(self, blocks: list[int]) -> int:
        """For a pool in which nothing is held. Returns how many of the blocks it had."""
        held = self.hold(blocks)
        assert held is not None
        self.release(held[0])
        return held[1]


class SimulatedPrefillWorker:
    """First come, first served."""

    def __init__(
        self,
        pool: SimulatedCache,
        costs: CostModel,
        clock: VirtualClock,
        hand_off: Callable[[SimulatedRequest], None],
    ) -> None:
        self.pool = pool
        self.computed_tokens = 0
        self.busy_s = 0.0
        self._costs = costs
        self._clock = clock
        self._hand_off = hand_off
        self._queue: deque[SimulatedRequest] = deque()
        self._running = (0, 0.0, 0.0)  # The first one's tokens, its time, and when it ends.

    def submit(self, flight: SimulatedRequest) -> None:
        self._queue.append(flight)
        if len(self._queue) == 1:
            self._start()

    def report_progress(self) -> None:
        """As a real worker does after each chunk."""
        tokens, takes_s, ends_s = self._running
        if self._queue and takes_s:
            to_go = round(tokens * (ends_s - self._clock.now_s) / takes_s)
            self._queue[0].claims["prefill"].resize(to_go)

    def _start(self) -> None:
        flight, request = self._queue[0], self._queue[0].request
        flight.found_blocks = self.pool.touch(request.blocks)
        cached = min(flight.found_blocks * BLOCK_TOKENS, request.input_tokens)
        tokens = request.input_tokens - cached
        takes_s = self._costs.prefill_s(cached, request.input_tokens)
        self._running = tokens, takes_s, self._clock.now_s + takes_s
        self.computed_tokens += tokens
        self.busy_s += takes_s
        self._clock.after(takes_s, self._finish)

    def _finish(self) -> None:
        flight = self._queue.popleft()
        flight.end_claim("prefill")
        self._hand_off(flight)
        if self._queue:
            self._start()


class SimulatedDecodeWorker:
    """Skips from one change of its batch to the next, since the steps in between cost the same."""

    def __init__(
        self, pool: SimulatedCache, costs: CostModel, clock: VirtualClock, max_streams: int
    ) -> None:
        self.pool = pool
        self._costs = costs
        self._clock = clock
        self._max_streams = max_streams
        self._waiting: deque[SimulatedRequest] = deque()
        self._streams: list[
            tuple[float, int, SimulatedRequest, PageTable]
        ] = []  # By their last step.
        self._context_tokens = 0.0
        self._steps = 0.0  # Run so far.
        self._step_s = 0.0
        self._counted_s = 0.0
        self._changes = 0

    def submit(self, flight: SimulatedRequest) -> None:
        self._waiting.append(flight)
        if self._streams and self._step_s:
            self._steps += (self._clock.now_s - self._counted_s) / self._step_s
        self._rebatch()

    def _rebatch(self) -> None:
        admitted = []
        while self._waiting and len(self._streams) < self._max_streams:
            flight, request = self._waiting[0], self._waiting[0].request
            total = pages_for(request.input_tokens + request.output_tokens, BLOCK_TOKENS)
            if not (held := self.pool.hold(request.blocks, total - len(request.blocks))):
                break
            admitted.append(self._waiting.popleft())
            self._changes += 1
            last_step = self._steps + max(request.output_tokens, 1)
            heapq.heappush(self._streams, (last_step, self._changes, flight, held[0]))
            self._context_tokens += _mean_context(request)
        self._step_s = self._costs.decode_step_s(len(self._streams), self._context_tokens)
        self._counted_s = self._clock.now_s
        for flight in admitted:
            flight.first_token_s = self._clock.now_s + self._step_s
        self._changes = change = self._changes + 1
        if self._streams:
            delay_s = max(self._streams[0][0] - self._steps, 0) * self._step_s
            self._clock.after(delay_s, lambda: self._finish(change))

    def _finish(self, change: int) -> None:
        if change != self._changes:
            return  # The batch has changed since this was planned.
        self._steps, _, flight, table = heapq.heappop(self._streams)
        self._context_tokens -= _mean_context(flight.request)
        flight.last_token_s = self._clock.now_s
        flight.end_claim("decode")
        self.pool.release(table)
        self._rebatch()


def _mean_context(request: TraceRequest) -> float:
    return request.input_tokens + request.output_tokens / 2
