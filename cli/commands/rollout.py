"""Replace the workers of a running `kvrelay serve` one by one, and drop no request."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from kvrelay.cli.options import add_admin, call_router
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.common.errors import ConfigError, KvrelayError, UnavailableError
from kvrelay.common.model.files import is_hub_name
from kvrelay.common.terminal import printable

_POLL_S = 0.25
_OUTAGE_TIMEOUT_S = 60  # How long the router may be silent, as while its Ray actor restarts.
_CTRL_C_HINT = (
    "The rollout goes on. Follow it with `kvrelay rollout --wait`, or end it with --cancel."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="as for serve (default: the served model, read again)",
    )
    add("--revision", metavar="R", help="branch, tag or commit of a hub model")
    add(
        "--no-surge",
        action="store_true",
        help="never run more workers than now, as when memory is short",
    )
    add(
        "--stream-timeout",
        type=flag_type(number(float, 0, 86400)),
        metavar="SECONDS",
        help="how long each old worker may take to finish its streams (default: 3600)",
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--wait", action="store_true", help="start nothing, and follow the latest rollout")
    instead("--cancel", action="store_true", help="make the running rollout go back")
    add_admin(parser)


def run(args: argparse.Namespace) -> None:
    given = {
        "model": _name_for_server(args.model) if args.model else args.model,
        "revision": args.revision,
        "surge": False if args.no_surge else None,
        "stream_timeout_s": args.stream_timeout,
    }
    body = {key: value for key, value in given.items() if value is not None}
    if args.model == "" or args.revision == "":
        raise ConfigError("MODEL and --revision must not be empty. Is a shell variable unset?")
    if body and (args.wait or args.cancel):
        raise ConfigError("--wait and --cancel are about a rollout that exists, and take no model")
    method = "GET" if args.wait else "DELETE" if args.cancel else "POST"
    rollout = call_router(args, method, "/rollout", body or None)["rollout"]
    if not rollout:
        raise ConfigError("this cluster has had no rollout")
    try:
        rollout = _follow(args, rollout)
    except KeyboardInterrupt:
        print(f"\n{_CTRL_C_HINT}", file=sys.stderr)
        raise
    if rollout["state"] == "done":
        print(printable(f"all {rollout['total']} workers serve {rollout['model']}"))
    elif args.cancel and not rollout["replaced"]:
        print(printable(f"the rollout has ended: {rollout['error']}"))
    else:
        raise KvrelayError(f"the rollout failed: {rollout['error']}")


def _name_for_server(model: str) -> str:
    """Make a path absolute, since the server has its own working folder. Symlinks are kept."""
    return model if is_hub_name(model) else str(Path(model).expanduser().absolute())


def _follow(args: argparse.Namespace, rollout: dict[str, Any]) -> dict[str, Any]:
    """Print the rollout's events as they happen, and return its last description."""
    next_number, answered_s = 0, time.monotonic()
    while True:
        for event in rollout["events"]:
            if event["number"] >= next_number:
                print(printable(event["text"]), file=sys.stderr)
                next_number = event["number"] + 1
        if rollout["state"] in ("done", "failed"):
            return rollout
        time.sleep(_POLL_S)
        try:
            latest = call_router(args, "GET", "/rollout")["rollout"]
        except UnavailableError:
            latest = None
        # Behind a load balancer, a router may not have heard of this rollout yet.
        if latest and latest["id"] == rollout["id"]:
            rollout, answered_s = latest, time.monotonic()
        elif latest and latest["id"] > rollout["id"]:
            raise KvrelayError("another rollout has begun since. See the cluster's log for ours.")
        elif time.monotonic() - answered_s > _OUTAGE_TIMEOUT_S:
            raise UnavailableError(
                f"{args.url} has not reported on the rollout for {_OUTAGE_TIMEOUT_S} s. "
                "See the cluster's log, or try `kvrelay rollout --wait`."
            )
