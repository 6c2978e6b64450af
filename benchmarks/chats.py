"""Compares the routing policies kv_aware and round_robin on multi-turn chats.

The chats overflow one worker's cache, but fit in the caches of two.
"""

import asyncio
import random
import time
from contextlib import aclosing
from statistics import mean
from typing import Any

from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, print_table, running
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS

SHAPES = ((8, 6), (6, 12))  # (number of chats, turns in each)
USERS = 2
SYSTEM_TOKENS, FIRST_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 64, 384, 48, 16
POOL_SHARE = 0.58  # A worker's KV pool, as a share of all the chats' final length.
POLICIES = ("round_robin", "kv_aware")


async def converse(url: str, num_chats: int, turns: int, seed: int) -> tuple[float, float]:
    """The mean TTFT of every turn, first turns included, and the share of tokens found cached."""
    rng = random.Random(seed)
    system = rng.choices(TOKEN_IDS, k=SYSTEM_TOKENS)
    chats = [list(system) for _ in range(num_chats)]
    ttfts_s: list[float] = []
    usages: list[dict[str, Any]] = []

    async def speak(chat: list[int]) -> None:
        body = {"prompt": list(chat), "max_tokens": OUTPUT_TOKENS, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        body |= {"stream_options": {"include_usage": True}}
        async with slots:
            started_s, arrivals_s = time.perf_counter(), []
            async for chunk in endpoint.stream("/v1/completions", body):
                arrivals_s.append(time.perf_counter())
                chat += [token for choice in chunk["choices"] for token in choice["token_ids"]]
            ttfts_s.append(arrivals_s[0] - started_s)
            usages.append(chunk["usage"])

    slots = asyncio.Semaphore(USERS)
    async with aclosing(EndpointClient(url)) as endpoint:
        for turn in range(turns):
            for chat in chats:
                chat += rng.choices(
                    TOKEN_IDS, k=TURN_TOKENS if turn else FIRST_TOKENS + TURN_TOKENS
                )
            # In a fixed order, round robin would keep each chat on one worker by accident.
            await asyncio.gather(*map(speak, rng.sample(chats, num_chats)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return mean(ttfts_s), cached / sum(usage["prompt_tokens"] for usage in usages)


def compare(num_chats: int, turns: int) -> list[str]:
    total = num_chats * (FIRST_TOKENS + turns * (TURN_TOKENS + OUTPUT_TOKENS))
    shape = ["--prefill", 2, "--decode", 2, "--max-total-tokens", int(POOL_SHARE * total)]
    commands = [
        [KVRELAY, "serve", MODEL, *NO_SPECULATION, *shape, "--policy", policy]
        for policy in POLICIES
    ]
    with running(commands[0], "/ready") as one, running(commands[1], "/ready") as other:
        # The second round finds the caches full of the first's chats.
        rounds = [
            [asyncio.run(converse(server.url, num_chats, turns, seed)) for server in (one, other)]
            for seed in range(2)
        ]
    (blind_s, blind_cached), (aware_s, aware_cached) = (
        map(mean, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
    )
    return [
        f"{num_chats} of {turns} turns",
        f"{blind_s:.2f} s, {blind_cached:.0%} cached",
        f"{aware_s:.2f} s, {aware_cached:.0%} cached",
        f"{blind_s / aware_s:.2f}x",
    ]


def main() -> None:
    rows = [compare(*shape) for shape in SHAPES]
    print_table(["Chats", *(f"Mean TTFT, {p}" for p in POLICIES), "Ratio (target 2x)"], rows)


if __name__ == "__main__":
    main()
