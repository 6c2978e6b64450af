"""Replays a trace on a virtual clock, through the real caches, recorders, index and policy."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from random import Random
from typing import Any

import numpy as np

from kvrelay.cache.hashing import block_hash, page_digests
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.workers import (
    SimulatedCache,
    SimulatedDecodeWorker,
    SimulatedPrefillWorker,
    SimulatedRequest,
    VirtualClock,
)
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.policies import POLICIES
from kvrelay.router.routing.prompt import HashedPrompt


@dataclass(frozen=True)
class SimulatedCluster:
    policy: str
    workers: int  # For prefill.
    blocks: int
    decode_workers: int = 0  # With none, a request ends with its prefill.
    decode_blocks: int = 0


@dataclass(frozen=True)
class SimulationResult:
    figures: dict[str, Any]
    ttfts_s: list[float]


def token_s_at_load(trace: list[TraceRequest], workers: int, load: float) -> float:
    """The cost of a token at which `workers` with no cache would be busy for `load` of the time."""
    if not trace[-1].arrival_s:
        raise ConfigError("the requests all arrive at once, so give --prefill-rate or --costs")
    return load * workers * trace[-1].arrival_s / sum(request.input_tokens for request in trace)


def pooled_hit_rate(trace: list[TraceRequest], num_blocks: int) -> float:
    """That of one cache, which routing can approach."""
    pool = SimulatedCache("pooled", "prefill", _usable(trace, num_blocks))
    return sum(pool.touch(request.blocks) for request in trace) / _num_blocks(trace)


def simulate(
    trace: list[TraceRequest],
    shape: SimulatedCluster,
    costs: CostModel,
    *,
    speed: float = 1,
    seed: int = 0,
    advanced: Callable[[], object] = lambda: None,
) -> SimulationResult:
    clock, policy, dice = VirtualClock(), POLICIES[shape.policy], Random(seed)

    def pools(role: str, count: int, num_blocks: int) -> list[SimulatedCache]:
        return [
            SimulatedCache(f"{role}-{n}", role, _usable(trace, num_blocks)) for n in range(count)
        ]

    def hand_off(flight: SimulatedRequest) -> None:
        if decodes:
            decodes[flight.claims["decode"].worker].submit(flight)
        else:
            flight.first_token_s = flight.last_token_s = clock.now_s

    prefills = {
        pool.view: SimulatedPrefillWorker(pool, costs, clock, hand_off)
        for pool in pools("prefill", shape.workers, shape.blocks)
    }
    decodes = {
        pool.view: SimulatedDecodeWorker(pool, costs, clock, EngineSettings.max_running_requests)
        for pool in pools("decode", shape.decode_workers, shape.decode_blocks)
    }
    flights = [SimulatedRequest(request, request.arrival_s / speed) for request in trace]
    for flight in flights:
        clock.run_until(flight.arrival_s)
        for worker in prefills.values():
            worker.report_progress()
        prompt = _prompt(flight.request)
        for views in filter(None, (list(decodes), list(prefills))):
            flight.claims[views[0].role] = LoadClaim(policy(views, prompt, dice), prompt, views)
        prefills[flight.claims["prefill"].worker].submit(flight)
        advanced()
    clock.run_until(None)

    ttfts_s = [flight.first_token_s - flight.arrival_s + costs.request_s for flight in flights]
    computed = [worker.computed_tokens for worker in prefills.values()]
    figures = {
        **asdict(shape),
        "requests": len(trace),
        "hit_rate": sum(flight.found_blocks for flight in flights) / _num_blocks(trace),
        "imbalance": max(computed) * len(computed) / sum(computed),
        **_spread("ttft", ttfts_s),
        **(_spread("token_gap", _token_gaps_s(flights)) if decodes else {}),
        "prefill_busy": sum(w.busy_s for w in prefills.values())
        / len(prefills)
        / (clock.now_s or 1),
        "duration_s": clock.now_s,
    }
    return SimulationResult(figures, ttfts_s)


def _prompt(request: TraceRequest) -> HashedPrompt:
    hashes = list(map(block_hash, page_digests(request.blocks, 1, b"")))
    return HashedPrompt(request.input_tokens, lambda paging: hashes)


def _num_blocks(trace: list[TraceRequest]) -> int:
    return sum(len(request.blocks) for request in trace)


def _usable(trace: list[TraceRequest], num_blocks: int) -> int:
    """A pool that is larger than this would cost memory, and change nothing."""
    return min(
        num_blocks, _num_blocks(trace) + sum(r.output_tokens // BLOCK_TOKENS + 2 for r in trace)
    )


def _token_gaps_s(flights: list[SimulatedRequest]) -> list[float]:
    """Each stream's mean."""
    return [
        max(flight.last_token_s - flight.first_token_s, 0) / (flight.request.output_tokens - 1)
        for flight in flights
        if flight.request.output_tokens > 1
    ] or [0.0]


def _spread(name: str, values_s: list[float]) -> dict[str, float]:
    ranks = {f"{name}_p{rank}_s": float(np.percentile(values_s, rank)) for rank in (50, 90, 99)}
    return {f"{name}_mean_s": float(np.mean(values_s)), **ranks}
