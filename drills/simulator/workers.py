"""Prefill and decode workers that compute nothing, and take the time that a `CostModel` gives.

Each worker runs the engine's own `FairSharePolicy`, which decides the order in which waiting
requests start and how many prompt tokens a step computes.
"""

import heapq
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import pages_for
from kvrelay.common.config.settings import EngineSettings, WorkerSettings
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.cache import SimulatedCache
from kvrelay.drills.simulator.clock import VirtualClock
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.engine.scheduler.policy.fair_share import FairSharePolicy, WaitReason
from kvrelay.router.routing.load import LoadClaim


@dataclass(eq=False)
class SimulatedRequest:
    """A request of the trace on its way through the cluster, and the times measured for it."""

    recorded: TraceRequest
    arrival_s: float
    # By role: the load that the router counts for this request on the worker that it chose.
    claims: dict[str, LoadClaim] = field(default_factory=dict)
    found_blocks: int = 0  # Leading 512-token blocks of the prompt that prefill had cached.
    first_token_s: float = 0
    last_token_s: float = 0

    def end_claim(self, role: str) -> None:
        """Tell the router that the request's work on its worker of this role is over."""
        claim = self.claims.pop(role)
        claim.release()
        # From now on, the router learns of the prompt's cached pages only from KV events.
        claim.stop_expecting_pages()


@dataclass(eq=False)
class SimulatedJob:
    """A request on one worker, with what the scheduling policy reads of it (`Schedulable`)."""

    request: SimulatedRequest
    # The tokens that need pages when the job starts: the prompt, and on decode the output too.
    num_tokens_at_start: int
    # The policy shares fairly between groups, which are API requests. Each job here is its own.
    group: Hashable = field(default_factory=object)
    can_resume: bool = False  # The simulator does not retract.
    table: PageTable = field(default_factory=PageTable)  # On decode, once the job has started.
    num_computed: int = 0  # On prefill: the leading tokens that are cached or computed.

    @property
    def num_pages(self) -> int:
        return len(self.table.pages)


class SimulatedPrefillWorker:
    """Runs steps, each of which fills the policy's token budget from one or more prompts.

    A prompt's blocks enter the cache when the prompt starts, and no prompt waits for pages.
    """

    def __init__(
        self,
        cache: SimulatedCache,
        policy: FairSharePolicy[SimulatedJob],
        costs: CostModel,
        clock: VirtualClock,
        hand_off: Callable[[SimulatedRequest], None],
    ) -> None:
        """`hand_off` is called with each request whose prefill has finished."""
        self.cache = cache
        self.computed_tokens = 0
        self.busy_s = 0.0
        self._policy = policy
        self._costs = costs
        self._clock = clock
        self._hand_off = hand_off
        self._batch: list[SimulatedJob] = []  # The jobs of the running step.

    def submit(self, request: SimulatedRequest) -> None:
        self._policy.add(SimulatedJob(request, request.recorded.input_tokens))
        if not self._batch:
            self._start_step()

    def _start_step(self) -> None:
        """Continue the prompt that the last step left unfinished, then start waiting prompts."""
        budget, step_s = self._policy.token_budget(), 0.0
        unfinished, self._batch = self._batch, []
        candidates = self._policy.candidates(lambda job: 0)
        while budget and (job := unfinished.pop(0) if unfinished else next(candidates, None)):
            if job in self._policy.waiting:
                self._start(job)
            start = job.num_computed
            job.num_computed = min(start + budget, job.num_tokens_at_start)
            budget -= job.num_computed - start
            self.computed_tokens += job.num_computed - start
            step_s += self._costs.prefill_s(start, job.num_computed)
            self._batch.append(job)
        if self._batch:
            self.busy_s += step_s
            self._clock.after(step_s, self._finish_step)

    def _start(self, job: SimulatedJob) -> None:
        self._policy.note_started(job)
        job.request.found_blocks = self.cache.touch(job.request.recorded.blocks)
        job.num_computed = min(job.request.found_blocks * BLOCK_TOKENS, job.num_tokens_at_start)

    def _finish_step(self) -> None:
        finished_step, self._batch = self._batch, []
        for job in finished_step:
            if tokens_to_go := job.num_tokens_at_start - job.num_computed:
                # A real worker also reports its progress to the router after each chunk.
                job.request.claims["prefill"].resize(tokens_to_go)
                self._batch.append(job)
            else:
                self._policy.remove(job)
                job.request.end_claim("prefill")
                self._hand_off(job.request)
        self._start_step()


