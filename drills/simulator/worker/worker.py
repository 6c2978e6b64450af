"""A worker that computes nothing, and takes the time that its `StepCosts` give.

The worker does not simulate each step. It runs a `StepPlan` of many like steps as one event, and
cuts that plan short at the end of the current step when something arrives.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.pacing import WorkerPacing
from kvrelay.common.worker_state import PoolUsage, WorkerState, WorkerTotals
from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.drills.simulator.clock import VirtualClock
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import SimulationSettings
from kvrelay.drills.simulator.worker.cache import SimulatedCache
from kvrelay.drills.simulator.worker.requests import SimulatedJob, SimulatedRequest
from kvrelay.drills.simulator.worker.scheduler import SimulatedScheduler, StepPlan
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.router.routing.load import STREAM_TOKENS

_NEGLIGIBLE_S = 1e-12


@dataclass(eq=False, slots=True)
class _RunningSteps:
    plan: StepPlan
    start_s: float
    end_s: float
    chunks_s: float  # The compute of the plan's chunks.
    slowdown: int  # The number of busy workers on the same cores.


class SimulatedWorker:
    """A worker of either role. Its role is that of `cache.view`."""

    def __init__(
        self,
        cache: SimulatedCache,
        costs: CostModel,
        settings: SimulationSettings,
        clock: VirtualClock,
        on_done: Callable[[SimulatedRequest, str], None],
        busy_on_cores: list["SimulatedWorker"],
    ) -> None:
        """`on_done` is called with each request that this worker is done with, and its role.

        `busy_on_cores` lists the workers that are computing. Workers on the same cores get the
        same list.
        """
        self.cache, self.view = cache, cache.view
        self.computed_tokens = 0
        self.busy_s = 0.0
        # By role: the time that the work so far would have taken if every batch had been full.
        self.work_s = {"prefill": 0.0, "decode": 0.0}
        self._costs = costs.steps
        self._settings = settings
        self._clock = clock
        self._on_done = on_done
        self._busy_on_cores = busy_on_cores
        # To the pacer, prompts that cost 0 are not yet measured, and get only tiny chunks.
        nearly_free = replace(self._costs, prefill_token_s=_NEGLIGIBLE_S)
        self._pacer = Pacer(
            settings.chunk_size(costs.device),
            chunk_size_is_fixed=settings.chunked_prefill_size is not None,
            costs=self._costs if self._costs.has_prefill else nearly_free,
            # On shared cores, the router's work makes some steps long, so the margin stays wide.
            steps_are_steady=not settings.shared_cores,
        )
        self._pacer.follow_router(settings.targets)
        self.scheduler = SimulatedScheduler(
            cache, self._pacer, settings.max_running_requests, lambda: clock.now_s
        )
        self._running: _RunningSteps | None = None
        self._is_between_steps = False

    @property
    def pacing(self) -> WorkerPacing:
        pacing, settings = self._pacer.pacing, self._settings
        if settings.max_local_prefill_tokens is None and not settings.shared_cores:
            return pacing
        return replace(
            pacing,
            local_prefill_is_fixed=settings.max_local_prefill_tokens is not None,
            shared_cores="simulated" if settings.shared_cores else "",
        )

    def state(self) -> WorkerState:
        """The fields of a real worker's answer to a poll that the sizing policy reads."""
        busy_s = self.busy_s + (self._clock.now_s - self._running.start_s if self._running else 0)
        return WorkerState(
            role=self.view.role,
            page_size=BLOCK_TOKENS,
            running=self.scheduler.num_running,
            waiting=self.view.num_requests - self.scheduler.num_running,
            totals=WorkerTotals(prefill_tokens=self.computed_tokens, busy_s=busy_s),
            pacing=self.pacing,
            pages=PoolUsage(total=self.cache.num_blocks, held=self.cache.num_held),
        )

    def submit(self, request: SimulatedRequest, *, has_remote_kv: bool = False) -> None:
        num_missing = 0 if has_remote_kv else request.claims[self.view.role].missing_tokens
        self.scheduler.add(request, num_missing, has_remote_kv=has_remote_kv)
        if self._running:
            self.stop_after_this_step()
        elif not self._is_between_steps:
            self._start_steps()

    def hand_back_all(self) -> list[SimulatedRequest]:
        """Give up every request, as before a switch of role. The step in progress is lost."""
        if self._running:
            self._apply(self._cut(self._running, self._num_steps_begun(self._running) - 1))
        self._running = None
        requests = self.scheduler.remove_all()
        self.view.other_tokens = 0
        self._set_busy(is_busy=False)
        return requests

    def stop_after_this_step(self) -> None:
        """Plan again once the step in progress has ended."""
        running = self._running
        if running and (num_steps := self._num_steps_begun(running)) < running.plan.num_steps:
            self._running = self._cut(running, num_steps)
            self._clock.at(self._running.end_s, partial(self._finish_steps, self._running))

    def _num_steps_begun(self, running: _RunningSteps) -> int:
        done = (self._clock.now_s - running.start_s) / (running.end_s - running.start_s or 1)
        return min(max(math.ceil(done * running.plan.num_steps), 1), running.plan.num_steps)

    def _cut(self, running: _RunningSteps, num_steps: int) -> _RunningSteps:
        """A copy of `running` that is shortened to its first `num_steps` steps."""
        share, chunks = num_steps / running.plan.num_steps, []
        for chunk in running.plan.chunks if num_steps else ():
            length = self._costs.prefill_tokens_within(chunk.start, running.chunks_s * share)
            chunks.append(chunk._replace(stop=round(min(chunk.start + length, chunk.stop))))
        end_s = running.start_s + (running.end_s - running.start_s) * share
        plan, chunks_s = StepPlan(num_steps, chunks), running.chunks_s * share
        return _RunningSteps(plan, running.start_s, end_s, chunks_s, running.slowdown)

    def _start_steps(self) -> None:
        scheduler, self._is_between_steps = self.scheduler, True
        slowdown = len(self._busy_on_cores) + (self not in self._busy_on_cores)
        if self._settings.shared_cores and (itl_s := self._settings.targets.itl_target_s):
            # A real worker would measure slower steps and shrink its chunks. Simulated costs are
            # fixed, so divide the gap target by the slowdown instead.
            targets = LatencyTargets(self._settings.targets.ttft_target_s, itl_s / slowdown)
            self._pacer.follow_router(targets)
        plan = None
        while not plan:
            for job in (cached := scheduler.start_queued_jobs()):
                self._report_progress(job)
            plan = scheduler.plan()
            if not cached:
                break
        self._is_between_steps = False
        self._set_busy(is_busy=plan is not None)
        if plan:
            num_streams, now_s = len(scheduler.streams), self._clock.now_s
            mean_context = scheduler.streams.context_tokens + num_streams * (plan.num_steps - 1) / 2
            streams_s = self._costs.decode_step_s(num_streams, mean_context) * plan.num_steps
            chunks_s = sum([self._costs.prefill_s(start, stop) for _, start, stop in plan.chunks])
            end_s = now_s + (streams_s + chunks_s) * slowdown
            self._running = _RunningSteps(plan, now_s, end_s, chunks_s, slowdown)
            self._clock.at(end_s, partial(self._finish_steps, self._running))

    def _set_busy(self, *, is_busy: bool) -> None:
        """Join or leave the workers that divide the cores. The others change their speed."""
        busy = self._busy_on_cores
        if is_busy != (self in busy):
            (busy.append if is_busy else busy.remove)(self)
            for worker in busy:
                if worker is not self:
                    worker.stop_after_this_step()

    def _finish_steps(self, running: _RunningSteps) -> None:
        if running is self._running:  # Otherwise the steps were cut short.
            self._running, self._is_between_steps = None, True
            self._apply(running)
            self._start_steps()

    def _apply(self, running: _RunningSteps) -> None:
        """Record what the steps have computed, and tell the router."""
        scheduler, streams, plan = self.scheduler, self.scheduler.streams, running.plan
        if not plan.num_steps:
            return
        self._count_time(running)
        if streams:
            for job in streams.starting:
                claim = job.request.claims["decode"]
                claim.unqueue_prompt()
                claim.resize(job.prompt_tokens + STREAM_TOKENS)
            for job in streams.advance(plan.num_steps, self._last_step_s(running), running.end_s):
                scheduler.free(job)
                self._on_done(job.request, "decode")
            # A real router adds each token to its request's claim. The sum is all that matters.
            self.view.other_tokens = streams.generated_tokens
        for job, start, stop in plan.chunks:
            job.num_computed = stop
            self.computed_tokens += stop - start
            scheduler.end_prefill_if_complete(job)
            self._report_progress(job)

    def _count_time(self, running: _RunningSteps) -> None:
        time_s, scheduler, role = running.end_s - running.start_s, self.scheduler, self.view.role
        self.busy_s += time_s
        if role == "decode" and not scheduler.num_waiting:
            fullness = max(
                self.cache.num_held / max(self.cache.num_blocks, 1),
                scheduler.num_running / scheduler.max_running,
            )
            time_s -= running.plan.num_steps * self._costs.step_s * (1 - fullness)
        self.work_s[role] += time_s

    def _last_step_s(self, running: _RunningSteps) -> float:
        """The time of the last of the steps. It is the longest, because contexts only grow."""
        (num_steps, chunks), streams = running.plan, self.scheduler.streams
        chunks_s = running.chunks_s / num_steps
        if chunks and num_steps > 1 and self._settings.chunked_prefill_size:
            _, start, stop = chunks[0]
            chunks_s = self._costs.prefill_s(stop - (stop - start) // num_steps, stop)
        context_tokens = streams.context_tokens + len(streams) * (num_steps - 1)
        streams_s = self._costs.decode_step_s(len(streams), context_tokens)
        return (streams_s + chunks_s) * running.slowdown

    def _report_progress(self, job: SimulatedJob) -> None:
        """A prefill worker reports to the router after each chunk. A decode worker does not."""
        if self.view.role == "prefill":
            tokens_to_go, claim = (
                job.prompt_tokens - job.num_computed,
                job.request.claims["prefill"],
            )
            claim.resize(tokens_to_go)
            claim.note_prompt_progress(tokens_to_go, self._clock.now_s)
            if not tokens_to_go:
                self._on_done(job.request, "prefill")
