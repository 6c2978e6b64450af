"""Free the cached pages that no request holds."""

import argparse
from urllib.parse import urlencode

from kvrelay.cli.options import add_admin, call_router


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("worker", nargs="?", metavar="WORKER", help="only this one (default: all)")
    add_admin(parser)


def run(args: argparse.Namespace) -> None:
    query = "" if args.worker is None else f"?{urlencode({'worker': args.worker})}"
    flushed = call_router(args, "POST", f"/flush_cache{query}")["flushed"]
    print(f"flushed {', '.join(flushed) or 'nothing: no worker is up'}")
