"""Sends a trace's requests, scaled down, to an OpenAI endpoint."""

import asyncio
import math
import random
import sys
import time
from dataclasses import dataclass

from kvrelay.common.config.settings import number, setting
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS, LoadSettings, RequestTiming, send_and_time
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest

_MAX_IN_FLIGHT = 512
_REPORT_EVERY_S = 10


@dataclass(frozen=True)
class ReplaySettings:
    """How `kvrelay bench --trace` scales a trace's lengths and times."""

    block_tokens: int = setting(
        16,
        number(int, 4, BLOCK_TOKENS),
        "--trace: tokens for each block of 512; outputs shrink too",
    )
    speed: float = setting(1.0, number(float, 1e-6), "--trace: how many times faster it arrives")


def scale_down(request: TraceRequest, block_tokens: int, seed: int) -> tuple[list[int], int]:
    """Return a prompt and `max_tokens` for a request, scaled down from the trace's lengths.

    Each 512-token block of the trace becomes `block_tokens` tokens. A block's tokens depend only on
    its id and the seed, so two prompts share a prefix exactly where the trace says that they do.
    """
    scale, tokens = block_tokens / BLOCK_TOKENS, []
    length = math.ceil(request.input_tokens * scale)
    for block in request.blocks:
        tokens += random.Random(f"{seed} {block}").choices(TOKEN_IDS, k=block_tokens)
    return tokens[:length], max(round(request.output_tokens * scale), 1)


async def replay(
    endpoint: EndpointClient,
    model: str,
    requests: list[TraceRequest],
    load: LoadSettings,
    settings: ReplaySettings,
) -> list[RequestTiming]:
    """Send each request at its time in the trace, and return the timings of all.

    A request that exceeds the model's context length is truncated to fit.
    """
    seed = random.getrandbits(64) if load.seed is None else load.seed
    context_length = (await endpoint.get("/v1/models"))["data"][0].get(
        "max_model_len"
    ) or sys.maxsize
    slots = asyncio.Semaphore(load.concurrency or _MAX_IN_FLIGHT)
    timings, num_truncated = [], 0
    start_s = reported_s = time.perf_counter()
    async with asyncio.TaskGroup() as sending:
        for request in requests:
            prompt, max_tokens = scale_down(request, settings.block_tokens, seed)
            if len(prompt) + max_tokens > context_length:
                max_tokens, num_truncated = min(max_tokens, context_length // 2), num_truncated + 1
                prompt = prompt[: context_length - max_tokens]
            # Time the request from when it was due, so that a late send counts as waiting.
            timings.append(timing := RequestTiming(start_s + request.arrival_s / settings.speed))
            await asyncio.sleep(timing.start_s - time.perf_counter())
            await slots.acquire()
            sent = sending.create_task(send_and_time(endpoint, model, prompt, max_tokens, timing))
            sent.add_done_callback(lambda _: slots.release())
            if time.perf_counter() - reported_s > _REPORT_EVERY_S:
                reported_s = time.perf_counter()
                print(f"sent {len(timings)} of {len(requests)} requests", file=sys.stderr)
    if num_truncated:
        print(
            f"{num_truncated} requests were cut to the context length of {context_length}",
            file=sys.stderr,
        )
    return timings
