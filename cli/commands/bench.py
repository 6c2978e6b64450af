"""Load an OpenAI endpoint, and report TTFT, inter-token latency and goodput."""

import argparse
import asyncio
import json
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvrelay.cli.options import add_admin, add_json
from kvrelay.cli.output_files import check_writable, write_atomically
from kvrelay.common.config.flags import add_flags, flag_type, read_flags
from kvrelay.common.config.settings import number
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.load.goodput import Targets
from kvrelay.drills.load.replay import ReplaySettings, replay
from kvrelay.drills.load.synthetic import LoadSettings, RequestTiming, apply_load, summarize
from kvrelay.drills.load.traces import read_trace
from kvrelay.drills.simulator.calibration import calibrate
from kvrelay.drills.simulator.costs import CostModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin(parser)
    add_json(parser)
    parser.add_argument("--model", help="its name in the API (default: the first that is listed)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="replay this trace, scaled down: all of it, or the first --num-requests",
    )
    mode.add_argument(
        "--calibrate",
        type=Path,
        metavar="FILE",
        help="write the costs for `kvrelay simulate`, from prompts of up to --input-tokens (1024)",
    )
    add_flags(parser, LoadSettings, ReplaySettings)
    for names, default_s, what in (
        (("--ttft-target", "--ttft-limit"), 8.0, "time to its first token"),
        (("--itl-target", "--gap-limit"), 0.1, "longest gap between two tokens"),
    ):
        parser.add_argument(
            *names,
            type=flag_type(number(float, 0)),
            default=default_s,
            metavar="SECONDS",
            help=f"the most for a good request's {what} (default: {default_s})",
        )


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
    targets = Targets(args.ttft_target, args.itl_target)
    report = summarize(asyncio.run(_send_load(args, load)), targets)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if report["failed"]:
        raise KvrelayError(f"{report['failed']} requests failed: {report['errors'][0]}")


def _print_report(report: dict[str, Any]) -> None:
    def milliseconds(key: str) -> str:
        return "  ".join(f"{name} {value * 1e3:.1f} ms" for name, value in report[key].items())

    lines = {
        "requests": f"{report['requests']} in {report['duration_s']:.1f} s",
        "input": f"{report['input_tokens_per_s']:.1f} tokens/s",
        "output": f"{report['output_tokens_per_s']:.1f} tokens/s",
        "cached": f"{report['hit_rate']:.1%} of the input",
        "TTFT": milliseconds("ttft_s"),
        "inter-token latency": milliseconds("inter_token_latency_s"),
        "longest gap": milliseconds("longest_gap_s"),
        "attainment": f"{report['attainment']:.1%} ({report['missed_ttft_target']} missed the TTFT "
        f"target, {report['missed_itl_target']} missed the gap target, {report['failed']} failed)",
        "goodput": f"{report['goodput_per_s']:.2f} requests/s ({report['good_requests']} had TTFT "
        f"within {report['ttft_target_s']:g} s and every gap within {report['itl_target_s']:g} s)",
    }
    for label, text in lines.items():
        print(f"{label:<20}{text}")


async def _send_load(args: argparse.Namespace, load: LoadSettings) -> list[RequestTiming]:
    requests = read_trace(args.trace)[: args.num_requests] if args.trace else None
    async with aclosing(EndpointClient(args.url, api_key=args.api_key)) as endpoint:
        model = args.model or await endpoint.model_name()
        if requests:
            return await replay(endpoint, model, requests, load, read_flags(args, ReplaySettings))
        return await apply_load(endpoint, model, load)


async def _calibrate(args: argparse.Namespace) -> CostModel:
    client = EndpointClient(args.url, admin_key=args.admin_key, api_key=args.api_key)
    async with aclosing(client) as endpoint:
        model = args.model or await endpoint.model_name()
        return await calibrate(endpoint, model, args.input_tokens or 1024)
