"""Compares the throughput of `kvrelay serve --prefill 0` and `llama-server`, on all cores."""

import asyncio
from contextlib import ExitStack, aclosing
from statistics import median

from benchmarks.harness import KVRELAY, MODEL, print_ratios, running
from benchmarks.llama_cpp import FLASH_ATTENTION, parse_arguments
from kvrelay.common.machine import usable_cores
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.synthetic import LoadSettings, apply_load, summarize

# Each load, and the rate that it is judged by.
LOADS = {
    "Long prompts: 2,048 in, 16 out, one at a time (input)": (
        LoadSettings(num_requests=2, input_tokens=2048, output_tokens=16, concurrency=1),
        "input_tokens_per_s",
    ),
    "Batch of 16: 256 in, 128 out (output)": (
        LoadSettings(num_requests=16, input_tokens=256, output_tokens=128, concurrency=16),
        "output_tokens_per_s",
    ),
}
WARM_UP = LoadSettings(num_requests=1, output_tokens=8)


async def measure(url: str, load: LoadSettings, key: str) -> float:
    async with aclosing(EndpointClient(url)) as endpoint:
        model = await endpoint.model_name()
        await apply_load(endpoint, model, WARM_UP)
        timings = await apply_load(endpoint, model, load)
    if short := [timing for timing in timings if timing.output_tokens != load.output_tokens]:
        raise SystemExit(
            f"{url} did not do all the work: {short[0].error or short[0].output_tokens}"
        )
    return float(summarize(timings, load)[key])


def main() -> None:
    peer, rounds = parse_arguments(__doc__)
    ours, theirs = {}, {}
    for name, (load, key) in LOADS.items():
        slots = load.concurrency or 1
        shape = ["-np", slots, "-c", slots * (load.input_tokens + 256)]
        servers: list[tuple[list[object], str]] = [
            ([KVRELAY, "serve", MODEL, "--prefill", 0, "--device", "cpu"], "/ready"),
            *(
                (peer.command("llama-server", flash, usable_cores(), *shape), "/health")
                for flash in FLASH_ATTENTION
            ),
        ]
        with ExitStack() as stack:
            urls = [stack.enter_context(running(*server)).url for server in servers]
            # Taking turns spreads the machine's noise over both.
            results = [
                [asyncio.run(measure(url, load, key)) for url in urls] for _ in range(rounds)
            ]
        print(name, [[round(rate, 1) for rate in result] for result in results], flush=True)
        ours[name], *by_flash = map(median, zip(*results, strict=True))
        theirs[name] = max(by_flash)
    print_ratios("llama-server", ours, theirs, dict.fromkeys(LOADS, 1.5))


if __name__ == "__main__":
    main()
