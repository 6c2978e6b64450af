"""Measures the pause that a client sees when its decode worker is killed, stopped or stuck."""

import asyncio
import os
import random
import signal
import time
from contextlib import aclosing
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, print_table, running
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS, RequestTiming, send_and_time

PROMPT_TOKENS, FAULT_AT_TOKEN, ROUNDS = 1024, 64, 3


async def workers_when_ready(endpoint: EndpointClient) -> dict[str, Any]:
    async with asyncio.timeout(120):
        while True:
            workers = {each["id"]: each for each in (await endpoint.get("/cluster"))["workers"]}
            if all(worker["state"] == "ready" for worker in workers.values()):
                return workers
            await asyncio.sleep(0.5)


async def recompute_s(endpoint: EndpointClient) -> float:
    """The time that a failover must spend on recomputing the interrupted stream's output.

    That is the TTFT of a prompt which is cached except for its last `FAULT_AT_TOKEN` tokens.
    """
    prompt = random.choices(TOKEN_IDS, k=PROMPT_TOKENS + FAULT_AT_TOKEN)
    for tokens in (prompt[:PROMPT_TOKENS], prompt):
        await send_and_time(
            endpoint, MODEL, tokens, 1, timing := RequestTiming(time.perf_counter())
        )
    return timing.ttft_s


async def pause_s(endpoint: EndpointClient, fault: str) -> float:
    [pid] = (await workers_when_ready(endpoint))["decode-0"]["pids"]
    if fault == "stuck":
        body = {"point": "step", "action": "delay", "skip": FAULT_AT_TOKEN, "delay_s": 60}
        await endpoint.call("POST", "/workers/decode-0/faults", body)
    prompt, arrivals_s = random.choices(TOKEN_IDS, k=PROMPT_TOKENS), []
    body = {"prompt": prompt, "max_tokens": 2 * FAULT_AT_TOKEN, "ignore_eos": True}
    try:
        async for _ in endpoint.stream("/v1/completions", body, {"x-kvrelay-prefer": "decode-0"}):
            arrivals_s.append(time.perf_counter())
            if len(arrivals_s) == FAULT_AT_TOKEN and fault != "stuck":
                os.kill(pid, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    finally:
        if fault == "stopped":
            os.kill(pid, signal.SIGCONT)
    if fault == "stuck":
        await endpoint.call("DELETE", "/workers/decode-0/faults")
    return max(later - earlier for earlier, later in pairwise(arrivals_s))


async def measure(url: str) -> list[list[str]]:
    rows = []
    async with aclosing(EndpointClient(url)) as endpoint:
        recomputing_s = median([await recompute_s(endpoint) for _ in range(ROUNDS)])
        for fault, target in (("killed", "1 s"), ("stopped", "5 s"), ("stuck", "5 s")):
            worst_s = max([await pause_s(endpoint, fault) for _ in range(ROUNDS)])
            seconds = (worst_s, recomputing_s, worst_s - recomputing_s)
            rows.append([fault, *(f"{each:.2f}" for each in seconds), target])
    return rows


def main() -> None:
    command: list[object] = [
        KVRELAY,
        "serve",
        MODEL,
        *NO_SPECULATION,
        "--decode",
        2,
        "--enable-fault-injection",
    ]
    with running(command, "/ready") as server:
        rows = asyncio.run(measure(server.url))
    headings = ["The worker is", "Longest pause, s", "Recomputing alone, s", "Difference, s"]
    print_table([*headings, "Target"], rows)


if __name__ == "__main__":
    main()
