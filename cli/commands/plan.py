"""Find the fewest workers, and their roles, that meet latency targets on a trace."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from kvrelay.cli.cost_options import add_cost_arguments, read_costs
from kvrelay.cli.options import add_json
from kvrelay.cli.output_files import write_atomically
from kvrelay.cli.simulation_options import (
    WORKERS,
    add_shared_arguments,
    plot_kind,
    simulation_settings,
    warn_of_long_prompts,
)
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.common.errors import ConfigError
from kvrelay.drills.load.traces import BLOCK_TOKENS, read_trace
from kvrelay.drills.planner.search import SizeSearch, Trial
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import SimulationSettings
from kvrelay.drills.simulator.simulation import Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, needs_targets=True)
    add_cost_arguments(parser)
    add = partial(parser.add_argument, metavar="X")
    add(
        "--attainment",
        type=flag_type(number(float, 0.01, 1)),
        default=0.9,
        help="the share of requests that must meet both targets (default: %(default)s)",
    )
    add("--max-workers", type=flag_type(WORKERS), default=256, help="most to try (default: 256)")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.blocks == 0:
        raise ConfigError("--blocks must be at least 1")
    kind = plot_kind(args.plot)
    workload = Workload(read_trace(args.trace))
    costs = read_costs(args, workload.trace)
    costs = replace(costs, blocks=args.blocks or costs.blocks)
    if costs.device == "cpu":
        note = "each planned worker needs as many cores of its own as the calibration used."
        print(note, file=sys.stderr)
    warn_of_long_prompts(workload.trace, costs.blocks)
    search = SizeSearch(workload, costs, simulation_settings(args), args.attainment, _show_trial)
    chosen = search.run(args.max_workers)
    trials = sorted(search.trials.values(), key=lambda trial: (trial.size.total, trial.size))
    if args.json:
        print(json.dumps(_report(args, chosen, trials, costs), indent=2))
    else:
        _print_plan(args, chosen)
    if kind:
        from kvrelay.drills.planner.plot import draw  # matplotlib is slow to import.

        title = f"TTFT within {args.ttft_target:g} s, and no gap over {args.itl_target:g} s"
        title += "" if args.costs else " (estimated costs)"
        write_atomically(args.plot, draw(trials, chosen, args.attainment, title, kind))


def _show_trial(trial: Trial) -> None:
    outcome = f"{trial.attainment:.1%} meet the targets"
    if trial.trace_share < 1:
        outcome = f"too many misses after {trial.trace_share:.0%} of the trace"
    print(f"tried {trial.size}: {outcome}", file=sys.stderr)


def _command(args: argparse.Namespace, chosen: Trial) -> str:
    """The command that starts the planned cluster."""
    model = args.model or "MODEL"
    words = ["kvrelay", "serve", str(Path(model).parent) if model.endswith(".json") else model]
    flags = {
        **chosen.size._asdict(),
        "ttft-target": f"{args.ttft_target:g}",
        "itl-target": f"{args.itl_target:g}",
        "tp-size": args.tp_size,
        "max-total-tokens": args.blocks and args.blocks * BLOCK_TOKENS,
        "chunked-prefill-size": args.chunked_prefill_size,
        "max-local-prefill-tokens": args.max_local_prefill_tokens,
    }
    if args.max_running_requests != SimulationSettings.max_running_requests:
        flags["max-running-requests"] = args.max_running_requests
    for flag, value in flags.items():
        words += [] if value is None else [f"--{flag}", str(value)]
    return shlex.join(words)


def _report(
    args: argparse.Namespace, chosen: Trial, trials: list[Trial], costs: CostModel
) -> dict[str, Any]:
    return {
        **chosen.size._asdict(),
        "attainment": chosen.attainment,
        "command": _command(args, chosen),
        "costs_are_estimates": not args.costs,
        "costs": asdict(costs),
        "simulation": chosen.figures,
        "tried": [
            {**t.size._asdict(), "attainment": t.attainment, "trace_share": t.trace_share}
            for t in trials
        ],
    }


def _print_plan(args: argparse.Namespace, chosen: Trial) -> None:
    size, figures = chosen.size, chosen.figures
    assert figures
    workers = f"{size.total} worker{'s' * (size.total > 1)}"
    roles = str(size) if size.prefill else "colocated, with no prefill worker"
    print(f"{workers}: {roles}{'' if args.costs else ' (from estimated costs)'}.")
    print(
        f"{chosen.attainment:.1%} of the requests meet both targets. At the 90th percentile, TTFT "
        f"is {figures['ttft_p90_s']:.3g} s and the longest gap is "
        f"{figures['longest_gap_p90_s']:.3g} s."
    )
    print(f"\n{_command(args, chosen)}")
