"""Compares speculative decoding in `kvrelay serve` and `llama-server`, through HTTP on all cores.

Every server gets each prompt once, so none can draft from its own earlier answer. kvrelay's servers
run side by side and take turns, so that small differences among them show. Each llama-server then
runs alone, because even idle clusters would slow it down.
"""

import asyncio
import json
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.harness import KVRELAY, new_parser, print_table, running
from benchmarks.llama_cpp import FLASH_ATTENTION, LlamaCpp, add_peer_flags, read_peer
from benchmarks.speculation_prompts import EDITS, QUESTIONS, WARM_UP, stories
from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.machine import usable_cores
from kvrelay.common.model.source import open_model
from kvrelay.drills.endpoint import EndpointClient

OFF, DEFAULT, PLAIN_PEER = "kvrelay, off", "kvrelay, default (n-gram)", "llama-server, plain"
BATCH = 16


@dataclass(frozen=True)
class Workload:
    """Chat prompts for each round. A round's prompts are sent at the same time."""

    name: str
    rounds: list[list[str]]
    max_tokens: int
    temperature: float = 0
    servers: tuple[str, ...] | None = None  # None for all.


WORKLOADS = [
    Workload("Editing a file", [[edit] for edit in EDITS], 256),
    Workload("Open chat", [[question] for question in QUESTIONS], 128),
    Workload("Sampled story", stories(1, first=0), 128, 1.0, (OFF, DEFAULT)),
    Workload(f"{BATCH} sampled stories", stories(BATCH, first=3), 48, 1.0, (OFF, DEFAULT)),
]


@dataclass(frozen=True)
class Reply:
    """A streamed reply, and when its pieces of text arrived."""

    pieces: list[str]
    arrivals_s: list[float]
    num_tokens: int
    timings: dict[str, Any]  # llama-server's own report.


@dataclass
class Totals:
    """One server's work on one workload, over all rounds."""

    tokens: int = 0
    duration_s: float = 0  # From sending a round's prompts to the end of its last reply.
    # The same from when every reply of a round has its first piece of text, which leaves out the
    # prefill. A first piece may hold several tokens, and none of them is counted.
    later_tokens: int = 0
    later_s: float = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, replies: list[Reply], start_s: float, tokenizer: Tokenizer) -> None:
        begun_s = max(reply.arrivals_s[0] for reply in replies)
        end_s = max(reply.arrivals_s[-1] for reply in replies)
        self.duration_s += end_s - start_s
        self.later_s += end_s - begun_s
        for reply in replies:
            early = "".join(reply.pieces[: bisect_right(reply.arrivals_s, begun_s)])
            num_early = len(tokenizer.encode(early, add_special_tokens=False))
            self.tokens += reply.num_tokens
            self.later_tokens += reply.num_tokens - num_early

    @property
    def stream_rate(self) -> float:
        return self.later_tokens / self.later_s

    @property
    def request_rate(self) -> float:
        return self.tokens / self.duration_s


async def chat(endpoint: EndpointClient, body: dict[str, Any]) -> Reply:
    pieces, arrivals_s, num_tokens, timings = [], [], 0, {}
    async for chunk in endpoint.stream("/v1/chat/completions", body):
        if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
            pieces.append(text)
            arrivals_s.append(time.perf_counter())
        if usage := chunk.get("usage"):
            num_tokens, timings = usage["completion_tokens"], chunk.get("timings", {})
    if not (pieces and num_tokens):
        raise SystemExit(f"{endpoint.url} gave an empty reply")
    return Reply(pieces, arrivals_s, num_tokens, timings)


async def our_draft_counts(endpoint: EndpointClient) -> tuple[int, int]:
    """The tokens that a kvrelay cluster of one worker has so far drafted, and accepted."""
    [worker] = (await endpoint.get("/cluster"))["workers"]
    return worker["totals"]["draft_tokens"], worker["totals"]["accepted_tokens"]


async def run_round(
    name: str, url: str, load: Workload, prompts: list[str], totals: Totals, tokenizer: Tokenizer
) -> list[str]:
    """Send one round to one server, add its work to `totals`, and return the replies' texts."""
    async with aclosing(EndpointClient(url)) as endpoint:
        common = {
            "model": await endpoint.model_name(),
            "max_tokens": load.max_tokens,
            "temperature": load.temperature,
            "stream_options": {"include_usage": True},
        }
        bodies = [
            {**common, "seed": seed, "messages": [{"role": "user", "content": prompt}]}
            for seed, prompt in enumerate(prompts)
        ]
        is_ours = name.startswith("kvrelay")
        before = await our_draft_counts(endpoint) if is_ours else (0, 0)
        start_s = time.perf_counter()
        replies = await asyncio.gather(*(chat(endpoint, body) for body in bodies))
        totals.add(replies, start_s, tokenizer)
        if is_ours:
            drafted, accepted = await our_draft_counts(endpoint)
        else:
            drafted = sum(reply.timings.get("draft_n", 0) for reply in replies)
            accepted = sum(reply.timings.get("draft_n_accepted", 0) for reply in replies)
    totals.drafted += drafted - before[0]
    totals.accepted += accepted - before[1]
    return ["".join(reply.pieces) for reply in replies]


