"""Switch a live worker between prefill and decode. It keeps its weights and its prefix cache."""

import argparse
import json

from kvrelay.cli.options import add_admin, add_json, call_router, worker_path

_TIMEOUT_S = 660  # A little longer than the router waits for the worker.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("worker", metavar="WORKER", help="its id or address")
    parser.add_argument("role", choices=["prefill", "decode"], help="the role to switch to")
    add_admin(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    path = f"{worker_path(args.worker)}/role"
    reply = call_router(args, "POST", path, {"role": args.role}, _TIMEOUT_S)
    name, role, state = (reply["worker"][key] for key in ("id", "role", "state"))
    if args.json:
        print(json.dumps(reply, indent=2))
    elif state == "draining":
        print(f"{name} is a {role} worker. It is still drained: see `kvrelay drain --undo`.")
    else:
        print(f"{name} is a {role} worker, and is {state}")
