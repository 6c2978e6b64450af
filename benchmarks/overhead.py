"""Compares decode throughput through HTTP with that of an engine that is driven directly.

Tokens are counted only while all of the streams are decoding.
"""

import asyncio
import random
from contextlib import ExitStack
from statistics import median

import uvloop

from benchmarks.harness import (
    KVRELAY,
    MODEL,
    NO_SPECULATION,
    new_parser,
    print_table,
    running,
    word_ids,
)
from benchmarks.light_client import open_stream
from benchmarks.stepping import joint_rate, run_together
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, EngineSettings, ModelSettings
from kvrelay.common.machine import usable_cores
from kvrelay.common.model.source import open_model
from kvrelay.engine.factory import load_engine
from kvrelay.engine.sampling.params import SamplingParams

SERVERS: dict[str, list[object]] = {"`--prefill 0`": ["--prefill", 0], "Split": []}
_TIMEOUT_S = 900


async def through_http(
    url: str, prompts: list[list[int]], params: SamplingParams
) -> list[list[float]]:
    """For each stream, the times at which its tokens arrived."""
    body = {"model": MODEL, "max_tokens": params.max_new_tokens, "temperature": params.temperature}
    body |= {
        "top_p": params.top_p,
        "seed": params.seed,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    async with asyncio.timeout(_TIMEOUT_S):
        streams = [await open_stream(url, {**body, "prompt": prompt}) for prompt in prompts]
        for stream in streams:
            await stream.closed.wait()
    arrivals_s = [
        [at_s for at_s, chunk in s.chunks() for c in chunk["choices"] for _ in c["token_ids"]]
        for s in streams
    ]
    if counts := set(map(len, arrivals_s)) - {params.max_new_tokens}:
        raise SystemExit(f"a stream had {counts.pop()} tokens, not {params.max_new_tokens}")
    return arrivals_s


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    parser.add_argument("--streams", type=count, default=16, help="that decode together")
    parser.add_argument("--input-tokens", type=count, default=64, help="of each prompt")
    parser.add_argument("--output-tokens", type=count, default=192, help="of each stream")
    parser.add_argument("--temperature", type=float, default=0, help="of every stream")
    parser.add_argument("--rounds", type=count, default=3, help="the median round is reported")
    parser.add_argument("--threads", type=count, help="of each rank, in place of all cores")
    args = parser.parse_args()
    pool_tokens = 2 * args.streams * (args.input_tokens + args.output_tokens) + 1024
    # With a fixed number of threads, the idle bare engine takes no cores from the servers.
    threads = args.threads or usable_cores()
    settings = EngineSettings(
        speculative_algorithm="off", device="cpu", threads=threads, max_total_tokens=pool_tokens
    )
    engine = load_engine(open_model(ModelSettings(MODEL)), settings)
    serve = [
        KVRELAY,
        "serve",
        MODEL,
        *NO_SPECULATION,
        "--device",
        "cpu",
        "--max-total-tokens",
        pool_tokens,
    ]
    serve += ["--threads", args.threads] if args.threads else []
    rng, words = random.Random(0), word_ids()
    params, rounds = SamplingParams(args.output_tokens, args.temperature), []
    with ExitStack() as stack:
        servers = [stack.enter_context(running(serve + f, "/ready")) for f in SERVERS.values()]
        for _ in range(args.rounds):  # Taking turns spreads the machine's noise over all.
            prompts = [rng.choices(words, k=args.input_tokens) for _ in range(args.streams)]
            runs = [run_together(engine, prompts, params)]
            runs += [uvloop.run(through_http(server.url, prompts, params)) for server in servers]
            rounds.append([joint_rate(arrivals_s) for arrivals_s in runs])
            print([round(rate, 1) for rate in rounds[-1]], flush=True)
    bare, *served = map(median, zip(*rounds, strict=True))
    rows = [
        [name, f"{rate:.1f}", f"{bare:.1f}", f"{rate / bare:.0%}"]
        for name, rate in zip(SERVERS, served, strict=True)
    ]
    headings = [f"Tokens per second, {args.streams} streams", "Through HTTP", "Bare engine"]
    print_table([*headings, "Ratio (target 85%)"], rows)


if __name__ == "__main__":
    main()