class SimulatedDecodeWorker:
    """Decodes a batch of streams. A stream reserves the pages of its whole output when it starts.

    The worker does not simulate each step. Steps cost the same while the batch stays the same, so
    it jumps from one change of the batch to the next, and counts steps in fractions.
    """

    def __init__(
        self,
        cache: SimulatedCache,
        policy: FairSharePolicy[SimulatedJob],
        costs: CostModel,
        clock: VirtualClock,
    ) -> None:
        self.cache = cache
        self._policy = policy
        self._costs = costs
        self._clock = clock
        # A real worker refuses requests beyond --max-queued-requests. Here they wait in order of
        # arrival until the policy's queue has room.
        self._overflow: deque[SimulatedJob] = deque()
        # A heap of the running jobs, ordered by the number of their last step, and then by when
        # they started.
        self._streams: list[tuple[float, int, SimulatedJob]] = []
        self._context_tokens = 0.0  # The tokens of KV that one step reads.
        self._step_s = 0.0  # The time of one step with the current batch.
        self._num_steps = 0.0  # Steps that had run by `_counted_at_s`.
        self._counted_at_s = 0.0
        self._start_order = count()  # Breaks ties in `_streams`.
        self._batch_version = 0  # Grows whenever the batch may have changed.

    def submit(self, request: SimulatedRequest) -> None:
        num_tokens = request.recorded.input_tokens + request.recorded.output_tokens
        pool_tokens = self.cache.num_blocks * BLOCK_TOKENS
        self._overflow.append(SimulatedJob(request, min(num_tokens, pool_tokens)))
        if self._streams and self._step_s:
            self._num_steps += (self._clock.now_s - self._counted_at_s) / self._step_s
        self._update_batch()

    def _update_batch(self) -> None:
        """Start the waiting jobs that fit, and schedule the end of the stream that ends first."""
        started = self._start_queued_requests()
        self._step_s = self._costs.decode_step_s(len(self._streams), self._context_tokens)
        self._counted_at_s = self._clock.now_s
        for job in started:
            job.request.first_token_s = self._clock.now_s + self._step_s
        self._batch_version = version = self._batch_version + 1
        if self._streams:
            delay_s = max(self._streams[0][0] - self._num_steps, 0) * self._step_s
            self._clock.after(delay_s, lambda: self._finish_stream(version))

    def _start_queued_requests(self) -> list[SimulatedJob]:
        policy, started = self._policy, []
        while self._overflow and len(policy.waiting) < WorkerSettings.max_queued_requests:
            policy.add(self._overflow.popleft())
        for job in policy.candidates(self._num_held_blocks):
            if reason := self._try_to_start(job):
                policy.note_blocked(job, reason)
            else:
                policy.note_started(job)
                started.append(job)
        return started

    def _try_to_start(self, job: SimulatedJob) -> WaitReason | None:
        if len(self._streams) >= EngineSettings.max_running_requests:
            return WaitReason.NO_SLOT
        recorded = job.request.recorded
        num_blocks = pages_for(recorded.input_tokens + recorded.output_tokens, BLOCK_TOKENS)
        if not (held := self.cache.hold(recorded.blocks, num_blocks - len(recorded.blocks))):
            return WaitReason.NO_PAGES
        job.table = held[0]
        last_step = self._num_steps + max(recorded.output_tokens, 1)
        heapq.heappush(self._streams, (last_step, next(self._start_order), job))
        self._context_tokens += _mean_context_tokens(recorded)
        return None

    def _num_held_blocks(self, job: SimulatedJob) -> int:
        return self.cache.num_held_blocks(job.request.recorded.blocks)

    def _finish_stream(self, version: int) -> None:
        if version != self._batch_version:
            # The batch has changed since this call was scheduled, so a newer call replaces it.
            return
        self._num_steps, _, job = heapq.heappop(self._streams)
        self._context_tokens -= _mean_context_tokens(job.request.recorded)
        job.request.last_token_s = self._clock.now_s
        job.request.end_claim("decode")
        self._policy.remove(job)
        self.cache.release(job.table)
        self._update_batch()


def _mean_context_tokens(request: TraceRequest) -> float:
    """The length of a stream's context, averaged over its steps."""
    return request.input_tokens + request.output_tokens / 2
