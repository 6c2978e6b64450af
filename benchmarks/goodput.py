"""Compares the goodput of disaggregated kvrelay, `--prefill 0` and `llama-server`.

Goodput is the highest rate of Poisson arrivals at which 90% of requests meet the limits on TTFT and
on the p99 gap between tokens. Two probes run first: a *lone* request on the idle server, and the
*overlap*, in which a long prompt arrives while streams are decoding. Each server gets all cores.
"""

import argparse
import asyncio
import gc
import sys
import time
from dataclasses import dataclass, fields
from fnmatch import fnmatch
from pathlib import Path

import openai

from benchmarks.goodput_client import GoodputClient
from benchmarks.goodput_report import GoodputResults, SettingResult, Trial, load, plot, report, save
from benchmarks.goodput_rules import Workload, grid, highest_rate, is_good, p99, pauses_s
from benchmarks.harness import (
    KVRELAY,
    MODEL,
    NO_SPECULATION,
    describe_machine,
    new_parser,
    running,
    word_ids,
)
from benchmarks.llama_cpp import add_peer_flags, read_peer
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, number
from kvrelay.common.machine import usable_cores

_SILENCE_TIMEOUT_S = 300


@dataclass(frozen=True)
class ServerSetting:
    """One server configuration to measure."""

    family: str  # "split" (disaggregated kvrelay), "colocated" (--prefill 0) or "llama".
    chunk: int | None = None  # Prompt tokens per step. None keeps the server's default.

    @property
    def key(self) -> str:
        return f"{self.family}-{self.chunk}" if self.chunk else self.family


def server_of(setting: ServerSetting, args: argparse.Namespace) -> tuple[list[object], str]:
    """Return the setting's server command, and the HTTP path that says when it is ready."""
    if setting.family == "llama":
        context = max(args.input_tokens, args.stream_input_tokens) + args.output_tokens + 16
        slots = max(args.slots, args.streams + 1)
        flags = ["-b", setting.chunk, "-ub", setting.chunk, "-np", slots, "-c", slots * context]
        flags += ["--no-cache-prompt", "--cache-ram", 0]
        return read_peer(args).command("llama-server", "on", usable_cores(), *flags), "/health"
    command: list[object] = [KVRELAY, "serve", MODEL, *NO_SPECULATION, "--device", "cpu"]
    if setting.family == "colocated":
        command += ["--prefill", 0, "--chunked-prefill-size", setting.chunk]
    return command, "/ready"


async def measure(
    url: str, setting: ServerSetting, work: Workload, args: argparse.Namespace
) -> SettingResult:
    async with openai.AsyncOpenAI(
        base_url=f"{url}/v1",
        api_key="none",
        max_retries=0,
        timeout=_SILENCE_TIMEOUT_S,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    ) as api:
        client = GoodputClient(api, MODEL, work, word_ids(), args.seed)
        await client.warm_up()
        # A full collection in this client would look like a gap in the server's output.
        gc.freeze()
        for _ in range(args.lone_tries):
            lone = await client.lone()
            _say(setting, f"lone: {lone.ttft_s:.2f} s, {p99(lone.gaps_s) * 1e3:.0f} ms")
            if is_good(lone, work):
                break
        result = SettingResult(
            setting.family, setting.chunk, lone, *await client.overlap(), trials=[]
        )
        _say(setting, f"overlap: {result.prompt.ttft_s:.2f} s, {result.gap_s * 1e3:.0f} ms")

        async def holds(rate: float) -> bool:
            schedule = pauses_s(args.requests, rate, args.seed)
            held, timings = await client.poisson(schedule, lone if args.assume_lone else None)
            result.trials.append(Trial(rate, held, timings))
            sent = sum(not timing.assumed for timing in timings)
            _say(setting, f"{rate:.3g} a second {'holds' if held else 'fails'}, with {sent} sent")
            return held

        if args.steps and is_good(lone, work):
            await highest_rate(grid(args.low_rate, args.high_rate, args.steps), holds)
        return result


def _say(setting: ServerSetting, text: str) -> None:
    print(time.strftime("%X"), setting.key, text, flush=True)


def parse_arguments() -> tuple[argparse.Namespace, list[ServerSetting]]:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    positive, several = flag_type(number(float, 1e-6)), flag_type(number(int, 2))
    add, sizes = parser.add_argument, [32 << power for power in range(7)]
    add_peer_flags(parser, required=False)
    add("--out", type=Path, default=Path("build/goodput.json"), help="the plot goes beside it")
    add("--only", nargs="*", help="add these to --out, as in split 'llama-*' colocated-64")
    add("--chunks", type=count, nargs="+", default=sizes, help="-b and -ub, and our chunk size")
    add("--input-tokens", type=count, default=2048, help="of each prompt")
    add("--output-tokens", type=several, default=128, help="of each reply")
    add("--ttft-limit-s", type=positive, default=8.0, help="of a good request")
    add("--gap-limit-s", type=positive, default=0.1, help="for a good request's p99 gap")
    add("--streams", type=count, default=2, help="that run when the overlap's prompt arrives")
    add("--stream-input-tokens", type=count, default=32, help="of each of those")
    add("--lone-tries", type=count, default=2, help="lone misses that make the goodput 0")
    add("--requests", type=several, default=20, help="at each rate")
    add("--low-rate", type=positive, default=0.005, help="requests per second")
    add("--high-rate", type=positive, default=0.25, help="requests per second")
    add("--steps", type=flag_type(number(int, 0, 10)), default=4, help="of bisection; 0 for none")
    add("--assume-lone", action="store_true", help="send no request that would be alone")
    add("--slots", type=count, default=8, help="of llama-server")
    add("--seed", type=int, default=0, help="of the arrivals and the prompts")
    args = parser.parse_args()
    if args.low_rate > args.high_rate:
        parser.error("--low-rate is above --high-rate")
    settings = [ServerSetting("split")]
    settings += [
        ServerSetting(family, size) for size in args.chunks for family in ("llama", "colocated")
    ]
    if args.only is not None:
        for pattern in (p for p in args.only if not any(fnmatch(s.key, p) for s in settings)):
            parser.error(f"{pattern} is none of {', '.join(s.key for s in settings)}")
        settings = [s for s in settings if any(fnmatch(s.key, p) for p in args.only)]
    if any(setting.family == "llama" for setting in settings):
        read_peer(args)
    return args, settings


def main() -> None:
    args, settings = parse_arguments()
    work = Workload(**{field.name: getattr(args, field.name) for field in fields(Workload)})
    results, failures = GoodputResults(describe_machine(), work, {}), []
    if args.out.exists():
        if args.only is None:
            sys.exit(f"{args.out} exists. Delete it, or add to it with --only '*'.")
        earlier = load(args.out)
        if settings and (earlier.machine, earlier.work) != (results.machine, work):
            sys.exit(f"{args.out} is for {earlier.work} on {earlier.machine}. Name another --out.")
        results = earlier
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for setting in settings:
        try:
            with running(*server_of(setting, args)) as server:
                result = asyncio.run(measure(server.url, setting, work, args))
                results.settings[setting.key] = result
                save(results, args.out)
        except RuntimeError as error:  # The other settings are still worth their time.
            _say(setting, f"failed: {error}")
            failures.append(setting.key)
    if results.settings:
        report(results)
        plot(results, args.out.with_suffix(".png"))
    if failures or not results.settings:
        sys.exit(f"not measured: {', '.join(failures) or 'anything'}")


if __name__ == "__main__":
    main()
