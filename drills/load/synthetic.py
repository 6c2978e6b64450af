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

TOKEN_IDS = range(10, 250)  # In every vocabulary, and clear of the usual special tokens.


@dataclass(frozen=True)
class LoadSettings:
    num_requests: int = setting(16, COUNT, "requests to send")
    input_tokens: int = setting(256, COUNT, "random token ids in each prompt")
    output_tokens: int = setting(64, COUNT, "tokens to generate for each")
    rate: float | None = setting(
        None, number(float, 1e-6), "Poisson arrivals per second (default: no pauses)"
    )
    concurrency: int | None = setting(
        None, COUNT, "most requests in flight (default: 4, or no limit with --rate)"
    )
    ttft_limit_s: float = setting(8.0, number(float, 0), "goodput: most seconds to the first token")
    gap_limit_s: float = setting(0.1, number(float, 0), "goodput: most seconds for the p99 gap")
    seed: int | None = setting(
        None, number(int, 0), "of prompts and arrivals (default: new, so that nothing is cached)"
    )


@dataclass
class RequestTiming:
    """One request. Times are seconds on one clock."""

    start_s: float
    arrivals_s: list[float] = field(default_factory=list)  # Of its chunks.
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


async def apply_load(
    endpoint: EndpointClient, model: str, load: LoadSettings
) -> list[RequestTiming]:
    generator = random.Random(load.seed)
    slots = asyncio.Semaphore(load.concurrency or (load.num_requests if load.rate else 4))

    async def send(prompt: list[int]) -> RequestTiming:
        arrived_s = time.perf_counter()
        async with slots:
            # At a given rate, waiting for a slot is part of what the user waits.
            trace = RequestTiming(arrived_s if load.rate else time.perf_counter())
            await send_and_time(endpoint, model, prompt, load.output_tokens, trace)
            return trace

    tasks = []
    for _ in range(load.num_requests):
        tasks.append(asyncio.create_task(send(generator.choices(TOKEN_IDS, k=load.input_tokens))))
        if load.rate and len(tasks) < load.num_requests:
            await asyncio.sleep(generator.expovariate(load.rate))
    return await asyncio.gather(*tasks)


async def send_and_time(
    endpoint: EndpointClient, model: str, prompt: list[int], max_tokens: int, trace: RequestTiming
) -> None:
    trace.input_tokens = len(prompt)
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
                trace.arrivals_s.append(time.perf_counter())
            usage = chunk.get("usage") or {}
            trace.output_tokens = usage.get("completion_tokens", len(trace.arrivals_s))
            details = usage.get("prompt_tokens_details") or {}
            trace.cached_tokens = details.get("cached_tokens") or 0
        if not trace.arrivals_s:
            trace.error = "the stream held no token"
    except KvrelayError as error:
        trace.error = str(error)


def summarize(traces: list[RequestTiming], load: LoadSettings) -> dict[str, Any]:
    done = [trace for trace in traces if not trace.error]
    if not done:
        raise KvrelayError(f"every request failed: {traces[0].error}")
    duration_s = max(t.arrivals_s[-1] for t in done) - min(t.start_s for t in traces)
    good = sum(
        trace.ttft_s <= load.ttft_limit_s and _spread(trace.gaps_s)["p99"] <= load.gap_limit_s
        for trace in done
    )
    input_tokens = sum(trace.input_tokens for trace in done)
    return {
        "requests": len(traces),
        "failed": len(traces) - len(done),
        "errors": sorted({trace.error for trace in traces if trace.error}),
        "duration_s": duration_s,
        "input_tokens_per_s": input_tokens / duration_s,
        "hit_rate": sum(trace.cached_tokens for trace in done) / input_tokens,
        "output_tokens_per_s": sum(trace.output_tokens for trace in done) / duration_s,
        "ttft_s": _spread([trace.ttft_s for trace in done]),
        "inter_token_latency_s": _spread([gap for trace in done for gap in trace.gaps_s]),
        "good_requests": good,
        "goodput_per_s": good / duration_s,
    }


def _spread(values: list[float]) -> dict[str, float]:
    values = values or [0.0]
    ranks = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **ranks}
