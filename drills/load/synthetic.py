"""Sends synthetic requests to an OpenAI endpoint, and measures what its clients would see."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from kvrelay.common.config.settings import COUNT, number, setting
from kvrelay.common.errors import KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.goodput import Targets

TOKEN_IDS = range(10, 250)  # Ids that every vocabulary has, and that are rarely special tokens.


@dataclass(frozen=True)
class LoadSettings:
    """The load that `kvrelay bench` sends."""

    num_requests: int = setting(16, COUNT, "requests to send")
    input_tokens: int = setting(256, COUNT, "random token ids in each prompt")
    output_tokens: int = setting(64, COUNT, "tokens to generate for each")
    rate: float | None = setting(
        None, number(float, 1e-6), "Poisson arrivals per second (default: no pauses)"
    )
    concurrency: int | None = setting(
        None, COUNT, "most requests in flight (default: 4, or no limit with --rate)"
    )
    seed: int | None = setting(
        None, number(int, 0), "of prompts and arrivals (default: new, so that nothing is cached)"
    )


@dataclass
class RequestTiming:
    """What a client measured of one request. Times are from `time.perf_counter`."""

    start_s: float
    arrivals_s: list[float] = field(default_factory=list)  # When each chunk of the reply came.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0] - self.start_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals_s)]

    @property
    def longest_gap_s(self) -> float:
        return max(self.gaps_s, default=0.0)


async def apply_load(
    endpoint: EndpointClient, model: str, load: LoadSettings
) -> list[RequestTiming]:
    """Send the random prompts that `load` describes, and return the timing of each."""
    generator = random.Random(load.seed)
    slots = asyncio.Semaphore(load.concurrency or (load.num_requests if load.rate else 4))

    async def send(prompt: list[int]) -> RequestTiming:
        arrived_s = time.perf_counter()
        async with slots:
            # With --rate, the wait for a free slot counts toward the request's TTFT.
            timing = RequestTiming(arrived_s if load.rate else time.perf_counter())
            await send_and_time(endpoint, model, prompt, load.output_tokens, timing)
            return timing

    tasks = []
    for _ in range(load.num_requests):
        tasks.append(asyncio.create_task(send(generator.choices(TOKEN_IDS, k=load.input_tokens))))
        if load.rate and len(tasks) < load.num_requests:
            await asyncio.sleep(generator.expovariate(load.rate))
    return await asyncio.gather(*tasks)


async def send_and_time(
    endpoint: EndpointClient, model: str, prompt: list[int], max_tokens: int, timing: RequestTiming
) -> None:
    """Stream one completion, and record its timing, usage and any error in `timing`."""
    timing.input_tokens = len(prompt)
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    try:
        async for chunk in endpoint.stream("/v1/completions", body):
            if chunk.get("choices"):
                timing.arrivals_s.append(time.perf_counter())
            usage = chunk.get("usage") or {}
            timing.output_tokens = usage.get("completion_tokens", len(timing.arrivals_s))
            details = usage.get("prompt_tokens_details") or {}
            timing.cached_tokens = details.get("cached_tokens") or 0
        if not timing.arrivals_s:
            timing.error = "the stream held no token"
    except KvrelayError as error:
        timing.error = str(error)


def summarize(timings: list[RequestTiming], targets: Targets) -> dict[str, Any]:
    """Compute the report of `kvrelay bench`. A request that failed counts as not good."""
    done = [timing for timing in timings if not timing.error]
    if not done:
        raise KvrelayError(f"every request failed: {timings[0].error}")
    duration_s = max(t.arrivals_s[-1] for t in done) - min(t.start_s for t in timings)
    num_good = sum(targets.are_met(timing.ttft_s, timing.longest_gap_s) for timing in done)
    input_tokens = sum(timing.input_tokens for timing in done)
    return {
        "requests": len(timings),
        "failed": len(timings) - len(done),
        "errors": sorted({timing.error for timing in timings if timing.error}),
        "duration_s": duration_s,
        "input_tokens_per_s": input_tokens / duration_s,
        "hit_rate": sum(timing.cached_tokens for timing in done) / input_tokens,
        "output_tokens_per_s": sum(timing.output_tokens for timing in done) / duration_s,
        "ttft_s": _mean_and_percentiles([timing.ttft_s for timing in done]),
        "inter_token_latency_s": _mean_and_percentiles(
            [gap for timing in done for gap in timing.gaps_s]
        ),
        "longest_gap_s": _mean_and_percentiles([timing.longest_gap_s for timing in done]),
        "ttft_target_s": targets.ttft_s,
        "itl_target_s": targets.itl_s,
        "missed_ttft_target": sum(timing.ttft_s > targets.ttft_s for timing in done),
        "missed_itl_target": sum(timing.longest_gap_s > targets.itl_s for timing in done),
        "good_requests": num_good,
        "attainment": num_good / len(timings),
        "goodput_per_s": num_good / duration_s,
    }


def _mean_and_percentiles(values: list[float]) -> dict[str, float]:
    values = values or [0.0]
    percentiles = {f"p{percent}": float(np.percentile(values, percent)) for percent in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **percentiles, "max": max(values)}
