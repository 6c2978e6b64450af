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
    ClusterSettings,
    EngineSettings,
    HttpSettings,
    LatencyTargets,
    ModelSettings,
    RouterSettings,
    WorkerPlan,
    WorkerSettings,
)


def add_arguments(parser: FlagParser) -> None:
    add_model_argument(parser)
    add_role_flags(parser, default_count=1)
    add_flags(parser, HttpSettings, ModelSettings, RouterSettings, AccessSettings, ClusterSettings)
    add_flags(parser, LatencyTargets, EngineSettings, WorkerSettings)
    parser.epilog = (
        "Put prefill- or decode- before a flag from --device on to set it for that role alone, "
        "as in --decode-max-total-tokens."
    )


def run(args: argparse.Namespace) -> None:
    from kvrelay.cluster.serve import serve  # Slow to import, and no other command needs it.

    resolve_model_argument(args)
    router_plan = read_router_plan(args)
    # One prefill worker by default, but none with the fake backend, which moves no KV.
    if args.prefill is None:
        args.prefill = int(read_flags(args, WorkerSettings, "decode").transfer_backend != "fake")
    counts = {"prefill": args.prefill, "decode": args.decode or 1}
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
    serve(router_plan, plans, counts, read_flags(args, ClusterSettings))
