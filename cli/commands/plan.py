"""Find the fewest workers, and their roles, that meet latency targets on a trace."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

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
from kvrelay.common.config.settings import ModelSettings, number, one_of
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.drills.load.traces import read_trace
from kvrelay.drills.planner.estimates import GPUS, estimate_costs, llama_8b
from kvrelay.drills.planner.search import SizeSearch, Trial
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import SimulationSettings
from kvrelay.drills.simulator.simulation import Workload

_DEFAULT_GPU = "H100"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, needs_targets=True)
    add = partial(parser.add_argument, metavar="X")
    add_source = parser.add_mutually_exclusive_group().add_argument
    add_source("--costs", type=Path, metavar="FILE", help="a file from `kvrelay bench --calibrate`")
    add_source(
        "--gpu",
        type=flag_type(lambda text: one_of(*GPUS)(text.upper())),
        help=f"or estimate the costs on one of {', '.join(GPUS)} (default: {_DEFAULT_GPU})",
    )
    add("--model", help="a folder, config.json, GGUF file or hub name (default: Llama 3.1 8B)")
    add("--tp-size", type=flag_type(number(int, 1, 256)), default=1, help="GPUs of each worker")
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
    kind, costs = plot_kind(args.plot), _costs(args)
    costs = replace(costs, blocks=args.blocks or costs.blocks)
    workload = Workload(read_trace(args.trace))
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


def _costs(args: argparse.Namespace) -> CostModel:
    if args.costs:
        costs = CostModel.read(args.costs)
        if costs.device == "cpu":
            note = "each planned worker needs as many cores of its own as the calibration used."
            print(note, file=sys.stderr)
        return costs
    gpu, model = args.gpu or _DEFAULT_GPU, _read_model(args.model) if args.model else llama_8b()
    costs = estimate_costs(model, gpu, args.tp_size)
    print(
        f"the costs are estimates, for {args.model or 'Llama 3.1 8B'} (--model) in 16 bits on "
        f"{args.tp_size} {gpu} (--gpu) per worker, from the GPU's published rates. Measure them "
        "with `kvrelay bench --calibrate FILE`, and give --costs FILE.",
        file=sys.stderr,
    )
    return costs


def _read_model(name: str) -> ModelConfig:
    from kvrelay.common.model.source import open_model, read_config  # Slow to import.

    if name.endswith(".json"):
        return read_config(Path(name).expanduser())
    return open_model(ModelSettings(name)).config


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
        "tp-size": args.tp_size if args.tp_size > 1 else None,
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
