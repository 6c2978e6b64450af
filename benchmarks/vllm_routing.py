"""Measures the router in front of two real vLLM servers on a CPU.

The first table compares routers on chats that overflow one server's cache, but fit in the caches of
two. The second shows how much time the router adds to a request. The first run installs vLLM,
sglang-router and vllm-router: see `other_engines.py`.
"""

import argparse
import asyncio
import os
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median, quantiles

import uvloop
from tokenizers import Tokenizer

from benchmarks import other_engines
from benchmarks.harness import (
    KVRELAY,
    MODEL,
    Server,
    free_port,
    new_parser,
    print_table,
    running,
    word_ids,
)
from benchmarks.light_client import open_stream
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT
from kvrelay.common.model.files import fetch_weights, find_model

OURS, ROUND_ROBIN = "kvrelay", "Round robin"
# Each peer is a router's package and one of its policies.
PEERS = ("sglang-router cache_aware", "vllm-router cache_aware", "vllm-router kv_aware")
USERS = 2  # How many turns are in flight.
SYSTEM_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 64, 28, 4
CACHE_SHARE = 0.62  # A server's cache, as a share of all the chats' final length.
BLOCK_TOKENS = 32  # The smallest block that vLLM has on a CPU.
_TIMEOUT_S = 600

Prompt = str | list[int]


@dataclass(frozen=True)
class VllmServer:
    url: str
    event_port: int
    replay_port: int

    @property
    def url_with_events(self) -> str:
        return f"{self.url}?kv_events=tcp://*:{self.event_port}&replay=tcp://*:{self.replay_port}"


@dataclass(frozen=True)
class Reply:
    ttft_s: float
    total_s: float
    text: str
    prompt_tokens: int
    cached_tokens: int


class Words:
    """Makes random prompts in which each word is one token, and no two prompts share a prefix."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._ids, self._rng = word_ids(), random.Random(0)

    def ids(self, count: int) -> list[int]:
        return self._rng.choices(self._ids, k=count)

    def text(self, count: int) -> str:
        return str(self._tokenizer.decode(self.ids(count)))


async def complete(url: str, prompt: Prompt, max_tokens: int) -> Reply:
    body: dict[str, object] = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens}
    body |= {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    started_s = time.perf_counter()
    async with asyncio.timeout(_TIMEOUT_S):
        stream = await open_stream(url, body)
        await stream.closed.wait()
    chunks = stream.chunks()
    texts = [(at_s, choice["text"]) for at_s, chunk in chunks for choice in chunk["choices"]]
    usage = chunks[-1][1]["usage"]
    if usage["completion_tokens"] != max_tokens:
        raise SystemExit(f"a stream had {usage['completion_tokens']} tokens, not {max_tokens}")
    return Reply(
        texts[0][0] - started_s,
        texts[-1][0] - started_s,
        "".join(text for _, text in texts),
        usage["prompt_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
    )


async def converse(url: str, words: Words, args: argparse.Namespace, seed: int) -> list[Reply]:
    """Every turn of new chats, first turns included. `seed` decides only the order of the turns."""
    system, slots, order = words.text(SYSTEM_TOKENS), asyncio.Semaphore(USERS), random.Random(seed)
    chats = [system + words.text(args.first_tokens) for _ in range(args.chats)]

    async def speak(number: int) -> Reply:
        async with slots:
            chats[number] += words.text(TURN_TOKENS)
            reply = await complete(url, chats[number], OUTPUT_TOKENS)
            chats[number] += reply.text
            return reply

    replies: list[Reply] = []
    for _ in range(args.turns):
        # In a fixed order, round robin would keep each chat on one server by accident.
        replies += await asyncio.gather(*map(speak, order.sample(range(args.chats), args.chats)))
    return replies


async def fill_cache(url: str, words: Words, num_tokens: int) -> None:
    """Warm a server up, so that the first router finds the caches as full as the later ones do."""
    for _ in range(0, num_tokens, 512):
        await complete(url, words.ids(512), OUTPUT_TOKENS)


def compare_routers(
    folder: Path, servers: list[VllmServer], words: Words, args: argparse.Namespace
) -> None:
    replies: dict[str, list[Reply]] = {name: [] for name in (ROUND_ROBIN, *PEERS, OURS)}
    for seed in range(args.rounds):  # Taking turns spreads the machine's noise over all.
        for name, so_far in replies.items():
            with running_router(name, folder, servers) as router:
                so_far += (new := uvloop.run(converse(router.url, words, args, seed)))
            print(f"{name}: {mean(reply.ttft_s for reply in new):.2f} s", flush=True)
    ttfts_s = {name: mean(reply.ttft_s for reply in each) for name, each in replies.items()}
    targets = {ROUND_ROBIN: "2x", **dict.fromkeys(PEERS, "1x"), OURS: ""}
    rows = [
        [
            name,
            f"{ttfts_s[name]:.2f} s",
            f"{sum(r.cached_tokens for r in each) / sum(r.prompt_tokens for r in each):.0%}",
            f"{ttfts_s[name] / ttfts_s[OURS]:.2f}x",
            targets[name],
        ]
        for name, each in replies.items()
    ]
    title = f"{args.chats} chats of {args.turns} turns"
    print_table([title, "Mean TTFT", "Cached", "Ratio to kvrelay", "Target"], rows)


async def in_pairs(
    urls: tuple[str, str], prompt: Prompt, max_tokens: int, count: int
) -> list[tuple[Reply, Reply]]:
    """Send one prompt to each URL in turn. The prompt is cached, as a prefill's time is noisy."""
    for url in urls:
        await complete(url, prompt, 2)
    pairs = []
    for number in range(count):
        turns = urls[::-1] if number % 2 else urls
        replies = {url: await complete(url, prompt, max_tokens) for url in turns}
        pairs.append((replies[urls[0]], replies[urls[1]]))
    return pairs


