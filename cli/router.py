"""The entry point of `kvrelay-router`.

With `workers` or `explain` as its first argument, it calls the admin routes of a running router.
Otherwise it starts a router.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from kvrelay.cli.options import add_admin, add_json, call_router, worker_path
from kvrelay.cli.tables import print_table
from kvrelay.common.config.flags import FlagParser
from kvrelay.common.errors import ConfigError
from kvrelay.common.program import run_program


def _list_workers(args: argparse.Namespace) -> None:
    _print_workers(args, call_router(args, "GET", "/cluster")["workers"])


def _add_worker(args: argparse.Namespace) -> None:
    body = {"role": args.role, "address": args.address}
    workers = call_router(args, "POST", "/workers", body)["workers"]
    _print_workers(args, workers)
    for worker in workers:
        if worker["last_error"]:
            print(f"{worker['id']} was added, but: {worker['last_error']}", file=sys.stderr)


def _remove_worker(args: argparse.Namespace) -> None:
    path = worker_path(args.worker) + ("?force=true" if args.force else "")
    reply = call_router(args, "DELETE", path, timeout_s=3600)
    print(json.dumps(reply) if args.json else f"removed {reply['removed']}")


def _print_workers(args: argparse.Namespace, workers: list[dict[str, Any]]) -> None:
    if args.json:
        print(json.dumps({"workers": workers}, indent=2))
        return
    rows = [
        [
            *(worker[name] for name in ("id", "role", "address", "state")),
            *(worker["load"][name] for name in ("requests", "tokens")),
            sum(worker["index"]["pages"].values()),
            worker.get("engine"),  # An older router does not report it.
        ]
        for worker in workers
    ]
    headings = ["worker", "role", "address", "state", "requests", "load", "indexed pages", "engine"]
    print_table(headings, rows)


def _explain(args: argparse.Namespace) -> None:
    """Print each worker's cached tokens (its *overlap*), load and routing cost for a prompt."""
    reply = call_router(args, "POST", "/explain", _request_to_explain(args))
    if args.json:
        print(json.dumps(reply, indent=2))
        return
    rows = [
        [
            worker["id"],
            worker["state"],
            ", ".join(f"{n} {tier}" for tier, n in worker["overlap_tokens"].items()),
            *(worker[name] for name in ("missing_tokens", "load_tokens", "cost")),
            "chosen" if worker["chosen"] else "",
        ]
        for worker in reply["workers"]
    ]
    print_table(["worker", "state", "overlap", "missing", "load", "cost", ""], rows)
    if [worker["role"] for worker in reply["workers"] if worker["chosen"]] == ["decode"]:
        print("The decode worker would do the prefill itself.")
    print(f"In tokens, for a prompt of {reply['prompt_tokens']}. kv_aware takes the lowest cost.")


def _request_to_explain(args: argparse.Namespace) -> dict[str, Any]:
    """Build the request body from PROMPT, `--chat` or `--request`."""
    body: Any = {"prompt": args.prompt}
    if args.chat is not None:
        body = {"messages": [{"role": "user", "content": args.chat}]}
    elif args.request:
        try:
            from_pipe = args.request == "-"
            body = json.loads(
                sys.stdin.buffer.read() if from_pipe else Path(args.request).read_bytes()
            )
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read a JSON request from {args.request}: {error}") from error
        if not isinstance(body, dict):
            raise ConfigError(f"{args.request} must hold the JSON object of one request")
    given = {"cache_salt": args.cache_salt, "team": args.team}
    return {**body, **{name: value for name, value in given.items() if value}}


def _run_admin_command() -> None:
    parser = FlagParser(prog="kvrelay-router")
    commands = parser.add_subparsers(required=True, parser_class=FlagParser)
    workers = commands.add_parser("workers", description="List, add and remove a router's workers.")
    actions = workers.add_subparsers(required=True, metavar="ACTION", parser_class=FlagParser)
    listing = actions.add_parser("list", help="each worker's address, state and load")
    add = actions.add_parser("add", help="route to one more worker, or to all behind a DNS name")
    add.add_argument("role", choices=["prefill", "decode"])
    add.add_argument(
        "address", metavar="HOST:PORT|URL", help="a URL names a vLLM, SGLang or llama.cpp server"
    )
    remove = actions.add_parser("remove", help="let its requests finish, then forget it")
    remove.add_argument("worker", metavar="WORKER", help="its id or address")
    remove.add_argument(
        "--force", action="store_true", help="remove it even if it is the last ready decode worker"
    )
    explain = commands.add_parser(
        "explain", description="Each worker's overlap, load and cost for a prompt. Runs nothing."
    )
    source = explain.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="text, as for a completion")
    source.add_argument("--chat", metavar="MESSAGE", help="a user's message")
    source.add_argument("--request", metavar="FILE", help="a request's JSON body; - is stdin")
    explain.add_argument("--cache-salt", metavar="SALT")
    explain.add_argument(
        "--team", metavar="NAME", help="look at the cached pages of this team of --api-keys-file"
    )
    for command, run in (
        (listing, _list_workers),
        (add, _add_worker),
        (remove, _remove_worker),
        (explain, _explain),
    ):
        add_admin(command)
        add_json(command)
        command.set_defaults(run=run)
    args = parser.parse_args()
    args.run(args)


def main() -> None:
    # With --decode, the first argument is a model's folder, even if it is called "workers".
    starts_router = any(word.partition("=")[0] == "--decode" for word in sys.argv)
    if sys.argv[1:2] in (["workers"], ["explain"]) and not starts_router:
        run_program("kvrelay-router", _run_admin_command)
    else:
        from kvrelay.router.main import main as run_router  # Slow to import.

        run_router()
