"""Replay a Mooncake trace with no model, to compare policies and cluster sizes."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from kvrelay.cli.options import add_json
from kvrelay.cli.output_files import check_writable, write_atomically
from kvrelay.cli.tables import print_table
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, POLICY_NAMES, number, one_of
from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.traces import TraceRequest, read_trace
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.simulation import (
    DEFAULT_CHUNK_SIZE,
    SimulatedCluster,
    SimulationResult,
    pooled_hit_rate,
    seconds_per_token_at_load,
    simulate,
)

T = TypeVar("T")
_WORKERS = number(int, 1, 1024)
_POSITIVE = flag_type(number(float, 1e-6, 1e12))
_PLOT_KINDS = ("png", "svg", "pdf")
_COLUMNS = {
    "hit_rate": "hit rate",
    "pooled_hit_rate": "pooled",
    "imbalance": "imbalance",
    "prefill_busy": "prefill busy",
    "ttft_mean_s": "mean TTFT s",
    "ttft_p99_s": "p99 TTFT s",
    "token_gap_mean_s": "mean gap s",
    "token_gap_p99_s": "p99 gap s",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="JSON lines, gzipped or not")
    add = partial(parser.add_argument, metavar="X")
    add_list = partial(add, action="extend")
    add_list("--policy", type=_list_of(one_of(*POLICY_NAMES, "all")), help="kv_aware by default")
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--workers",
        action="extend",
        type=_list_of(_WORKERS),
        metavar="N",
        help="prefill workers, with decode left out (default: 8)",
    )
    size.add_argument(
        "--ratios",
        action="extend",
        type=_list_of(_parse_ratio),
        metavar="P:D",
        help="prefill and decode workers, as in 6:2,4:4",
    )
    blocks = flag_type(number(int, 0))
    add("--blocks", type=blocks, default=2000, help="512-token blocks of a worker (default: 2000)")
    add("--decode-blocks", type=blocks, help="those of a decode worker (default: --blocks)")
    add_rate = partial(parser.add_mutually_exclusive_group().add_argument, metavar="X")
    add_rate("--costs", type=Path, help="a file from `kvrelay bench --calibrate`")
    add_rate("--prefill-rate", type=_POSITIVE, help="a worker's tokens per second")
    add_rate(
        "--load",
        type=_POSITIVE,
        default=0.8,
        help="or the rate at which the first size's prefill would be this busy with no cache (0.8)",
    )
    add(
        "--chunked-prefill-size",
        type=flag_type(COUNT),
        default=DEFAULT_CHUNK_SIZE,
        help=f"prompt tokens per step (default: {DEFAULT_CHUNK_SIZE}, as on CUDA)",
    )
    add("--speed", type=_POSITIVE, default=1.0, help="how many times faster requests arrive")
    add("--seed", type=int, default=0, help="of the policies that use chance")
    add("--plot", type=Path, help="draw the comparison into this .png, .svg or .pdf file")
    add_json(parser)
    parser.epilog = "--policy, --workers and --ratios take lists, as in --policy kv_aware,random."


def run(args: argparse.Namespace) -> None:
    if args.decode_blocks is not None and not args.ratios:
        raise ConfigError("--decode-blocks needs --ratios: without that, decode is left out")
    if args.plot:
        if args.plot.suffix[1:].lower() not in _PLOT_KINDS:
            raise ConfigError(f"--plot must end in .{', .'.join(_PLOT_KINDS)}")
        check_writable(args.plot)
    trace, clusters = read_trace(args.trace), _clusters(args)
    if args.costs:
        costs = CostModel.read(args.costs)
    elif args.prefill_rate:
        costs = CostModel.assumed(1 / args.prefill_rate)
    else:
        costs = CostModel.assumed(seconds_per_token_at_load(trace, clusters[0].workers, args.load))
    if args.ratios and not args.costs:
        print("decode's costs are assumed. Measure them with `bench --calibrate`.", file=sys.stderr)
    smallest_pool = min(args.blocks, clusters[0].decode_blocks if args.ratios else args.blocks)
    if smallest_pool and (
        too_long := sum(len(request.blocks) > smallest_pool for request in trace)
    ):
        print(
            f"{too_long} prompts are longer than a pool. A real worker would refuse them; "
            "here it keeps what fits.",
            file=sys.stderr,
        )
    results = _run_all(args, trace, clusters, costs)
    _report([result.figures for result in results], as_json=args.json)
    if args.plot:
        from kvrelay.drills.simulator.plots import draw  # matplotlib is slow to import.

        write_atomically(args.plot, draw(results, args.plot.suffix[1:].lower()))


def _run_all(
    args: argparse.Namespace,
    trace: list[TraceRequest],
    clusters: list[SimulatedCluster],
    costs: CostModel,
) -> list[SimulationResult]:
    """Simulate each cluster in turn, and show the progress on stderr."""
    console, results = Console(stderr=True), []
    # By number of prefill workers: the hit rate of one cache as large as all of theirs together.
    pooled_hit_rates: dict[int, float] = {}
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("simulating", total=len(clusters) * len(trace))
        for cluster in clusters:
            on_routed = partial(progress.advance, task)
            result = simulate(
                trace,
                cluster,
                costs,
                speed=args.speed,
                seed=args.seed,
                chunk_size=args.chunked_prefill_size,
                on_routed=on_routed,
            )
            if cluster.workers not in pooled_hit_rates:
                pooled_hit_rates[cluster.workers] = pooled_hit_rate(
                    trace, cluster.workers * cluster.blocks
                )
            result.figures["pooled_hit_rate"] = pooled_hit_rates[cluster.workers]
            results.append(result)
            if not console.is_terminal:
                print(f"simulated {len(results)} of {len(clusters)}", file=sys.stderr)
    return results


def _report(runs: list[dict[str, Any]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(runs[0] if len(runs) == 1 else {"runs": runs}, indent=2))
        return
    columns = {key: heading for key, heading in _COLUMNS.items() if key in runs[0]}
    rows = [
        [each["policy"], each["workers"], each["decode_workers"] or None]
        + [f"{each[key]:.3f}" for key in columns]
        for each in runs
    ]
    print_table(["policy", "prefill", "decode", *columns.values()], rows)


def _clusters(args: argparse.Namespace) -> list[SimulatedCluster]:
    """The clusters to simulate: every size that was asked for, with every routing policy."""
    policies = POLICY_NAMES if "all" in (args.policy or []) else args.policy or ["kv_aware"]
    sizes = args.ratios or [(workers, 0) for workers in args.workers or [8]]
    decode_blocks = args.blocks if args.decode_blocks is None else args.decode_blocks
    return [
        SimulatedCluster(policy, prefill, args.blocks, decode, decode_blocks if decode else 0)
        for prefill, decode in dict.fromkeys(sizes)
        for policy in dict.fromkeys(policies)
    ]


def _parse_ratio(text: str) -> tuple[int, int]:
    if text.count(":") != 1:
        raise ValueError(f"{text!r} is not PREFILL:DECODE")
    prefill, decode = map(_WORKERS, text.split(":"))
    return prefill, decode


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Make an argparse type for a comma-separated list."""
    return flag_type(lambda text: [parse(item.strip()) for item in text.split(",")])
