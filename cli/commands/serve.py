"""Start a whole cluster: the router, and Ray actors for prefill and decode."""

import argparse

from kvrelay.cli.options import add_role_flags
from kvrelay.common.config.flags import (
    FlagParser,
    add_flags,
    add_model_argument,
    read_flags,
    read_router_plan,
    resolve_model_argument,
)
from kvrelay.common.config.settings import (
    AccessSettings,
    AutoscaleSettings,
    ClusterSettings,
    EngineSettings,
    HttpSettings,
    LatencyTargets,
    ModelSettings,
    RouterSettings,
    WorkerPlan,
    WorkerSettings,
)
from kvrelay.common.errors import ConfigError


def add_arguments(parser: FlagParser) -> None:
    add_model_argument(parser)
    add_role_flags(parser, default_count=1)
    add_flags(parser, HttpSettings, ModelSettings, RouterSettings, AccessSettings, ClusterSettings)
    add_flags(parser, LatencyTargets, AutoscaleSettings, EngineSettings, WorkerSettings)
    parser.epilog = (
        "Put prefill- or decode- before a flag from --device on to set it for that role alone, "
        "as in --decode-max-total-tokens."
    )


def run(args: argparse.Namespace) -> None:
    from kvrelay.cluster.serve import serve  # Slow to import, and no other command needs it.

    resolve_model_argument(args)
    router_plan = read_router_plan(args)
    autoscale = read_flags(args, AutoscaleSettings)
    counts = starting_counts(args, autoscale)
    plans = [
        WorkerPlan(
            role,
            router_plan.model,
            read_flags(args, EngineSettings, role),
            read_flags(args, WorkerSettings, role),
            targets=router_plan.targets,
        )
        for role in counts
    ]
    bounds = autoscale.min_workers or 1, autoscale.max_workers or sum(counts.values())
    cluster = read_flags(args, ClusterSettings)
    serve(router_plan, plans, counts, cluster, bounds if autoscale.autoscale else None)


def starting_counts(args: argparse.Namespace, autoscale: AutoscaleSettings) -> dict[str, int]:
    """The number of workers that each role starts with. Raises if the bounds forbid it."""
    fewest, most = autoscale.min_workers, autoscale.max_workers
    if (fewest or most) and not autoscale.autoscale:
        raise ConfigError("--min-workers and --max-workers need --autoscale")
    if fewest and most and fewest > most:
        raise ConfigError(f"--min-workers {fewest} is more than --max-workers {most}")
    prefill, decode = args.prefill, args.decode or 1
    # One prefill worker by default, but none with the fake backend, which moves no KV.
    if prefill is None:
        moves_kv = read_flags(args, WorkerSettings, "decode").transfer_backend != "fake"
        prefill = int(moves_kv and decode != most)
    if most and prefill + decode > most:
        raise ConfigError(
            f"{prefill} prefill and {decode} decode workers are more than --max-workers {most}"
        )
    return {"prefill": prefill, "decode": max(decode, (fewest or 0) - prefill)}
