"""The flags that several commands share, and the helper that calls a running cluster's router."""

import argparse
import asyncio
import os
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from kvrelay.common.config.flags import FlagContainer, StoreKey, add_flags, flag_type
from kvrelay.common.config.settings import EngineSettings, WorkerSettings, number
from kvrelay.common.errors import ConfigError
from kvrelay.drills.endpoint import DEFAULT_URL, EndpointClient


def add_role_flags(parser: FlagContainer, *, default_count: int) -> None:
    """Add `--prefill N`, `--decode N` and the per-role flags, for commands that start a cluster."""
    for role, least in (("prefill", 0), ("decode", 1)):
        parser.add_argument(
            f"--{role}",
            type=flag_type(number(int, least, 256)),
            metavar="N",
            help=f"{role} workers (default: {default_count})",
        )
        add_flags(parser, EngineSettings, WorkerSettings, role=role)


def add_url(parser: argparse.ArgumentParser) -> None:
    """Add `--url` and `--api-key`."""
    parser.add_argument("--url", default=DEFAULT_URL, help=f"the router (default: {DEFAULT_URL})")
    _add_key(parser, "api")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_admin(parser: argparse.ArgumentParser, *, with_url: bool = True) -> None:
    """Add the flags that a call to an admin route needs: `--url` and both keys."""
    if with_url:
        add_url(parser)
    else:
        _add_key(parser, "api")
    _add_key(parser, "admin")


def _add_key(parser: argparse.ArgumentParser, kind: str) -> None:
    variable = f"KVRELAY_{kind.upper()}_KEY"
    parser.add_argument(
        f"--{kind}-key",
        action=StoreKey,
        default=os.environ.get(variable, "").strip() or None,
        metavar="KEY",
        help=f"the router's, if it has one (default: ${variable})",
    )


def call_router(
    args: argparse.Namespace,
    method: str,
    path: str,
    body: dict[str, Any] | None = None,
    timeout_s: float = 150,
) -> Any:
    """Call a route of the router that `args.url` names, and return the JSON of the reply."""

    async def call() -> Any:
        async with aclosing(
            EndpointClient(args.url, timeout_s, args.admin_key, args.api_key)
        ) as endpoint:
            return await endpoint.call(method, path, body)

    return asyncio.run(call())


def worker_path(name: str) -> str:
    """The path of a worker's admin route, given the worker's id or address."""
    if not name:
        raise ConfigError("name a worker, by its id or its address")
    # A route's name cannot hold a slash, so a server is named by the HOST:PORT of its URL.
    name = name.partition("://")[2].partition("?")[0].partition("/")[0] or name
    return f"/workers/{quote(os.fsencode(name), safe='')}"
