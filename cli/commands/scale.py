"""Change the number of workers of a running `kvrelay serve`."""

import argparse
import sys
import time

from kvrelay.cli.options import add_admin, call_router
from kvrelay.cluster.pool_sizes import describe_small_pool
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.common.errors import ConfigError, UnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for role, least in (("prefill", 0), ("decode", 1)):
        parser.add_argument(f"--{role}", type=flag_type(number(int, least, 256)), metavar="N")
    parser.add_argument(
        "--timeout",
        type=flag_type(number(float, 0)),
        default=1800,
        metavar="SECONDS",
        help="how long to wait for the workers to join and leave (default: 1800)",
    )
    add_admin(parser)


def run(args: argparse.Namespace) -> None:
    counts = {role: n for role in ("prefill", "decode") if (n := vars(args)[role]) is not None}
    if not counts:
        raise ConfigError("give --prefill N, --decode N or both")
    workers = call_router(args, "POST", "/scale", counts)["workers"]
    # A worker takes a random id, its `incarnation`, when it starts. So a new worker has none yet.
    new_ids = {worker["id"] for worker in workers if not worker["incarnation"]}
    deadline_s = time.monotonic() + args.timeout
    while True:
        # Count only Ray actors. A worker that an operator added by its address has no node.
        roles = [worker["role"] for worker in workers if worker["node"]]
        not_ready = [w for w in workers if w["id"] in new_ids and w["state"] != "ready"]
        if not not_ready and all(roles.count(role) == count for role, count in counts.items()):
            print(f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers")
            for worker in workers:
                if worker["id"] in new_ids and (message := describe_small_pool(worker, workers)):
                    print(f"warning: {message}", file=sys.stderr)
            return
        for worker in not_ready:
            if "could not start" in (worker["last_error"] or ""):
                raise UnavailableError(f"{worker['last_error']} (the cluster keeps trying)")
        if time.monotonic() > deadline_s:
            raise UnavailableError("the cluster is still scaling. See `kvrelay status`.")
        time.sleep(0.25)
        workers = call_router(args, "GET", "/cluster")["workers"]
