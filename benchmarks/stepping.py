"""Helpers that drive an engine directly, with no server, and compute its decode rate."""

import time

from kvrelay.engine.engine import Engine
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Phase, Request

_STALL_S = 600


def run_together(
    engine: Engine, prompts: list[list[int]], params: SamplingParams
) -> list[list[float]]:
    """For each prompt, the seconds from the common start to each of its tokens."""
    requests = [Request(str(i), list(p), len(p), params) for i, p in enumerate(prompts)]
    arrivals_s: list[list[float]] = [[] for _ in requests]
    started_s = stepped_s = time.perf_counter()
    for request in requests:
        engine.scheduler.add(request)
    while not all(request.finish_reason for request in requests):
        engine.scheduler.start_queued_requests()
        if engine.run_batch() is None:
            if time.perf_counter() - stepped_s > _STALL_S:
                raise SystemExit("the engine is stuck")
            continue
        stepped_s = time.perf_counter()
        for request, times_s in zip(requests, arrivals_s, strict=True):
            new = len(request.tokens) - request.num_prompt_tokens - len(times_s)
            times_s += [stepped_s - started_s] * new
    if reasons := {request.finish_reason for request in requests} - {"length"}:
        raise SystemExit(f"a request ended early, with {reasons.pop()}")
    return arrivals_s


def prefill_seconds(engine: Engine, prompts: list[list[int]]) -> float:
    """The time to compute the prompts' KV as a prefill worker does: all but each last token."""
    requests = [Request(str(i), list(p), len(p), None) for i, p in enumerate(prompts)]
    started_s = time.perf_counter()
    for request in requests:
        engine.scheduler.add(request)
    while any(request.phase is not Phase.PREFILLED for request in requests):
        engine.scheduler.start_queued_requests()
        if engine.run_batch() is None:
            raise SystemExit("the engine is stuck")
    seconds = time.perf_counter() - started_s
    for request in requests:
        engine.scheduler.remove(request)
    return seconds


def joint_rate(arrivals_s: list[list[float]], settle: int = 2) -> float:
    """Tokens per second, from when the last stream has `settle` tokens until the first one ends."""
    start_s = max(times_s[:settle][-1] for times_s in arrivals_s)
    stop_s = min(times_s[-1] for times_s in arrivals_s)
    rates = []
    for times_s in arrivals_s:
        # A stream's time runs from one of its tokens to another, so no step is counted in part.
        within_s = [at_s for at_s in times_s if start_s <= at_s <= stop_s]
        if len(set(within_s)) < 2:
            raise SystemExit("the streams never all decoded together. Ask for longer outputs.")
        later = sum(at_s > within_s[0] for at_s in within_s)
        rates.append(later / (within_s[-1] - within_s[0]))
    return sum(rates)
