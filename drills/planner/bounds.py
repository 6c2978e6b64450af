"""Computes, without simulating, a trace's best possible latencies and its mean load."""

import math
from collections import Counter
from collections.abc import Iterator

from kvrelay.drills.load.goodput import Targets
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import SimulationSettings
from kvrelay.router.sizing.demand import Demand


def why_impossible(
    trace: list[TraceRequest],
    costs: CostModel,
    chunk_size: int,
    targets: Targets,
    attainment: float,
) -> str | None:
    """Why no cluster can make this share of the requests good. None if a large one may.

    The best case is that each request runs alone, and finds every earlier prefix cached.
    """
    steps, misses = costs.steps, Counter[str]()
    ttfts_s, gaps_s, num_good = [], [], 0
    for request, start in zip(trace, _cached_tokens(trace), strict=True):
        stop, num_outputs = request.input_tokens, request.output_tokens
        chunks_s = (
            steps.prefill_s(start, stop) + math.ceil((stop - start) / chunk_size) * steps.step_s
        )
        ttfts_s.append(costs.request_s + chunks_s + steps.decode_step_s(1, stop))
        gaps_s.append(steps.decode_step_s(1, stop + num_outputs - 1) if num_outputs > 1 else 0.0)
        fits = len(request.blocks) <= costs.blocks
        misses.update(
            ttft=ttfts_s[-1] > targets.ttft_s, gap=gaps_s[-1] > targets.itl_s, pool=not fits
        )
        num_good += fits and targets.are_met(ttfts_s[-1], gaps_s[-1])
    if num_good / len(trace) >= attainment:
        return None
    rank = max(math.ceil(attainment * len(trace)) - 1, 0)

    def target_advice(flag: str, target_s: float, values_s: list[float]) -> str:
        least_s = sorted(values_s)[rank]
        advice = f", which must be above {least_s:.3g} s" if least_s > target_s else ""
        return f"miss {flag}{advice}"

    causes = {
        "ttft": target_advice("--ttft-target", targets.ttft_s, ttfts_s),
        "gap": target_advice("--itl-target", targets.itl_s, gaps_s),
        "pool": f"do not fit a worker's pool of {costs.blocks} blocks (--blocks)",
    }
    listed = "; ".join(f"{n / len(trace):.1%} {causes[key]}" for key, n in misses.items() if n)
    return (
        f"no number of workers meets the targets for {attainment * 100:g}% of the requests. Even "
        f"alone on an idle worker, with every earlier prefix cached, {listed}. Relax the targets, "
        "or use faster or larger workers, as with a higher --tp-size."
    )


def mean_demand(
    trace: list[TraceRequest], costs: CostModel, settings: SimulationSettings, targets: Targets
) -> Demand:
    """The trace's mean load, assuming half the cache hits that an unlimited cache would have."""
    steps, prompts_s, streams_s, full_steps_s = costs.steps, 0.0, 0.0, 0.0
    for request, cached in zip(trace, _cached_tokens(trace), strict=True):
        prompts_s += steps.prefill_s(cached // 2, request.input_tokens)
        context = request.input_tokens + request.output_tokens / 2
        streams_s += request.output_tokens * (steps.decode_step_s(1, context) - steps.step_s)
        share = max(context / (costs.blocks * BLOCK_TOKENS), 1 / settings.max_running_requests)
        full_steps_s += request.output_tokens * steps.step_s * share
    span_s = trace[-1].arrival_s / settings.speed + targets.ttft_s
    return Demand(
        prompts_s / span_s,
        streams_s / span_s,
        full_steps_s / span_s,
        running=0,
        waiting=0,
        step_s=steps.step_s,
        itl_target_s=targets.itl_s,
    )


def _cached_tokens(trace: list[TraceRequest]) -> Iterator[int]:
    """For each request, the prompt tokens that a cache of unlimited size would already have."""
    seen: set[int] = set()
    for request in trace:
        yield min(len(seen.intersection(request.blocks)) * BLOCK_TOKENS, request.input_tokens)
        seen.update(request.blocks)
