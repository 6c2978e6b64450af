"""Start a whole cluster: the router, and Ray actors for prefill and decode."""

import argparse
import os

from kvrelay.common.flags import add_flags, flag_type, read_flags
from kvrelay.common.settings import (
    ClusterSettings,
    EngineSettings,
    HttpSettings,
    ModelSettings,
    RouterSettings,
    WorkerPlan,
    WorkerSettings,
    number,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("KVRELAY_MODEL")
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if default else None,
        default=default,
        help="a hub name or a folder (default: $KVRELAY_MODEL)",
    )
    for role, least in (("prefill", 0), ("decode", 1)):
        parser.add_argument(
            f"--{role}",
            type=flag_type(number(int, least, 256)),
            metavar="N",
            help=f"{role} workers (default: 1)",
        )
        add_flags(parser, EngineSettings, WorkerSettings, role=role)
    add_flags(parser, HttpSettings, ModelSettings, RouterSettings, ClusterSettings)
    add_flags(parser, EngineSettings, WorkerSettings)
    parser.epilog = (
        "Put prefill- or decode- before a flag from --device on to set it for that role alone, "
        "as in --decode-max-total-tokens."
    )


def run(args: argparse.Namespace) -> None:
    from kvrelay.cluster.serve import serve  # Slow to import, and no other command needs it.

    model = read_flags(args, ModelSettings)
    if args.prefill is None:
        args.prefill = int(read_flags(args, WorkerSettings, "decode").transfer_backend != "fake")
    counts = {"prefill": args.prefill, "decode": args.decode or 1}
    plans = [
        WorkerPlan(
            role,
            model,
            read_flags(args, EngineSettings, role),
            read_flags(args, WorkerSettings, role),
        )
        for role in counts
    ]
    http, routing = read_flags(args, HttpSettings), read_flags(args, RouterSettings)
    serve(model, http, routing, plans, counts, read_flags(args, ClusterSettings))
