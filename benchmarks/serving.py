"""Compares kvrelay and `llama-server` on the same GGUF file, through HTTP on all cores.

The servers take turns, which spreads the machine's noise over both. kvrelay runs as one worker and
a router, without Ray, whose idle processes would slow llama-server down during its turns.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.harness import KVRELAY, NO_SPECULATION, free_port, print_table, running
from benchmarks.llama_cpp import FLASH_ATTENTION, LlamaCpp, parse_arguments
from kvrelay.common.config.settings import LOOPBACK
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


@contextmanager
def our_server(gguf: Path) -> Iterator[str]:
    """Start a decode worker, which also computes the prompts, and a router. Yield the URL."""
    port, flags = free_port(), ["--device", "cpu", "--max-total-tokens", 8192, *NO_SPECULATION]
    worker = [KVRELAY.with_name("kvrelay-decode"), gguf, "--port", port, *flags]
    router = [KVRELAY.with_name("kvrelay-router"), gguf, "--decode", f"{LOOPBACK}:{port}"]
    with running(worker, "/ready", "--metrics-port"), running(router, "/ready") as server:
        yield server.url


def compare(our_url: str, peer: LlamaCpp, name: str, rounds: int) -> tuple[float, float]:
    """The median rates on the load `name`: kvrelay's, and llama-server's at its best setting."""
    load, rate = LOADS[name]
    shape = ["-np", load.num_requests, "-c", load.num_requests * (load.input_tokens + 256)]
    urls = [our_url]
    with ExitStack() as stack:
        for flash in FLASH_ATTENTION:
            command = peer.command("llama-server", flash, usable_cores(), *shape, "--cache-ram", 0)
            urls.append(stack.enter_context(running(command, "/health")).url)
        for url in urls:
            asyncio.run(measure(url, WARM_UP, total_rate))
        results = [[asyncio.run(measure(url, load, rate)) for url in urls] for _ in range(rounds)]
    print(name, [[round(figure, 1) for figure in result] for result in results], flush=True)
    ours, *by_flash = map(median, zip(*results, strict=True))
    return ours, max(by_flash)


def main() -> None:
    peer, rounds = parse_arguments(__doc__)
    with our_server(peer.gguf) as url:
        rates = {name: compare(url, peer, name, rounds) for name in LOADS}
    rows = [
        [name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x"]
        for name, (ours, theirs) in rates.items()
    ]
    print_table(["Tokens per second", "kvrelay", "llama-server", "Ratio"], rows)


if __name__ == "__main__":
    main()
