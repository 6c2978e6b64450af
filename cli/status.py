"""Show each worker of a running cluster."""

import argparse
import json

from kvrelay.cli.options import add_json, add_url, call_router
from kvrelay.cli.tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_json(parser)
    parser.set_defaults(admin_key=None)


def run(args: argparse.Namespace) -> None:
    cluster = call_router(args, "GET", "/cluster", timeout_s=15)
    if args.json:
        print(json.dumps(cluster, indent=2))
        return
    headings = ["worker", "state", "running", "waiting", "held", "cached", "free", "prefilled"]
    rows = []
    for worker in cluster["workers"]:
        pages, totals = worker["pages"], worker["totals"]
        cells = [worker[name] for name in ("id", "state", "running", "waiting")]
        cells += [pages["held"], pages["cached"], pages["free"], totals["prefill_tokens"]]
        received = ", ".join(f"{n} {backend}" for backend, n in totals["received_tokens"].items())
        rows.append([*cells, received or "0"])
    print_table([*headings, "received"], rows)
    print("held, cached and free count pages; prefilled and received, tokens")
    for worker in cluster["workers"]:
        if sparse := worker["hisparse"]:
            hit, swapped = (worker["totals"][f"hisparse_{k}_bytes"] for k in ("hit", "swapped"))
            print(
                f"{worker['id']}: HiSparse holds {sparse['held_device_pages']} of "
                f"{sparse['device_pages']} device pages, hits {hit / max(hit + swapped, 1):.0%} "
                f"and has swapped in {swapped >> 20} MiB"
            )
        if worker["warning"]:
            print(f"{worker['id']}: {worker['warning']}")
        if worker["last_error"]:
            print(f"last error of {worker['id']}: {worker['last_error']}")
