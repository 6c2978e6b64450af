"""Compares `kvrelay serve` and `llama-server` on the same GGUF file, through HTTP on all cores.

Only one server runs at a time. Even an idle cluster takes enough CPU to slow the other server down.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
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


def median_rate(label: str, url: str, name: str, rounds: int) -> float:
    asyncio.run(measure(url, WARM_UP, total_rate))
    rates = [asyncio.run(measure(url, *LOADS[name])) for _ in range(rounds)]
    print(f"{label}. {name}: {[round(rate, 1) for rate in rates]}", flush=True)
    return median(rates)


def our_rates(gguf: Path, num_prefill: int, rounds: int) -> dict[str, float]:
    flags = ["--device", "cpu", "--max-total-tokens", 8192, "--prefill", num_prefill]
    with running([KVRELAY, "serve", gguf, *flags, *NO_SPECULATION], "/ready") as server:
        label = f"kvrelay --prefill {num_prefill}"
        return {name: median_rate(label, server.url, name, rounds) for name in LOADS}


def peer_rate(peer: LlamaCpp, flash: str, name: str, rounds: int) -> float:
    """Start a llama-server that is sized for the load `name`, and measure it."""
    load, _ = LOADS[name]
    shape = ["-np", load.num_requests, "-c", load.num_requests * (load.input_tokens + 256)]
    command = peer.command("llama-server", flash, usable_cores(), *shape, "--cache-ram", 0)
    with running(command, "/health") as server:
        return median_rate(f"llama-server -fa {flash}", server.url, name, rounds)


def main() -> None:
    peer, rounds = parse_arguments(__doc__)
    alone = our_rates(peer.gguf, 0, rounds)
    theirs = {
        name: max(peer_rate(peer, flash, name, rounds) for flash in FLASH_ATTENTION)
        for name in LOADS
    }
    split = our_rates(peer.gguf, 1, rounds)
    rows = [
        [name, f"{best:.1f}", *(f"{o[name]:.1f} ({o[name] / best:.2f}x)" for o in (alone, split))]
        for name, best in theirs.items()
    ]
    headings = ["Tokens per second", "llama-server", "kvrelay, one worker", "kvrelay, split"]
    print_table(headings, rows)


if __name__ == "__main__":
    main()
