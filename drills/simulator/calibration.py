"""Measures an idle cluster and fits the simulator's `CostModel` to it: `bench --calibrate`."""

import asyncio
import math
import random
import time
from itertools import combinations
from statistics import mean, median

import numpy as np

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS, RequestTiming, send_and_time
from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.drills.simulator.costs import CostModel

_REPEATS = 3
_BATCH_SIZES = (1, 4, 8)
_OUTPUT_TOKENS = 48
_MIN_PROMPT_TOKENS = 256

# One measurement: how many times it incurs each of three costs, and the seconds that it took.
Sample = tuple[list[float], float]


async def calibrate(endpoint: EndpointClient, model: str, longest_prompt: int) -> CostModel:
    """Time decode steps at several batch sizes and prefills of several lengths, and fit both."""
    if longest_prompt < _MIN_PROMPT_TOKENS:
        raise ConfigError(f"calibrating needs --input-tokens of at least {_MIN_PROMPT_TOKENS}")
    device, blocks = await _describe_decode_worker(endpoint)
    chunk_size = EngineSettings().chunk_size(device)

    async def send(prompt: list[int], max_tokens: int) -> RequestTiming:
        await send_and_time(
            endpoint, model, prompt, max_tokens, timing := RequestTiming(time.perf_counter())
        )
        if timing.error:
            raise KvrelayError(timing.error)
        return timing

    # Warm up, and fail early if the longest prompt does not fit.
    await send(_random_prompt(longest_prompt), _OUTPUT_TOKENS)
    steps: list[Sample] = []
    for length in (longest_prompt // 16, longest_prompt):
        prompts = [_random_prompt(length) for _ in range(max(_BATCH_SIZES))]
        # Cache the prompts first, so that their streams start to decode together.
        for prompt in prompts:
            await send(prompt, 1)
        for size in _BATCH_SIZES:
            timings = await asyncio.gather(*(send(p, _OUTPUT_TOKENS) for p in prompts[:size]))
            context = size * (length + _OUTPUT_TOKENS / 2)
            steps.append(([1, size, context], _step_s(timings, length)))
    step_s, stream_s, context_token_s = fit(steps)
    prefills: list[Sample] = []
    for length in (longest_prompt * n // 8 for n in (1, 2, 4, 6, 8)):
        ttft_s = median([(await send(_random_prompt(length), 1)).ttft_s for _ in range(_REPEATS)])
        # Each chunk of the prompt takes a step, and the first token takes one more.
        num_steps = math.ceil(length / chunk_size) + 1
        steps_s = num_steps * step_s + stream_s + context_token_s * length
        prefills.append(([1, length, length**2 / 2], max(ttft_s - steps_s, ttft_s / 2)))
    request_s, prefill_token_s, attention_s = fit(prefills)
    costs = request_s, prefill_token_s, attention_s, step_s, stream_s, context_token_s
    return CostModel(*costs, device=device, blocks=blocks)


def fit(samples: list[Sample]) -> list[float]:
    """Find the non-negative costs that give the least squared relative error.

    There are only three costs, so this tries least squares on every subset of them.
    """
    terms = np.array([[term / seconds for term in row] for row, seconds in samples])
    width, candidates = terms.shape[1], []
    for kept in (list(c) for n in range(1, width + 1) for c in combinations(range(width), n)):
        costs = np.zeros(width)
        costs[kept] = np.linalg.lstsq(terms[:, kept], np.ones(len(terms)))[0]
        if costs.min() >= 0:
            candidates.append((float(np.square(terms @ costs - 1).sum()), costs.tolist()))
    return list(min(candidates)[1])


def _step_s(timings: list[RequestTiming], length: int) -> float:
    """The mean time of a decode step, over the span in which all the streams were running."""
    first_s = max(timing.arrivals_s[0] for timing in timings)
    last_s = min(timing.arrivals_s[-1] for timing in timings)
    together = [[t for t in timing.arrivals_s if first_s <= t <= last_s] for timing in timings]
    if min(map(len, together)) < 4:
        raise ConfigError(
            f"{len(timings)} prompts of {length} tokens did not decode together. "
            "Calibrate an idle cluster whose pools hold them, or lower --input-tokens."
        )
    return mean((times[-1] - times[0]) / (len(times) - 1) for times in together)


async def _describe_decode_worker(endpoint: EndpointClient) -> tuple[str, int]:
    """The kind of device of the cluster's one decode worker, and its pool in 512-token blocks."""
    try:
        workers = (await endpoint.get("/cluster"))["workers"]
    except KvrelayError:
        workers = []  # Not a kvrelay router, so there is no list of workers.
    decodes = [w for w in workers if w["role"] == "decode" and w["state"] == "ready"]
    if len(decodes) > 1:
        raise ConfigError("a batch would spread over the decode workers. Calibrate with only one.")
    if not decodes:
        return CostModel.device, CostModel.blocks
    pool_tokens = decodes[0]["pages"]["total"] * decodes[0]["page_size"]
    return decodes[0]["device"].partition(":")[0], max(pool_tokens // BLOCK_TOKENS, 1)


def _random_prompt(length: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=length)