def warm_up(name: str, url: str, tokenizer: Tokenizer) -> float:
    """Send a short request, and return its tokens per second."""
    load, totals = Workload("warm-up", [[WARM_UP]], 32), Totals()
    asyncio.run(run_round(name, url, load, load.rounds[0], totals, tokenizer))
    return totals.stream_rate


def peer_command(peer: LlamaCpp, flash: str, *mode: object) -> list[object]:
    shape = ["-np", 1, "-c", 2048, "--cache-ram", 0]
    return peer.command("llama-server", flash, usable_cores(), *shape, *mode)


def faster_flash_attention(peer: LlamaCpp, tokenizer: Tokenizer) -> str:
    def rate(flash: str) -> float:
        with running(peer_command(peer, flash), "/health") as server:
            return max(warm_up(PLAIN_PEER, server.url, tokenizer) for _ in range(2))

    return max(FLASH_ATTENTION, key=rate)


@contextmanager
def our_servers(gguf: Path, draft: Path) -> Iterator[dict[str, str]]:
    """Start kvrelay in each mode, and yield the URLs by name."""
    ours: dict[str, list[object]] = {
        OFF: ["--speculative-algorithm", "off"],
        DEFAULT: [],
        "kvrelay, draft model": ["--speculative-draft-model-path", draft],
    }
    serve = [KVRELAY, "serve", gguf, "--device", "cpu", "--prefill", 0]
    with ExitStack() as stack:
        urls = {}
        for name, mode in ours.items():
            command = [*serve, "--max-total-tokens", 4096, *mode]
            urls[name] = stack.enter_context(running(command, "/ready")).url
        yield urls


def peer_modes(draft: Path) -> dict[str, list[object]]:
    simple = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n"]
    with_draft = ["--spec-type", "draft-simple", "-md", draft, "--spec-draft-n-max"]
    return {
        "plain": [],
        "ngram-simple, 3 and 12": [*simple, 3, "--spec-ngram-simple-size-m", 12],
        "ngram-map-k": ["--spec-type", "ngram-map-k"],
        "ngram-mod": ["--spec-type", "ngram-mod"],
        "draft model, 3": [*with_draft, 3],
        "draft model, up to 8": [*with_draft, 8, "--spec-draft-p-min", 0.6],
    }


def measure(
    urls: dict[str, str], load: Workload, num_rounds: int, tokenizer: Tokenizer
) -> dict[str, Totals]:
    """Run a workload on its servers. Exit if speculation changes a reply of kvrelay's."""
    totals, names = (
        defaultdict[str, Totals](Totals),
        [n for n in urls if n in (load.servers or urls)],
    )
    for prompts in load.rounds[:num_rounds]:
        texts = {
            name: asyncio.run(run_round(name, urls[name], load, prompts, totals[name], tokenizer))
            for name in names
        }
        for name, text in texts.items():
            if name.startswith("kvrelay") and text != texts[OFF]:
                raise SystemExit(f"{name} changed a reply:\n{json.dumps([texts[OFF], text])}")
        names.reverse()
    return totals


def report(load: Workload, totals: dict[str, Totals]) -> None:
    off = totals[OFF]
    rows = [
        [
            name,
            f"{each.stream_rate:.1f} ({each.stream_rate / off.stream_rate:.2f}x)",
            f"{each.request_rate:.1f} ({each.request_rate / off.request_rate:.2f}x)",
            str(each.tokens),
            f"{each.accepted} of {each.drafted}",
        ]
        for name, each in totals.items()
    ]
    rates = ["Tokens per second", "With prefill"]
    print_table([load.name, *rates, "Tokens", "Draft tokens accepted"], rows)


def main() -> None:
    parser = new_parser(__doc__)
    add_peer_flags(parser, required=True)
    parser.add_argument("--draft-gguf", type=Path, required=True, help="the draft model")
    parser.add_argument("--rounds", type=int, choices=[1, 2, 3], default=3, help="of new prompts")
    args = parser.parse_args()
    peer = read_peer(args)
    if not args.draft_gguf.is_file():
        raise SystemExit(f"{args.draft_gguf} is missing")
    tokenizer = Tokenizer.from_str(open_model(ModelSettings(str(peer.gguf))).tokenizer)
    flash = faster_flash_attention(peer, tokenizer)
    print(f"llama-server runs with flash attention {flash}", flush=True)
    results: dict[str, dict[str, Totals]] = {load.name: {} for load in WORKLOADS}

    def measure_all(urls: dict[str, str]) -> None:
        for name, url in urls.items():
            warm_up(name, url, tokenizer)
        for load in WORKLOADS:
            results[load.name] |= measure(urls, load, args.rounds, tokenizer)

    with our_servers(peer.gguf, args.draft_gguf) as urls:
        measure_all(urls)
    for name, mode in peer_modes(args.draft_gguf).items():
        with running(peer_command(peer, flash, *mode), "/health") as server:
            measure_all({f"llama-server, {name}": server.url})
    for load in WORKLOADS:
        report(load, results[load.name])
    print("kvrelay's replies were the same in every mode.")


if __name__ == "__main__":
    main()
