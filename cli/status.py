"""Show each worker of a running cluster."""

import argparse
import asyncio
import json
from contextlib import aclosing
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.cli.options import add_json, add_url
from kvrelay.drills.endpoint import Endpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    cluster = asyncio.run(_fetch(args.url))
    if args.json:
        print(json.dumps(cluster, indent=2))
        return
    headings = ["worker", "state", "running", "waiting", "held", "cached", "free", "prefilled"]
    table = Table(*headings, "received", box=None, padding=(0, 1, 0, 0))
    table.caption = "held, cached and free count pages; prefilled and received, tokens"
    for worker in cluster["workers"]:
        pages, totals = worker["pages"], worker["totals"]
        cells = [worker[name] for name in ("id", "state", "running", "waiting")]
        cells += [pages["held"], pages["cached"], pages["free"], totals["prefill_tokens"]]
        received = ", ".join(f"{n} {backend}" for backend, n in totals["received_tokens"].items())
        table.add_row(*map(str, cells), received or "0")
    Console().print(table)
    for worker in cluster["workers"]:
        if worker["warning"]:
            print(f"{worker['id']}: {worker['warning']}")
        if worker["last_error"]:
            print(f"last error of {worker['id']}: {worker['last_error']}")


async def _fetch(url: str) -> Any:
    async with aclosing(Endpoint(url, timeout_s=15)) as endpoint:
        return await endpoint.get("/cluster")
