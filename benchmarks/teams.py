"""Measures how much a team that floods the cluster raises a quiet team's time to first token.

The quiet team sends the same number of requests, at the same times, in each row. The flood is a
crowd of clients that each send a new request as soon as the last has ended. No prompt repeats.
"""

import argparse
import asyncio
import math
import random
import shlex
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.harness import (
    KVRELAY,
    MODEL,
    NO_SPECULATION,
    new_parser,
    print_table,
    running,
    word_ids,
)
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, number

_QUIET = "quiet"  # Each team's key is its name.
_QUIET_OUTPUT_TOKENS = 8
_IDLE_TIMEOUT_S = 120
_TARGET_RATIO = 2


class Clients:
    """The clients of all the teams."""

    def __init__(self, http: httpx.AsyncClient, args: argparse.Namespace) -> None:
        self._http = http
        self._args = args
        self._words = word_ids()
        self._rng = random.Random(args.seed)

    async def measure(self, flood_key: str | None) -> tuple[list[float], Counter[str]]:
        """Return the quiet team's TTFTs, and how many of the flood's requests had each outcome."""
        args, outcomes = self._args, Counter[str]()
        async with asyncio.TaskGroup() as tasks:
            num_clients = args.flood_clients if flood_key else 0
            flood = [
                tasks.create_task(self._flood(flood_key, outcomes)) for _ in range(num_clients)
            ]
            await asyncio.sleep(args.interval)
            # The jitter keeps the arrivals from falling into step with the workers.
            jitter = random.Random(args.seed).random
            starts_s = [(each + jitter() / 2) * args.interval for each in range(args.requests)]
            ttfts_s = await asyncio.gather(*map(self.quiet_request, starts_s))
            for client in flood:
                client.cancel()
        await self._wait_until_idle()
        return sorted(ttfts_s), outcomes

    async def quiet_request(self, delay_s: float) -> float:
        """The request's TTFT, which is infinite if it was refused or ran out of --patience."""
        await asyncio.sleep(delay_s)
        body = self._body(self._args.quiet_prompt_tokens, _QUIET_OUTPUT_TOKENS) | {"stream": True}
        start_s, ttft_s = time.perf_counter(), math.inf
        try:
            async with (
                asyncio.timeout(self._args.patience),
                self._http.stream(
                    "POST", "/v1/completions", json=body, headers=_key(_QUIET)
                ) as reply,
            ):
                if reply.status_code != 429:
                    async for line in reply.raise_for_status().aiter_lines():
                        if line.startswith('data: {"error"'):
                            raise RuntimeError(f"a stream of the quiet team failed: {line}")
                        if line.startswith("data: {"):
                            ttft_s = min(ttft_s, time.perf_counter() - start_s)
        except TimeoutError:
            pass
        return ttft_s

    async def _flood(self, key: str | None, outcomes: Counter[str]) -> None:
        """One client of the flood. Like OpenAI's and Anthropic's clients, it obeys Retry-After."""
        while True:
            body = self._body(self._args.flood_prompt_tokens, self._args.flood_output_tokens)
            reply = await self._http.post("/v1/completions", json=body, headers=_key(key))
            if reply.status_code == 429:
                outcomes["refused"] += 1
                await asyncio.sleep(int(reply.headers["retry-after"]) * self._rng.uniform(1, 1.5))
            else:
                reply.raise_for_status()
                outcomes["served"] += 1

    def _body(self, prompt_tokens: int, output_tokens: int) -> dict[str, object]:
        prompt = self._rng.choices(self._words, k=prompt_tokens)
        return {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}

    async def _wait_until_idle(self) -> None:
        async with asyncio.timeout(_IDLE_TIMEOUT_S):
            while True:
                state = (await self._http.get("/cluster", headers=_key(_QUIET))).json()
                busy = (worker["running"] + worker["waiting"] for worker in state["workers"])
                if not state["router"]["requests"] and not any(busy):
                    return
                await asyncio.sleep(0.1)


def _key(team: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {team}"}


def _percentile(sorted_values: list[float], share: float) -> float:
    return sorted_values[math.ceil(share * len(sorted_values)) - 1]


async def _measure_rows(url: str, args: argparse.Namespace) -> list[list[str]]:
    floods = {
        "None": None,
        f"Another team, max-concurrent-requests: {args.flood_limit}": "limited",
        "Another team, no limit": "unlimited",
        "The quiet team's own key": _QUIET,
    }
    limits, rows = httpx.Limits(max_connections=None), []
    async with httpx.AsyncClient(
        base_url=url, trust_env=False, timeout=None, limits=limits
    ) as http:
        clients, alone_s = Clients(http, args), math.inf
        for _ in range(3):  # Warm up.
            await clients.quiet_request(0)
        for name, key in floods.items():
            ttfts_s, outcomes = await clients.measure(key)
            p50_s, p90_s = _percentile(ttfts_s, 0.5), _percentile(ttfts_s, 0.9)
            alone_s = alone_s if key else p90_s
            if math.isinf(alone_s):
                sys.exit("even alone, the quiet team ran out of --patience. Raise --interval")
            cells = [f"{s:.2f} s" if math.isfinite(s) else "no token" for s in (p50_s, p90_s)]
            cells.append(f"{p90_s / alone_s:.2f}x" if math.isfinite(p90_s) else "-")
            cells.append(f"{ttfts_s.count(math.inf)} of {len(ttfts_s)}")
            rows.append([name, *cells, str(outcomes["served"]), str(outcomes["refused"])])
    return rows


def main() -> None:
    parser = new_parser(__doc__)
    count, seconds = flag_type(COUNT), flag_type(number(float, 0.01))
    add = parser.add_argument
    add("--prefill", type=flag_type(number(int, 0)), default=1, help="prefill workers")
    add("--decode", type=count, default=1, help="decode workers")
    add(
        "--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--itl-target 0.2'"
    )
    add("--requests", type=count, default=25, help="requests of the quiet team in each row")
    add("--interval", type=seconds, default=2.0, help="mean seconds between those requests")
    add("--patience", type=seconds, default=30.0, help="seconds that a quiet request waits")
    add("--quiet-prompt-tokens", type=count, default=256, help="of each quiet request")
    add("--flood-clients", type=count, default=64, help="concurrent clients of the flood")
    add("--flood-limit", type=count, default=4, help="the limited team's max-concurrent-requests")
    add("--flood-prompt-tokens", type=count, default=512, help="of each request of the flood")
    add("--flood-output-tokens", type=count, default=64, help="of each request of the flood")
    add("--seed", type=int, default=0, help="of the prompts and the arrival times")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (keys_file := Path(folder, "teams.yaml")).write_text(
            f"{_QUIET}: {{key: {_QUIET}}}\n"
            f"limited: {{key: limited, max-concurrent-requests: {args.flood_limit}}}\n"
            "unlimited: {key: unlimited}\n"
        )
        shape = "--prefill", args.prefill, "--decode", args.decode
        flags = *shape, *NO_SPECULATION, "--api-keys-file", keys_file, *args.serve_flags
        with running([KVRELAY, "serve", MODEL, *flags], "/ready") as server:
            rows = asyncio.run(_measure_rows(server.url, args))
    ratio = f"p90 against no flood (target for another team's flood: {_TARGET_RATIO}x)"
    quiet = ["Quiet p50 TTFT", "Quiet p90 TTFT", ratio, f"No token in {args.patience:g} s"]
    print_table(["Flood", *quiet, "Flood served", "Flood's 429s"], rows)


if __name__ == "__main__":
    main()
