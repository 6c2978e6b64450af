"""Measures what the host and storage cache tiers save, and what they cost without reuse."""

import asyncio
import random
import sys
import tempfile
import time
from contextlib import aclosing
from statistics import median

import httpx

from benchmarks import chats
from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, new_parser, print_table, running
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import TOKEN_IDS

PREFIX_TOKENS, NEW_TOKENS = 2048, 8
SERVE = [KVRELAY, "serve", MODEL, *NO_SPECULATION]


def tokens(count: int, seed: object) -> list[int]:
    return random.Random(f"{seed}").choices(TOKEN_IDS, k=count)


async def complete(url: str, prompts: list[list[int]], length: int) -> float:
    """Sends the prompts together. Returns the seconds until the last token."""

    async def send(prompt: list[int]) -> None:
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        await endpoint.call("POST", "/v1/completions", body)

    async with aclosing(EndpointClient(url)) as endpoint:
        started_s = time.perf_counter()
        await asyncio.gather(*map(send, prompts))
        return time.perf_counter() - started_s


def hits(url: str, tier: str) -> int:
    """The tokens that were found in `tier`, read once all writes to the tiers have ended."""
    while True:
        workers = httpx.get(f"{url}/cluster", trust_env=False).json()["workers"]
        if not any(worker["pending_writes"] for worker in workers):
            return sum(worker["totals"]["hit_tokens"].get(tier, 0) for worker in workers)
        time.sleep(0.05)


def ttft_s(url: str, prefix: int, tier: str) -> float:
    before, prompt = hits(url, tier), tokens(PREFIX_TOKENS, prefix) + tokens(NEW_TOKENS, tier)
    taken_s = asyncio.run(complete(url, [prompt], 1))
    if (found := hits(url, tier) - before) < 0.99 * PREFIX_TOKENS:
        sys.exit(f"only {found} tokens came from the tier {tier!r}")
    return taken_s


def latencies(rounds: int) -> None:
    """Print the TTFT of a hit in each tier. Two prefixes alternate in a pool that holds one."""
    times_s: dict[str, list[float]] = {"device": [], "host": [], "folder": []}
    with tempfile.TemporaryDirectory() as folder:
        command = [*SERVE, "--max-total-tokens", PREFIX_TOKENS + 16, "--storage-cache", folder]
        command += ["--host-cache-tokens", 4 * PREFIX_TOKENS]
        with running(command, "/ready") as server:
            url, prompts = server.url, [tokens(PREFIX_TOKENS + NEW_TOKENS, n) for n in range(2)]
            times_s["none"] = [asyncio.run(complete(url, [prompt], 1)) for prompt in prompts]
            for turn in range(rounds):
                times_s["host"].append(ttft_s(url, turn % 2, "host"))
                times_s["device"].append(ttft_s(url, turn % 2, "device"))
            for turn in range(rounds):
                httpx.post(f"{url}/flush_cache", trust_env=False).raise_for_status()
                times_s["folder"].append(ttft_s(url, turn % 2, "storage"))
        with running(command, "/ready") as server:
            times_s["folder, first request after a restart"] = [ttft_s(server.url, 0, "storage")]
    device_s = median(times_s["device"])
    rows = [
        [tier, f"{median(each) * 1e3:.0f} ms", f"{median(each) / device_s:.2f}x"]
        for tier, each in times_s.items()
    ]
    print_table(["The prefix is in", "TTFT", "Against the device"], rows)


def overflowing_chats() -> None:
    num_chats, turns = chats.SHAPES[0]
    total = num_chats * (chats.FIRST_TOKENS + turns * (chats.TURN_TOKENS + chats.OUTPUT_TOKENS))
    results = []
    for host_tokens in (0, 2 * total):
        command = [*SERVE, "--max-total-tokens", total // 4, "--host-cache-tokens", host_tokens]
        with running(command, "/ready") as server:
            results.append(asyncio.run(chats.converse(server.url, num_chats, turns, 0)))
    cells = [f"{mean_s:.2f} s, {cached:.0%} cached" for mean_s, cached in results]
    row = [*cells, f"{results[0][0] / results[1][0]:.2f}x"]
    print_table(["Mean TTFT, device alone", "With the host tier", "Ratio (target 3x)"], [row])


def cost(rounds: int) -> None:
    """Print the throughput with and without tiers, on prompts that never hit the cache."""
    with tempfile.TemporaryDirectory() as folder:
        plain = [*SERVE, "--max-total-tokens", 8192]
        tiered = [*plain, "--host-cache-tokens", 32768, "--storage-cache", folder]
        with running(plain, "/ready") as one, running(tiered, "/ready") as other:
            times_s: dict[str, list[float]] = {one.url: [], other.url: []}
            for turn in range(rounds):
                prompts = [tokens(256, (turn, n)) for n in range(8)]
                for url in sorted(times_s, reverse=turn % 2 == 1):
                    started_s = time.perf_counter()
                    asyncio.run(complete(url, prompts, 32))
                    hits(url, "device")  # Called only to wait for the writes to the tiers.
                    times_s[url].append(time.perf_counter() - started_s)
    off, on = (8 * (256 + 32) / median(each) for each in times_s.values())
    row = [f"{off:.0f}", f"{on:.0f}", f"{1 - on / off:.1%}"]
    print_table(["Tokens per second, no tiers", "Both tiers", "Cost (target 5%)"], [row])


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    latencies(args.rounds)
    overflowing_chats()
    cost(args.rounds)


if __name__ == "__main__":
    main()
