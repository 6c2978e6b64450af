"""Load an OpenAI endpoint, and report TTFT, inter-token latency and goodput."""

import argparse
import asyncio
import json
from contextlib import aclosing

from kvrelay.cli.options import add_json, add_url
from kvrelay.common.errors import KvrelayError
from kvrelay.common.flags import add_flags, read_flags
from kvrelay.drills.endpoint import Endpoint
from kvrelay.drills.load import LoadSettings, Trace, apply_load, summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_json(parser)
    parser.add_argument("--model", help="its name in the API (default: the first that is listed)")
    add_flags(parser, LoadSettings)


def run(args: argparse.Namespace) -> None:
    load = read_flags(args, LoadSettings)
    report = summarize(asyncio.run(_apply(args.url, args.model, load)), load)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(f"{'requests':<20}{report['requests']} in {report['duration_s']:.1f} s")
        for label, key in (("input", "input_tokens_per_s"), ("output", "output_tokens_per_s")):
            print(f"{label:<20}{report[key]:.1f} tokens/s")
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


async def _apply(url: str, model: str | None, load: LoadSettings) -> list[Trace]:
    async with aclosing(Endpoint(url)) as endpoint:
        return await apply_load(endpoint, model or await endpoint.model_name(), load)
