"""Load an OpenAI endpoint, and report TTFT, inter-token latency and goodput."""

import argparse
import asyncio
import json
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path

from kvrelay.cli.options import add_json, add_url
from kvrelay.cli.output_files import check_writable, write_atomically
from kvrelay.common.config.flags import add_flags, read_flags
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.replay import ReplaySettings, replay
from kvrelay.drills.load.synthetic import LoadSettings, RequestTiming, apply_load, summarize
from kvrelay.drills.load.traces import read_trace
from kvrelay.drills.simulator.calibration import calibrate
from kvrelay.drills.simulator.costs import CostModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_json(parser)
    parser.add_argument("--model", help="its name in the API (default: the first that is listed)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="replay this Mooncake trace, scaled down: all of it, or the first --num-requests",
    )
    mode.add_argument(
        "--calibrate",
        type=Path,
        metavar="FILE",
        help="write the costs for `kvrelay simulate`, from prompts of up to --input-tokens (1024)",
    )
    add_flags(parser, LoadSettings, ReplaySettings)


def run(args: argparse.Namespace) -> None:
    if args.trace and (args.rate or args.input_tokens or args.output_tokens):
        raise ConfigError("a trace has its own times and lengths. Use --speed and --block-tokens.")
    if not args.trace and (args.speed or args.block_tokens):
        raise ConfigError("--speed and --block-tokens need a --trace")
    if args.calibrate:
        check_writable(args.calibrate)
        costs = json.dumps(asdict(asyncio.run(_calibrate(args))), indent=2)
        write_atomically(args.calibrate, f"{costs}\n".encode())
        print(costs)
        return
    load = read_flags(args, LoadSettings)
    report = summarize(asyncio.run(_send_load(args, load)), load)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(f"{'requests':<20}{report['requests']} in {report['duration_s']:.1f} s")
        for label, key in (("input", "input_tokens_per_s"), ("output", "output_tokens_per_s")):
            print(f"{label:<20}{report[key]:.1f} tokens/s")
        print(f"{'cached':<20}{report['hit_rate']:.1%} of the input")
        for label, key in (("TTFT", "ttft_s"), ("inter-token latency", "inter_token_latency_s")):
            print(
                f"{label:<20}" + "  ".join(f"{k} {v * 1e3:.1f} ms" for k, v in report[key].items())
            )
        print(
            f"{'goodput':<20}{report['goodput_per_s']:.2f} requests/s ({report['good_requests']} "
            f"had TTFT within {load.ttft_limit_s:g} s and a p99 gap within {load.gap_limit_s:g} s)"
        )
    if report["failed"]:
        raise KvrelayError(f"{report['failed']} requests failed: {report['errors'][0]}")


async def _send_load(args: argparse.Namespace, load: LoadSettings) -> list[RequestTiming]:
    requests = read_trace(args.trace)[: args.num_requests] if args.trace else None
    async with aclosing(EndpointClient(args.url, api_key=args.api_key)) as endpoint:
        model = args.model or await endpoint.model_name()
        if requests:
            return await replay(endpoint, model, requests, load, read_flags(args, ReplaySettings))
        return await apply_load(endpoint, model, load)


async def _calibrate(args: argparse.Namespace) -> CostModel:
    async with aclosing(EndpointClient(args.url, api_key=args.api_key)) as endpoint:
        model = args.model or await endpoint.model_name()
        return await calibrate(endpoint, model, args.input_tokens or 1024)
