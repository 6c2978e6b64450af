"""Compares `kvrelay serve` and `llama-server` on the same GGUF file, through HTTP on all cores."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from statistics import median

from benchmarks.harness import KVRELAY, NO_SPECULATION, print_table, running
from benchmarks.llama_cpp import FLASH_ATTENTION, LlamaCpp, parse_arguments
from kvrelay.common.machine import usable_cores
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import LoadSettings, RequestTiming, apply_load

Rate = Callable[[list[RequestTiming]], float]


def input_rate(timings: list[RequestTiming]) -> float:
    """Prompt tokens per second, up to the first output token."""
    [timing] = timings
    if timing.cached_tokens > timing.input_tokens // 100:
        raise SystemExit("a prompt whose prefill was to be timed was cached")
    return timing.input_tokens / timing.ttft_s


def stream_rate(timings: list[RequestTiming]) -> float:
    """Output tokens per second, from the first one on."""
    [timing] = timings
    return (timing.output_tokens - 1) / (timing.arrivals_s[-1] - timing.arrivals_s[0])


def total_rate(timings: list[RequestTiming]) -> float:
    """Output tokens per second over the whole run, which includes the prompts' prefill."""
    duration_s = max(t.arrivals_s[-1] for t in timings) - min(t.start_s for t in timings)
    return sum(timing.output_tokens for timing in timings) / duration_s


def _load(requests: int, inputs: int, outputs: int, seed: int | None = None) -> LoadSettings:
    return LoadSettings(requests, inputs, outputs, concurrency=requests, seed=seed)


LOADS: dict[str, tuple[LoadSettings, Rate]] = {
    "Prefill, 512 tokens": (_load(1, 512, 1), input_rate),
    "Prefill, 2,048 tokens": (_load(1, 2048, 1), input_rate),
    "One stream, context 32": (_load(1, 32, 64), stream_rate),
    # With a seed, later rounds find this prompt cached. Its prefill is not timed.
    "One stream, context 4,096": (_load(1, 4096, 64, seed=0), stream_rate),
    "16 streams, 32 in and 32 out": (_load(16, 32, 32), total_rate),
}
WARM_UP = _load(1, 32, 8)


async def measure(url: str, load: LoadSettings, rate: Rate) -> float:
    async with aclosing(EndpointClient(url)) as endpoint:
        timings = await apply_load(endpoint, await endpoint.model_name(), load)
    if short := [timing for timing in timings if timing.output_tokens != load.output_tokens]:
        raise SystemExit(
            f"{url} did not do all the work: {short[0].error or short[0].output_tokens}"
        )
    return rate(timings)


def rates_by_server(
    our_urls: list[str], peer: LlamaCpp, load: LoadSettings, rate: Rate, rounds: int
) -> list[float]:
    """The median rate of each of our servers, and then llama-server's at its best setting."""
    slots = load.num_requests
    shape = ["-np", slots, "-c", slots * (load.input_tokens + 256), "--cache-ram", 0]
    with ExitStack() as stack:
        commands = [
            peer.command("llama-server", flash, usable_cores(), *shape) for flash in FLASH_ATTENTION
        ]
        urls = our_urls + [stack.enter_context(running(c, "/health")).url for c in commands]
        for url in urls:
            asyncio.run(measure(url, WARM_UP, total_rate))
        # Taking turns spreads the machine's noise over all servers.
        results = [[asyncio.run(measure(url, load, rate)) for url in urls] for _ in range(rounds)]
    print([[round(figure, 1) for figure in result] for result in results], flush=True)
    medians = list(map(median, zip(*results, strict=True)))
    return [*medians[: len(our_urls)], max(medians[len(our_urls) :])]


def main() -> None:
    peer, rounds = parse_arguments(__doc__)
    serve, rows = (
        [
            KVRELAY,
            "serve",
            peer.gguf,
            *NO_SPECULATION,
            "--device",
            "cpu",
            "--max-total-tokens",
            8192,
        ],
        [],
    )
    with running([*serve, "--prefill", 0], "/ready") as alone, running(serve, "/ready") as split:
        for name, (load, rate) in LOADS.items():
            *ours, theirs = rates_by_server([alone.url, split.url], peer, load, rate, rounds)
            rows.append([name, f"{theirs:.1f}", *(f"{x:.1f} ({x / theirs:.2f}x)" for x in ours)])
    print_table(
        ["Tokens per second", "llama-server", "kvrelay, one worker", "kvrelay, split"], rows
    )


if __name__ == "__main__":
    main()