def measure_added_time(
    folder: Path, server: VllmServer, words: Words, args: argparse.Namespace
) -> None:
    rows, length = [], args.prompt_tokens
    with running_router(OURS, folder, [server]) as router:
        urls = server.url, router.url
        prompts: dict[str, Prompt] = {"text": words.text(length), "token ids": words.ids(length)}
        for kind, prompt in prompts.items():
            pairs = uvloop.run(in_pairs(urls, prompt, 2, args.ttft_pairs))
            times_s = [(direct.ttft_s, routed.ttft_s) for direct, routed in pairs]
            rows.append([f"TTFT, {length:,} tokens as {kind}", *_describe(times_s), "5 ms"])
        pairs = uvloop.run(in_pairs(urls, words.text(64), args.stream_tokens, args.stream_pairs))
        times_s = [(direct.total_s, routed.total_s) for direct, routed in pairs]
        rows.append([f"A stream of {args.stream_tokens} tokens", *_describe(times_s), "3%"])
    print_table(["Median", "vLLM alone", "The router adds", "Quartiles", "Target"], rows)


def _describe(times_s: list[tuple[float, float]]) -> list[str]:
    """Table cells for pairs of a time without the router and a time with it."""
    direct_ms = 1e3 * median(direct_s for direct_s, _ in times_s)
    low, added, high = quantiles(1e3 * (routed_s - direct_s) for direct_s, routed_s in times_s)
    return [
        f"{direct_ms:.1f} ms",
        f"{added:.1f} ms, {added / direct_ms:.1%}",
        f"{low:.1f} to {high:.1f} ms",
    ]


