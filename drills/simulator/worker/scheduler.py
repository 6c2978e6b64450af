"""A simulated worker's scheduler: the engine's own policy objects, around requests with no tokens.

This file follows `engine/scheduler/scheduler.py`, and leaves every choice to `FairSharePolicy` and
`Pacer` as that file does. A *stream* is a request that is generating, and a *chunk* is the part of
a prompt that one step computes.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvrelay.cache.layout import pages_for
from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.drills.simulator.worker.cache import SimulatedCache
from kvrelay.drills.simulator.worker.requests import SimulatedJob, SimulatedRequest
from kvrelay.drills.simulator.worker.streams import StreamBatch
from kvrelay.engine.scheduler.policy.fair_share import FairSharePolicy, WaitReason
from kvrelay.engine.scheduler.policy.pacer import Pacer

# The policy sorts its whole queue often, so it gets only this many of the jobs that have missed
# their deadline. It would take those jobs in order of arrival anyway.
_MAX_OVERDUE = 4
# One `StepPlan` may cover this much time of a long prompt, or a quarter of the prompt if more.
_PLAN_S = 0.25


class Chunk(NamedTuple):
    job: SimulatedJob
    start: int
    stop: int


class StepPlan(NamedTuple):
    """Consecutive steps with the same streams, simulated as one event.

    If `num_steps` is above 1, `chunks` has at most one entry, which spans all the steps.
    """

    num_steps: int
    chunks: list[Chunk]


class SimulatedScheduler:
    """Queues one worker's jobs, starts those that fit, and plans the next steps."""

    def __init__(
        self,
        cache: SimulatedCache,
        pacer: Pacer,
        max_running: int,
        clock: Callable[[], float],
    ) -> None:
        self.streams = StreamBatch()
        self.prefilling: list[SimulatedJob] = []
        self.max_running = max_running
        self._cache = cache
        self._pacer = pacer
        self._clock = clock
        self._policy = FairSharePolicy[SimulatedJob](pacer, cache.num_blocks, BLOCK_TOKENS, clock)
        self._ttft_target_s = pacer.pacing.ttft_target_s
        self._recent: deque[SimulatedJob] = deque()  # Jobs whose deadline has not passed.
        self._overdue: list[SimulatedJob] = []  # The overdue jobs in the policy's queue.
        self._set_aside: deque[SimulatedJob] = deque()  # The other overdue jobs that wait.

    @property
    def num_running(self) -> int:
        return len(self.streams) + len(self.prefilling)

    @property
    def num_waiting(self) -> int:
        return len(self._policy.waiting) + len(self._set_aside)

    def add(self, request: SimulatedRequest, num_missing: int, *, has_remote_kv: bool) -> None:
        """`num_missing` is the number of prompt tokens that this worker is expected to compute."""
        num_tokens = stop = request.prompt.num_tokens
        if self._generates:
            num_tokens = request.recorded.input_tokens + request.recorded.output_tokens
        job = SimulatedJob(
            request,
            request.arrival_s,
            has_output=request.num_outputs > 0,
            num_tokens_at_start=min(num_tokens, self._cache.num_blocks * BLOCK_TOKENS),
            prompt_tokens=stop,
            num_computed=stop - num_missing,
            has_remote_kv=has_remote_kv,
        )
        self._policy.add(job)
        if not job.has_output:
            self._recent.append(job)

    def start_queued_jobs(self) -> list[SimulatedJob]:
        """Start the jobs that fit. Returns those that have no prompt left to compute."""
        policy, cached = self._policy, []
        self._limit_overdue_jobs()
        if not policy.waiting:
            return []
        self._pacer.set_streams(len(self.streams), self.streams.context_tokens)
        for job in policy.candidates(self._num_held_blocks):
            if reason := self._start(job):
                policy.note_blocked(job, reason)
                continue
            policy.note_started(job)
            self.prefilling.append(job)
            if self.end_prefill_if_complete(job):
                cached.append(job)
        return cached

    def plan(self) -> StepPlan | None:
        """The next steps, until a prompt ends or a stream starts or ends. None if idle."""
        streams = self.streams
        self._pacer.set_streams(len(streams), streams.context_tokens)
        if not self.prefilling:
            return StepPlan(streams.steps_to_next_event, []) if streams else None
        budget, chunks = self._pacer.chunk_budget(), []
        jobs = self.prefilling
        jobs = self._policy.by_urgency(jobs) if len(jobs) > 1 else jobs
        start, stop = jobs[0].prompt_left
        first_stop = budget.max_stop(start)
        if (steps_left := (stop - start) // (first_stop - start)) > 1:
            step_s = budget.costs.step_s + budget.costs.prefill_s(start, first_stop)
            num_steps = int(min(max(_PLAN_S / (step_s or 1), steps_left / 4, 1), steps_left))
            num_steps = min(num_steps, streams.steps_to_next_event) if streams else num_steps
            budget.num_tokens = (first_stop - start) * num_steps
            budget.time_s *= num_steps
            stop = max(budget.max_stop(start), start + num_steps)
            return StepPlan(num_steps, [Chunk(jobs[0], start, stop)])
        for job in jobs:
            start = job.num_computed
            if start < (stop := min(job.prompt_tokens, budget.max_stop(start))):
                chunks.append(Chunk(job, start, stop))
                budget.spend(start, stop)
        return StepPlan(1, chunks)

    def end_prefill_if_complete(self, job: SimulatedJob) -> bool:
        """If the job's prompt is computed, it becomes a stream, or leaves a prefill worker."""
        if job.num_computed < job.prompt_tokens:
            return False
        self.prefilling.remove(job)
        self._policy.note_prompt_finished(job)
        if self._generates:
            self.streams.add(job)
        else:
            self.free(job)
        return True

    def free(self, job: SimulatedJob) -> None:
        self._policy.remove(job)
        if job.held:
            self._cache.release(job.held)

    def remove_all(self) -> list[SimulatedRequest]:
        jobs = [*self.streams.remove_all(), *self.prefilling, *self._policy.waiting]
        for job in jobs:
            self.free(job)
        jobs += self._set_aside
        self.prefilling, self._set_aside = [], deque()
        return [job.request for job in jobs]

    @property
    def _generates(self) -> bool:
        return self._cache.view.role == "decode"

    def _start(self, job: SimulatedJob) -> WaitReason | None:
        ahead = self._policy.ahead_of(job, self.prefilling) if self.prefilling else []
        if ahead and not job.has_remote_kv and self._fill_next_step(ahead):
            return WaitReason.NOT_YET
        if self.num_running >= self.max_running or not self._keeps_gaps(job, ahead):
            return WaitReason.NO_SLOT
        request, blocks = job.request, job.request.recorded.blocks
        if self._generates:  # A stream reserves the pages of its whole output.
            num_blocks = pages_for(job.num_tokens_at_start, BLOCK_TOKENS)
            if not (held := self._cache.hold(blocks, max(num_blocks - len(blocks), 0))):
                return WaitReason.NO_PAGES
            job.held, num_found = held, held.num_found
        else:
            num_found = self._cache.touch(blocks)
        if not job.has_remote_kv:
            job.num_computed = min(num_found * BLOCK_TOKENS, request.recorded.input_tokens)
            if request.found_blocks is None:
                request.found_blocks = num_found
        return None

    def _fill_next_step(self, prefills: list[SimulatedJob]) -> bool:
        budget = self._pacer.chunk_budget()
        for job in prefills:
            start, stop = job.prompt_left
            if budget.max_stop(start) <= stop:
                return True
            budget.spend(start, stop)
        return False

    def _keeps_gaps(self, job: SimulatedJob, prefills_ahead: list[SimulatedJob]) -> bool:
        joining = [*prefills_ahead, job]
        return not self._generates or self._pacer.has_room_for(
            len(self.streams) + len(joining),
            self.streams.context_tokens + sum([each.prompt_tokens for each in joining]),
            is_late=self._policy.ranking.urgency(job).is_postponed,
        )

    def _num_held_blocks(self, job: SimulatedJob) -> int:
        return self._cache.num_held_blocks(job.request.recorded.blocks)

    def _limit_overdue_jobs(self) -> None:
        """Keep at most `_MAX_OVERDUE` overdue jobs in the policy's queue: the oldest ones."""
        waiting, overdue_before_s = self._policy.waiting, self._clock() - self._ttft_target_s
        if self._overdue:
            self._overdue = [job for job in self._overdue if job in waiting]
        while self._set_aside and len(self._overdue) < _MAX_OVERDUE:
            self._overdue.append(job := self._set_aside.popleft())
            self._policy.add(job)
        while self._recent and self._recent[0].arrival_s < overdue_before_s:
            if (job := self._recent.popleft()) not in waiting:
                continue
            if len(self._overdue) < _MAX_OVERDUE:
                self._overdue.append(job)
            else:
                self._policy.remove(job)
                self._set_aside.append(job)
