"""Replay a trace of requests with no model, to compare policies and cluster sizes."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from kvrelay.cli.cost_options import add_cost_arguments, read_costs
from kvrelay.cli.options import add_json
from kvrelay.cli.output_files import write_atomically
from kvrelay.cli.simulation_options import (
    POSITIVE,
    WORKERS,
    add_shared_arguments,
    plot_kind,
    simulation_settings,
    warn_of_long_prompts,
)
from kvrelay.cli.tables import print_table
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import POLICY_NAMES, number, one_of
from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.traces import read_trace
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import (
    SimulatedAutoscaling,
    SimulatedCluster,
    SimulationSettings,
)
from kvrelay.drills.simulator.simulation import Simulation, SimulationResult, Workload

T = TypeVar("T")
# The last requests' work comes after the last arrival, so a load of exactly 1 measures a bit more.
_MAX_LOAD = 1.02
_COLUMNS = {
    "attainment": "attainment",
    "hit_rate": "hit rate",
    "pooled_hit_rate": "pooled",
    "imbalance": "imbalance",
    "prefill_busy": "prefill busy",
    "ttft_mean_s": "mean TTFT s",
    "ttft_p99_s": "p99 TTFT s",
    "token_gap_mean_s": "mean gap s",
    "longest_gap_p99_s": "p99 longest gap s",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, needs_targets=False)
    add = partial(parser.add_argument, metavar="X")
    add_list = partial(add, action="extend")
    add_list("--policy", type=_list_of(one_of(*POLICY_NAMES, "all")), help="kv_aware by default")
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--workers",
        action="extend",
        type=_list_of(WORKERS),
        metavar="N",
        help="prefill workers, with decode left out (default: 8)",
    )
    size.add_argument(
        "--ratios",
        action="extend",
        type=_list_of(_parse_ratio),
        metavar="P:D",
        help="prefill and decode workers, as in 6:2,4:4,0:8",
    )
    blocks = flag_type(number(int, 0))
    add("--decode-blocks", type=blocks, help="those of a decode worker (default: --blocks)")
    add_rate = partial(add_cost_arguments(parser), metavar="X")
    add_rate("--prefill-rate", type=POSITIVE, help="or a worker's prompt tokens per second")
    add_rate(
        "--load",
        type=POSITIVE,
        default=0.8,
        help="or the rate that keeps the fewest prefill workers this busy with no cache (0.8)",
    )
    add("--seed", type=int, default=0, help="of the policies that use chance")
    parser.add_argument(
        "--shared-cores", action="store_true", help="the workers divide one machine's CPU cores"
    )
    parser.add_argument(
        "--autoscale", action="store_true", help="switch roles, and add and remove workers"
    )
    add("--min-workers", type=flag_type(WORKERS), help="under --autoscale (default: 1)")
    add("--max-workers", type=flag_type(WORKERS), help="under --autoscale (default: as at start)")
    add(
        "--startup-time",
        type=flag_type(number(float, 0, 86400)),
        help=f"seconds until an added worker serves (default: {SimulatedAutoscaling.startup_s:g})",
    )
    add_json(parser)
    parser.epilog = "--policy, --workers and --ratios take lists, as in --policy kv_aware,random."


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    kind = plot_kind(args.plot)
    workload = Workload(read_trace(args.trace))
    sizes = list(dict.fromkeys(args.ratios or [(workers, 0) for workers in args.workers or [8]]))
    costs = _costs(args, workload, sizes)
    clusters = _clusters(args, sizes, costs)
    pools = [cluster.blocks for cluster in clusters if cluster.workers]
    pools += [cluster.decode_blocks for cluster in clusters if cluster.decode_workers]
    warn_of_long_prompts(workload.trace, min(pools))
    results = _run_all(args, workload, clusters, costs)
    _report([result.figures for result in results], as_json=args.json)
    if kind:
        from kvrelay.drills.simulator.plots import draw  # matplotlib is slow to import.

        write_atomically(args.plot, draw(results, kind))


def _check_flags(args: argparse.Namespace) -> None:
    if not args.ratios and (args.autoscale or args.decode_blocks is not None):
        flag = "--autoscale" if args.autoscale else "--decode-blocks"
        raise ConfigError(f"{flag} needs --ratios: without that, decode is left out")
    if (args.model or args.tp_size) and not args.gpu:
        raise ConfigError("--model and --tp-size need --gpu: they only serve to estimate the costs")
    for flag in ("min_workers", "max_workers", "startup_time"):
        if getattr(args, flag) is not None and not args.autoscale:
            raise ConfigError(f"--{flag.replace('_', '-')} needs --autoscale")
    if args.min_workers and args.max_workers and args.min_workers > args.max_workers:
        raise ConfigError("--min-workers is more than --max-workers")


def _costs(args: argparse.Namespace, workload: Workload, sizes: list[tuple[int, int]]) -> CostModel:
    """Calibrated, estimated or assumed costs, which are the same for every size."""
    if args.costs or args.gpu:
        return read_costs(args, workload.trace)
    if args.prefill_rate:
        token_s, why = 1 / args.prefill_rate, ""
    else:
        fewest = min(prefill or decode for prefill, decode in sizes)
        token_s = workload.seconds_per_token_at_load(fewest, args.load)
        why = f", which would keep {fewest} of them {args.load:.0%} busy with no cache"
    note = f"assuming that a worker computes {1 / token_s:,.0f} prompt tokens a second{why}."
    if args.ratios:
        note += " Decode's costs are assumed too. Measure them with `bench --calibrate`."
    print(note, file=sys.stderr)
    return CostModel.assumed(token_s)


def _clusters(
    args: argparse.Namespace, sizes: list[tuple[int, int]], costs: CostModel
) -> list[SimulatedCluster]:
    """The clusters to simulate: every size that was asked for, with every routing policy."""
    policies = POLICY_NAMES if "all" in (args.policy or []) else args.policy or ["kv_aware"]
    blocks = costs.blocks if args.blocks is None else args.blocks
    decode_blocks = blocks if args.decode_blocks is None else args.decode_blocks
    return [
        SimulatedCluster(policy, prefill, blocks, decode, decode_blocks if decode else 0)
        for prefill, decode in sizes
        for policy in dict.fromkeys(policies)
    ]


def _settings(args: argparse.Namespace, cluster: SimulatedCluster) -> SimulationSettings:
    settings = replace(simulation_settings(args), seed=args.seed, shared_cores=args.shared_cores)
    if not args.autoscale:
        return settings
    min_workers = args.min_workers or 1
    max_workers = args.max_workers or max(cluster.workers + cluster.decode_workers, min_workers)
    startup_s = SimulatedAutoscaling.startup_s if args.startup_time is None else args.startup_time
    return replace(settings, autoscaling=SimulatedAutoscaling(min_workers, max_workers, startup_s))


def _run_all(
    args: argparse.Namespace,
    workload: Workload,
    clusters: list[SimulatedCluster],
    costs: CostModel,
) -> list[SimulationResult]:
    """Simulate each cluster in turn, and show the progress on stderr."""
    console, results = Console(stderr=True), []
    pooled_hit_rate = cache(workload.pooled_hit_rate)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("simulating", total=len(clusters) * len(workload.trace))
        for cluster in clusters:
            simulation = Simulation(workload, cluster, costs, _settings(args, cluster))
            results.append(result := simulation.run(partial(progress.advance, task)))
            # One cache that is as large as those of all the workers that compute prompts.
            num_blocks = cluster.workers * cluster.blocks
            num_blocks = num_blocks or cluster.decode_workers * cluster.decode_blocks
            result.figures["pooled_hit_rate"] = pooled_hit_rate(num_blocks)
            token_s = costs.prefill_token_s
            result.figures["prefill_rate"] = 1 / token_s if token_s else None
            if not console.is_terminal:
                print(f"simulated {len(results)} of {len(clusters)}", file=sys.stderr)
    for result in results:
        _warn_of_overload(result.figures)
    return results


def _warn_of_overload(figures: dict[str, Any]) -> None:
    load, role = max((figures[f"{role}_load"] or 0, role) for role in ("prefill", "decode"))
    if load > _MAX_LOAD:
        size = f"{figures['workers']}:{figures['decode_workers']}".removesuffix(":0")
        print(
            f"warning: the load exceeds the capacity of {size} workers ({figures['policy']}): "
            f"the {role} workers get {load:.2f} times the work that they can do. Queues grow "
            "throughout the trace, so the latencies depend on its length.",
            file=sys.stderr,
        )


def _report(runs: list[dict[str, Any]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(runs[0] if len(runs) == 1 else {"runs": runs}, indent=2))
        return
    columns = {key: heading for key, heading in _COLUMNS.items() if key in runs[0]}
    if "decisions" in runs[0]:
        columns["worker_hours"] = "worker-hours"
    rows = [
        [each["policy"], each["workers"], each["decode_workers"] or None]
        + [f"{each[key]:.3f}" for key in columns]
        for each in runs
    ]
    print_table(["policy", "prefill", "decode", *columns.values()], rows)
    gap_s = runs[0].get("itl_target_s")
    gaps = f", and no gap between tokens longer than {gap_s:.3g} s" if gap_s else ""
    print(
        f"\nAttainment counts requests with a TTFT within {runs[0]['ttft_target_s']:.3g} s{gaps}."
    )
    for each in runs[0].get("decisions", []) if len(runs) == 1 else []:
        print(f"{each['time_s']:7.0f} s  {each['prefill']}:{each['decode']}  {each['decision']}")


def _parse_ratio(text: str) -> tuple[int, int]:
    if text.count(":") != 1:
        raise ValueError(f"{text!r} is not PREFILL:DECODE")
    prefill, decode = text.split(":")
    return number(int, 0, 1024)(prefill), WORKERS(decode)


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Make an argparse type for a comma-separated list."""
    return flag_type(lambda text: [parse(item.strip()) for item in text.split(",")])
