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
    block_tokens: int = setting(
        16,
        number(int, 4, BLOCK_TOKENS),
        "--trace: tokens for each block of 512; outputs shrink too",
    )
    speed: float = setting(1.0, number(float, 1e-6), "--trace: how many times faster it arrives")


def scale_down(request: TraceRequest, block_tokens: int, seed: int) -> tuple[list[int], int]:
    """A prompt that shares a prefix with another exactly as their blocks do, and `max_tokens`."""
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
    seed = random.getrandbits(64) if load.seed is None else load.seed
    context = (await endpoint.get("/v1/models"))["data"][0].get("max_model_len") or sys.maxsize
    slots = asyncio.Semaphore(load.concurrency or _MAX_IN_FLIGHT)
    traces, num_cut = [], 0
    start_s = reported_s = time.perf_counter()
    async with asyncio.TaskGroup() as sending:
        for request in requests:
            prompt, max_tokens = scale_down(request, settings.block_tokens, seed)
            if len(prompt) + max_tokens > context:
                max_tokens, num_cut = min(max_tokens, context // 2), num_cut + 1
                prompt = prompt[: context - max_tokens]
            # A request that is sent late has waited too.
            traces.append(trace := RequestTiming(start_s + request.arrival_s / settings.speed))
            await asyncio.sleep(trace.start_s - time.perf_counter())
            await slots.acquire()
            sent = sending.create_task(send_and_time(endpoint, model, prompt, max_tokens, trace))
            sent.add_done_callback(lambda _: slots.release())
            if time.perf_counter() - reported_s > _REPORT_EVERY_S:
                reported_s = time.perf_counter()
                print(f"sent {len(traces)} of {len(requests)} requests", file=sys.stderr)
    if num_cut:
        print(f"{num_cut} requests were cut to the context length of {context}", file=sys.stderr)
    return traces
