"""Stop sending requests to a worker, and wait until it has finished or moved its requests."""

import argparse
import sys
import time

from kvrelay.cli.options import add_admin, call_router, worker_path
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.common.errors import UnavailableError

# How long to wait after the drain's timeout, for the step in progress and the last cache writes.
_GRACE_S = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("worker", metavar="WORKER", help="its id or address")
    parser.add_argument(
        "--timeout",
        type=flag_type(number(float, 0, 86400)),
        metavar="SECONDS",
        help="then requests move to other workers (default: the worker's --drain-timeout)",
    )
    parser.add_argument("--undo", action="store_true", help="let it take requests again")
    parser.add_argument(
        "--force", action="store_true", help="drain it even if it is the last ready decode worker"
    )
    add_admin(parser)


def run(args: argparse.Namespace) -> None:
    body = {"timeout_s": args.timeout, "undo": args.undo, "force": args.force}
    reply = call_router(args, "POST", f"{worker_path(args.worker)}/drain", body)
    name, deadline_s = reply["worker"]["id"], time.monotonic() + reply["timeout_s"] + _GRACE_S
    if args.undo:
        print(f"{name} is {reply['worker']['state']}")
        return
    while True:
        workers = call_router(args, "GET", "/cluster")["workers"]
        worker = next((each for each in workers if each["id"] == name), None)
        if not worker or worker["state"] != "draining":
            print(f"{name} is {worker['state'] if worker else 'gone'}")
            return
        requests, writes = worker["running"] + worker["waiting"], worker["pending_writes"]
        if not requests and not writes:
            break
        if time.monotonic() > deadline_s:
            left = f"{requests} requests" if requests else f"{writes} prefixes to offload"
            raise UnavailableError(f"{name} still has {left}, well after its timeout")
        time.sleep(0.2)
    print(f"{name} is drained. Stop it, or bring it back with `kvrelay drain {name} --undo`.")
    if not any(each["role"] == "decode" and each["state"] == "ready" for each in workers):
        print("warning: no decode worker is ready, so requests wait", file=sys.stderr)
