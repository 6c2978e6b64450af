"""Replays a trace on a simulated cluster, and computes hit rates, latencies and attainment.

*Attainment* is the share of requests that are *good*: their TTFT and their longest gap between two
tokens both meet the targets.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from random import Random
from typing import Any

import numpy as np

from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.goodput import Targets
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.clock import VirtualClock
from kvrelay.drills.simulator.controller import SimulatedController
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.router import SimulatedRouter
from kvrelay.drills.simulator.settings import SimulatedCluster, SimulationSettings
from kvrelay.drills.simulator.worker.cache import SimulatedCache
from kvrelay.drills.simulator.worker.requests import SimulatedRequest
from kvrelay.drills.simulator.worker.worker import SimulatedWorker
from kvrelay.router.routing.policies import POLICIES
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.sizing.demand import DemandMeter
from kvrelay.router.sizing.need import ClusterSize


@dataclass(frozen=True)
class SimulationResult:
    """The figures of one simulation, as `--json` prints them, and each request's latencies."""

    figures: dict[str, Any]
    ttfts_s: list[float]
    longest_gaps_s: list[float]


class Workload:
    """A trace, and what several simulations of it have in common."""

    def __init__(self, trace: list[TraceRequest]) -> None:
        self.trace = trace
        self.prompts = [_hashed_prompt(request) for request in trace]
        self.num_blocks = sum(len(request.blocks) for request in trace)
        # The blocks that the whole trace could fill. A larger pool would only cost memory.
        self.max_pool = self.num_blocks + sum(r.output_tokens // BLOCK_TOKENS + 2 for r in trace)

    def seconds_per_token_at_load(self, workers: int, load: float) -> float:
        """The prefill seconds per token at which `workers` would have the utilization `load`.

        `load` is a fraction, where 1 is always busy. The estimate assumes no cache hits.
        """
        if not (span_s := self.trace[-1].arrival_s):
            raise ConfigError("the requests all arrive at once, so give --prefill-rate or --costs")
        return load * workers * span_s / sum(request.input_tokens for request in self.trace)

    def pooled_hit_rate(self, num_blocks: int) -> float:
        """The hit rate of one cache of `num_blocks` that sees every request: routing's ideal."""
        cache = SimulatedCache("pooled", "prefill", min(num_blocks, self.max_pool))
        return sum(cache.touch(request.blocks) for request in self.trace) / self.num_blocks


class Simulation:
    """One replay of a workload on one cluster."""

    def __init__(
        self,
        workload: Workload,
        cluster: SimulatedCluster,
        costs: CostModel,
        settings: SimulationSettings | None = None,
    ) -> None:
        self._workload, self._cluster, self._costs = workload, cluster, costs
        self._settings = settings = settings or SimulationSettings()
        self._clock = clock = VirtualClock()
        self._busy_on_shared_cores: list[SimulatedWorker] = []
        self._router = SimulatedRouter(
            POLICIES[cluster.policy],
            Random(settings.seed),
            settings.local_prefill_limit(costs.device),
            clock,
            self._on_finished,
        )
        size = ClusterSize(cluster.workers, cluster.decode_workers)
        self._controller = SimulatedController(size, self._new_worker, self._router, clock)
        pacing = self._controller.workers[0].pacing  # The pacer fills in default targets.
        self._targets = Targets(pacing.ttft_target_s, pacing.itl_target_s)
        self._requests: list[SimulatedRequest] = []
        self._num_finished = self._num_good = 0
        self._missed: set[SimulatedRequest] = set()  # The requests that cannot be good any more.
        self._num_past_deadline = 0

    def count_missed(self) -> tuple[int, int]:
        """While running: how many requests are sure not to be good, and how many have arrived."""
        requests, due_s = self._requests, self._clock.now_s - self._targets.ttft_s
        while (index := self._num_past_deadline) < len(requests):
            if (request := requests[index]).arrival_s >= due_s:
                break
            if not request.first_token_s and request.claims:
                self._missed.add(request)
            self._num_past_deadline += 1
        return len(self._missed), len(requests)

    def run(self, on_arrival: Callable[[], object] = lambda: None) -> SimulationResult:
        """`on_arrival` is called after each request is routed, and may raise to end the run."""
        trace, settings, clock = self._workload.trace, self._settings, self._clock
        if settings.autoscaling:
            meter = DemandMeter(settings.max_running_requests)
            until_s = trace[-1].arrival_s / settings.speed
            self._controller.autoscale(settings.autoscaling, meter, until_s)
        for recorded, prompt in zip(trace, self._workload.prompts, strict=True):
            request = SimulatedRequest(recorded, recorded.arrival_s / settings.speed, prompt)
            self._requests.append(request)
            clock.run_until(request.arrival_s)
            self._router.route(request)
            on_arrival()
        worker_seconds = self._controller.worker_seconds()
        clock.run_until(None)
        assert self._num_finished == len(trace)
        ttfts_s = [self._ttft_s(request) for request in self._requests]
        gaps_s = [request.longest_gap_s for request in self._requests]
        figures = {
            **asdict(self._cluster),
            **self._latency_figures(ttfts_s, gaps_s),
            **self._load_figures(worker_seconds),
        }
        return SimulationResult(figures, ttfts_s, gaps_s)

    def _new_worker(self, worker_id: str, role: str) -> SimulatedWorker:
        num_blocks = self._cluster.blocks if role == "prefill" else self._cluster.decode_blocks
        return SimulatedWorker(
            SimulatedCache(worker_id, role, min(num_blocks, self._workload.max_pool)),
            self._costs,
            self._settings,
            self._clock,
            self._router.on_worker_done,
            self._busy_on_shared_cores if self._settings.shared_cores else [],
        )

    def _on_finished(self, request: SimulatedRequest) -> None:
        self._num_finished += 1
        pool = self._cluster.decode_blocks or self._cluster.blocks
        is_refused = 0 < pool < len(request.recorded.blocks)  # As a real worker would.
        if not is_refused and self._targets.are_met(self._ttft_s(request), request.longest_gap_s):
            self._num_good += 1
        else:
            self._missed.add(request)

    def _ttft_s(self, request: SimulatedRequest) -> float:
        return request.first_token_s - request.arrival_s + self._costs.request_s

    def _latency_figures(self, ttfts_s: list[float], gaps_s: list[float]) -> dict[str, Any]:
        requests, targets = self._requests, self._targets
        figures = {
            "requests": len(requests),
            "hit_rate": sum(r.found_blocks or 0 for r in requests) / self._workload.num_blocks,
            "ttft_target_s": targets.ttft_s,
            "attainment": self._num_good / len(requests),
            "ttft_attainment": float(np.mean(np.array(ttfts_s) <= targets.ttft_s)),
            **_mean_and_percentiles("ttft", ttfts_s),
        }
        if not self._cluster.decode_workers:
            return figures
        mean_gaps_s = [
            (request.last_token_s - request.first_token_s) / (request.num_outputs - 1)
            for request in requests
            if request.num_outputs > 1
        ]
        return figures | {
            "itl_target_s": targets.itl_s,
            "itl_attainment": float(np.mean(np.array(gaps_s) <= targets.itl_s)),
            **_mean_and_percentiles("token_gap", mean_gaps_s or [0.0]),
            **_mean_and_percentiles("longest_gap", gaps_s),
            "local_prefill_share": min(self._router.num_local_prompts / len(requests), 1),
        }

    def _load_figures(self, worker_seconds: dict[str, float]) -> dict[str, Any]:
        """`worker_seconds` is the workers' time by role, up to the last arrival."""
        workers, span_s = self._controller.workers, self._requests[-1].arrival_s
        duration_s = max(request.last_token_s for request in self._requests)
        # Of a colocated or autoscaled cluster, every worker counts as one that computes prompts.
        is_split = self._cluster.workers and not self._settings.autoscaling
        prefills = workers[: self._cluster.workers] if is_split else workers
        computed = [worker.computed_tokens for worker in prefills]
        busy_s = sum(worker.busy_s for worker in prefills)
        figures: dict[str, Any] = {
            # The tokens that the busiest prefill worker computed, divided by the mean.
            "imbalance": max(computed) * len(computed) / sum(computed) if any(computed) else 1.0,
            "prefill_busy": busy_s / len(prefills) / (duration_s or 1),
            "duration_s": duration_s,
            "goodput": self._num_good / span_s if span_s else None,
            "worker_hours": sum(worker_seconds.values()) / 3600,
        }
        for role, seconds in worker_seconds.items():
            work_s = sum(worker.work_s[role] for worker in workers)
            figures[f"{role}_load"] = work_s / seconds if seconds else None
        if self._settings.autoscaling:
            figures["decisions"] = [
                {"time_s": time_s, **decision.size._asdict(), "decision": str(decision)}
                for time_s, decision in self._controller.decisions
            ]
        return figures


def _hashed_prompt(request: TraceRequest) -> HashedPrompt:
    return HashedPrompt(request.input_tokens, lambda hashing: request.blocks)


def _mean_and_percentiles(name: str, values_s: list[float]) -> dict[str, float]:
    percentiles = {
        f"{name}_p{percent}_s": float(np.percentile(values_s, percent)) for percent in (50, 90, 99)
    }
    return {f"{name}_mean_s": float(np.mean(values_s)), **percentiles}
