"""Routes a trace's requests to simulated workers, and computes hit rates and latencies."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from random import Random
from typing import Any

import numpy as np

from kvrelay.cache.hashing import block_hash, page_digests
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.cache import SimulatedCache
from kvrelay.drills.simulator.clock import VirtualClock
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.workers import (
    SimulatedDecodeWorker,
    SimulatedJob,
    SimulatedPrefillWorker,
    SimulatedRequest,
)
from kvrelay.engine.scheduler.policy.fair_share import FairSharePolicy
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.policies import POLICIES
from kvrelay.router.routing.prompt import HashedPrompt

DEFAULT_CHUNK_SIZE = EngineSettings().chunk_size("cuda")


@dataclass(frozen=True)
class SimulatedCluster:
    """The size of a cluster to simulate. The field names are keys of the `--json` output."""

    policy: str  # The routing policy.
    workers: int  # Prefill workers.
    blocks: int  # The size of each prefill worker's cache, in the trace's 512-token blocks.
    decode_workers: int = 0  # With 0, a request ends when its prefill does.
    decode_blocks: int = 0


@dataclass(frozen=True)
class SimulationResult:
    """The figures of one simulation, as `--json` prints them, and each request's TTFT."""

    figures: dict[str, Any]
    ttfts_s: list[float]


def seconds_per_token_at_load(trace: list[TraceRequest], workers: int, load: float) -> float:
    """The prefill seconds per token at which the trace would give `workers` a utilization `load`.

    `load` is a fraction, where 1 is always busy. The estimate assumes no cache hits.
    """
    if not trace[-1].arrival_s:
        raise ConfigError("the requests all arrive at once, so give --prefill-rate or --costs")
    return load * workers * trace[-1].arrival_s / sum(request.input_tokens for request in trace)


def pooled_hit_rate(trace: list[TraceRequest], num_blocks: int) -> float:
    """The hit rate of one cache of `num_blocks` that sees every request: routing's ideal."""
    cache = SimulatedCache("pooled", "prefill", _capped_pool_size(trace, num_blocks))
    return sum(cache.touch(request.blocks) for request in trace) / _num_blocks(trace)


def simulate(
    trace: list[TraceRequest],
    cluster: SimulatedCluster,
    costs: CostModel,
    *,
    speed: float = 1,
    seed: int = 0,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    on_routed: Callable[[], object] = lambda: None,
) -> SimulationResult:
    """Replay `trace` on `cluster`, with arrivals `speed` times as fast as they were recorded.

    `chunk_size` is the workers' --chunked-prefill-size, and `seed` seeds the routing policy.
    `on_routed` is called after each request's arrival, for a progress bar.
    """
    clock, route, rng = VirtualClock(), POLICIES[cluster.policy], Random(seed)

    def new_caches(role: str, count: int, num_blocks: int) -> list[SimulatedCache]:
        num_blocks = _capped_pool_size(trace, num_blocks)
        return [SimulatedCache(f"{role}-{n}", role, num_blocks) for n in range(count)]

    def new_policy(cache: SimulatedCache) -> FairSharePolicy[SimulatedJob]:
        return FairSharePolicy(Pacer(chunk_size), cache.num_blocks, BLOCK_TOKENS)

    def hand_off(request: SimulatedRequest) -> None:
        if decodes:
            decodes[request.claims["decode"].worker].submit(request)
        else:
            request.first_token_s = request.last_token_s = clock.now_s

    prefills = {
        cache.view: SimulatedPrefillWorker(cache, new_policy(cache), costs, clock, hand_off)
        for cache in new_caches("prefill", cluster.workers, cluster.blocks)
    }
    decodes = {
        cache.view: SimulatedDecodeWorker(cache, new_policy(cache), costs, clock)
        for cache in new_caches("decode", cluster.decode_workers, cluster.decode_blocks)
    }
    requests = [SimulatedRequest(recorded, recorded.arrival_s / speed) for recorded in trace]
    for request in requests:
        clock.run_until(request.arrival_s)
        prompt = _hashed_prompt(request.recorded)
        # Pick a worker of each role. A `LoadClaim` counts the request in that worker's load.
        for views in filter(None, (list(decodes), list(prefills))):
            request.claims[views[0].role] = LoadClaim(route(views, prompt, rng), prompt, views)
        prefills[request.claims["prefill"].worker].submit(request)
        on_routed()
    clock.run_until(None)

    ttfts_s = [request.first_token_s - request.arrival_s + costs.request_s for request in requests]
    computed = [worker.computed_tokens for worker in prefills.values()]
    figures = {
        **asdict(cluster),
        "requests": len(trace),
        "hit_rate": sum(request.found_blocks for request in requests) / _num_blocks(trace),
        # The tokens that the busiest prefill worker computed, divided by the mean.
        "imbalance": max(computed) * len(computed) / sum(computed),
        **_mean_and_percentiles("ttft", ttfts_s),
        **(_mean_and_percentiles("token_gap", _token_gaps_s(requests)) if decodes else {}),
        "prefill_busy": sum(w.busy_s for w in prefills.values())
        / len(prefills)
        / (clock.now_s or 1),
        "duration_s": clock.now_s,
    }
    return SimulationResult(figures, ttfts_s)


def _hashed_prompt(request: TraceRequest) -> HashedPrompt:
    hashes = list(map(block_hash, page_digests(request.blocks, 1, b"")))
    return HashedPrompt(request.input_tokens, lambda paging: hashes)


def _num_blocks(trace: list[TraceRequest]) -> int:
    return sum(len(request.blocks) for request in trace)


def _capped_pool_size(trace: list[TraceRequest], num_blocks: int) -> int:
    """Cap `num_blocks` at what the whole trace could fill. A larger pool would only cost memory."""
    return min(
        num_blocks, _num_blocks(trace) + sum(r.output_tokens // BLOCK_TOKENS + 2 for r in trace)
    )


def _token_gaps_s(requests: list[SimulatedRequest]) -> list[float]:
    """Each stream's mean gap between two tokens."""
    return [
        max(request.last_token_s - request.first_token_s, 0) / (request.recorded.output_tokens - 1)
        for request in requests
        if request.recorded.output_tokens > 1
    ] or [0.0]


def _mean_and_percentiles(name: str, values_s: list[float]) -> dict[str, float]:
    percentiles = {
        f"{name}_p{percent}_s": float(np.percentile(values_s, percent)) for percent in (50, 90, 99)
    }
    return {f"{name}_mean_s": float(np.mean(values_s)), **percentiles}