@contextmanager
def running_vllm(folder: Path, cache_tokens: int, dtype: str) -> Iterator[VllmServer]:
    events, replay = free_port(), free_port()
    command: list[object] = ["env", *(f"{k}={v}" for k, v in other_engines.ENVIRONMENT.items())]
    command += other_engines.vllm_command(folder, events, replay)
    command += ["--served-model-name", MODEL, "--dtype", dtype, "--block-size", BLOCK_TOKENS]
    command += ["--num-gpu-blocks-override", cache_tokens // BLOCK_TOKENS + 1]  # One is reserved.
    command += ["--max-model-len", min(cache_tokens // BLOCK_TOKENS * BLOCK_TOKENS, 4096)]
    command.append("--enable-scale-out")  # Without /render, vllm-router ignores what is cached.
    with running(command, "/health") as server:
        yield VllmServer(server.url, events, replay)


def _peer_command(package: str, policy: str, servers: list[VllmServer]) -> list[object]:
    module = f"{package.replace('-', '_')}.launch_router"
    command: list[object] = [other_engines.router_python(package), "-m", module]
    command += ["--policy", policy, "--worker-urls", *(each.url for each in servers)]
    command += ["--host", "127.0.0.1", "--prometheus-port", free_port()]
    if policy == "kv_aware":
        command += ["--kv-event-block-size", BLOCK_TOKENS, "--kv-event-model", MODEL]
        for each in servers:
            source = f"{each.url}=tcp://127.0.0.1"
            command += ["--kv-event-source", f"{source}:{each.event_port}"]
            command += ["--kv-event-replay-source", f"{source}:{each.replay_port}"]
    return command


def running_router(
    name: str, folder: Path, servers: list[VllmServer]
) -> AbstractContextManager[Server]:
    """Only one router runs at a time, because each polls the servers."""
    if name in PEERS:
        package, policy = name.split()
        return running(_peer_command(package, policy, servers), "/readiness")
    command: list[object] = [KVRELAY.with_name("kvrelay-router"), folder]
    command += ["--served-model-name", MODEL]
    command += ["--policy", "round_robin" if name == ROUND_ROBIN else "kv_aware"]
    return running([*command, *(f"--decode={each.url_with_events}" for each in servers)], "/ready")


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    for flag, default, meaning in (
        ("--chats", 6, "the number of chats"),
        ("--turns", 12, "the turns in each chat"),
        ("--first-tokens", 768, "the tokens in a chat's first message"),
        ("--rounds", 4, "how many times each router is measured, with new chats each time"),
        ("--prompt-tokens", 2000, "the prompt's length when measuring the added TTFT"),
        ("--ttft-pairs", 150, "the pairs of a direct and a routed request, for the added TTFT"),
        ("--stream-tokens", 64, "the output's length when measuring the added time of a stream"),
        ("--stream-pairs", 8, "the pairs of a direct and a routed stream"),
    ):
        parser.add_argument(flag, type=count, default=default, help=meaning)
    parser.add_argument("--dtype", default="bfloat16", help="vLLM's dtype; float32 without AVX-512")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    chat_tokens = args.first_tokens + args.turns * (TURN_TOKENS + OUTPUT_TOKENS)
    cache_tokens = int(CACHE_SHARE * args.chats * chat_tokens) + SYSTEM_TOKENS
    if max(args.prompt_tokens, 512, 64 + args.stream_tokens) + 2 * BLOCK_TOKENS > cache_tokens:
        parser.error(f"these chats need a cache of only {cache_tokens} tokens: make them longer")
    if min(args.ttft_pairs, args.stream_pairs) < 2:
        parser.error("quartiles need at least 2 pairs")
    folder = find_model(MODEL, None)
    if not args.in_namespace:  # Download everything first, since the namespace has no network.
        fetch_weights(MODEL, folder)
        other_engines.vllm_python()
        for package in other_engines.ROUTER_VERSIONS:
            other_engines.router_python(package)
        command = [*other_engines.IN_LOOPBACK_NAMESPACE, *sys.orig_argv, "--in-namespace"]
        os.execvpe(command[0], command, {**os.environ, "HF_HUB_OFFLINE": "1"})
    words = Words(folder)
    with ExitStack() as stack:

        def start(_: int) -> VllmServer:
            return stack.enter_context(running_vllm(folder, cache_tokens, args.dtype))

        with ThreadPoolExecutor() as pool:
            servers = list(pool.map(start, range(2)))
            list(pool.map(lambda s: asyncio.run(fill_cache(s.url, words, cache_tokens)), servers))
        compare_routers(folder, servers, words, args)
        measure_added_time(folder, servers[0], words, args)


if __name__ == "__main__":
    main()
