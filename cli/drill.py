"""Inject faults under load, and check that no request, token or page suffers."""

import argparse
import asyncio
import json
import os
import signal
import sys
import time
from contextlib import aclosing
from pathlib import Path

from kvrelay.cli.options import add_admin, add_json, call_router
from kvrelay.cli.tables import print_table
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.common.files import check_writable, write_whole
from kvrelay.common.flags import add_flags, flag_type, read_flags, write_flags
from kvrelay.common.model_config import open_model
from kvrelay.common.program import stop_signals
from kvrelay.common.settings import EngineSettings, ModelSettings, WorkerSettings, number
from kvrelay.drills.catalog import DRILLS, select
from kvrelay.drills.endpoint import Endpoint
from kvrelay.drills.own_cluster import OwnCluster, own_cluster
from kvrelay.drills.scene import Json
from kvrelay.drills.session import Plan, run_plan

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_POOL_TOKENS = 4096
_WORKERS_OF_A_ROLE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, seconds = parser.add_argument, flag_type(number(float, 1))
    add("names", nargs="*", metavar="NAME", help="the drills to run (default: all that suit)")
    add("--list", action="store_true", help="list the drills")
    add("--dry-run", action="store_true", help="print the plan, and touch nothing")
    add("--url", help="drill the live cluster at this router (default: start one)")
    add_admin(parser, with_url=False)
    add("--target", action="append", default=[], metavar="WORKER", help="strike only these")
    add("--force", action="store_true", help="on a live cluster, strike even a role's last worker")
    add("--timeout", type=seconds, default=120, metavar="S", help="for each wait (default: 120)")
    add("--soak", type=seconds, metavar="S", help="for this long, run the drills at random")
    add("--interval", type=seconds, default=20, metavar="S", help="between those (default: 20)")
    add("--seed", type=int, help="of their order")
    add("--out", type=Path, metavar="FOLDER", help="for the report (default: drill-DATE-TIME)")
    add_json(parser)
    own = parser.add_argument_group("the cluster that it starts")
    own.add_argument(
        "--model", help=f"a hub name or a folder (default: $KVRELAY_MODEL or {_MODEL})"
    )
    for role, least in (("prefill", 0), ("decode", 1)):
        own.add_argument(
            f"--{role}",
            type=flag_type(number(int, least, 256)),
            metavar="N",
            help=f"{role} workers (default: {_WORKERS_OF_A_ROLE})",
        )
        add_flags(own, EngineSettings, WorkerSettings, role=role)
    add_flags(own, ModelSettings, EngineSettings, WorkerSettings)


def run(args: argparse.Namespace) -> None:
    if args.list:
        return _list(as_json=args.json)
    targets = [name.strip() for names in args.target for name in names.split(",")]
    options = args.force, args.timeout, args.soak, args.interval, args.seed
    plan = Plan(select(args.names), bool(args.url), targets, *options)
    flags = write_flags(args, EngineSettings, WorkerSettings)
    if args.url and (flags or args.model or args.prefill is not None or args.decode):
        raise ConfigError("--model and the workers' flags are for a new cluster, not for --url")
    workers = _live_workers(args) if args.url else _planned_workers(args)
    if args.dry_run:
        return _print_plan(plan, workers, as_json=args.json)
    plan.check(workers)
    folder = args.out or Path(time.strftime("drill-%Y%m%d-%H%M%S"))
    if args.url:
        _prepare(folder)
        report = asyncio.run(_run(plan, args.url, args.admin_key, None))
    else:
        report = _run_on_own_cluster(args, plan, flags, folder)
    return _report(report, folder, as_json=args.json)


def _run_on_own_cluster(
    args: argparse.Namespace, plan: Plan, flags: list[str], folder: Path
) -> Json:
    args.model = args.model or os.environ.get("KVRELAY_MODEL") or _MODEL
    source = open_model(read_flags(args, ModelSettings))
    fetch_weights(source.name, source.folder)
    _prepare(folder)
    model = [str(source.folder), f"--context-length={source.context_length}"]
    counts = [f"--{role}={count}" for role, count in _counts(args).items()]
    flags = [*counts, f"--max-total-tokens={_POOL_TOKENS}", *flags]  # The last of a flag counts.
    for number_ in stop_signals():
        signal.signal(number_, signal.default_int_handler)
    print(f"starting a cluster, whose log is {folder / 'cluster.log'}", file=sys.stderr)
    with own_cluster(model, flags, folder) as own:
        report = asyncio.run(_run(plan, own.url, None, own))
        for number_ in stop_signals():
            signal.signal(number_, signal.SIG_IGN)  # Until every process has been ended.
    return report


async def _run(plan: Plan, url: str, admin_key: str | None, own: OwnCluster | None) -> Json:
    async with aclosing(Endpoint(url, plan.timeout_s + 60, admin_key)) as endpoint:
        return await run_plan(plan, endpoint, own)


def _counts(args: argparse.Namespace) -> dict[str, int]:
    given = {"prefill": args.prefill, "decode": args.decode}
    return {role: _WORKERS_OF_A_ROLE if n is None else n for role, n in given.items()}


def _planned_workers(args: argparse.Namespace) -> dict[str, Json]:
    ids = [(f"{role}-{n}", role) for role, count in _counts(args).items() for n in range(count)]
    return {i: {"id": i, "role": r, "state": "ready", "fault_injection": True} for i, r in ids}


def _live_workers(args: argparse.Namespace) -> dict[str, Json]:
    return {worker["id"]: worker for worker in call_router(args, "GET", "/cluster")["workers"]}


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {folder}: {error.strerror}") from error
    check_writable(folder / "report.json")


def _list(*, as_json: bool) -> None:
    rows = [
        {
            "name": d.name,
            "strikes": d.role or "all",
            "live": not d.needs_own_cluster,
            "does": d.does,
        }
        for d in DRILLS.values()
    ]
    if as_json:
        print(json.dumps({"drills": rows}, indent=2))
    else:
        cells = [[r["name"], r["strikes"], "yes" if r["live"] else "no", r["does"]] for r in rows]
        print_table(["drill", "strikes", "with --url", "does"], cells)


def _print_plan(plan: Plan, workers: dict[str, Json], *, as_json: bool) -> None:
    steps: list[Json] = []
    for drill in plan.drills(workers):
        steps.append({"name": drill.name, "victims": [], "does": drill.does, "refused": None})
        try:
            steps[-1]["victims"] = plan.victims(drill, workers)
        except ConfigError as error:
            steps[-1]["refused"] = str(error)
    if as_json:
        print(json.dumps({"plan": steps}, indent=2))
        return
    rows = [
        [
            s["name"],
            ", ".join(s["victims"]),
            f"REFUSED: {s['refused']}" if s["refused"] else s["does"],
        ]
        for s in steps
    ]
    print_table(["drill", "would strike", "and"], rows)


def _report(report: Json, folder: Path, *, as_json: bool) -> None:
    from kvrelay.drills.timeline import render  # Only this needs jinja2.

    text = json.dumps(report, indent=2)
    if as_json:
        print(text)
    else:
        _print_results(report)
    write_whole(folder / "report.json", f"{text}\n".encode())
    write_whole(folder / "timeline.html", render(report).encode())
    print(f"wrote report.json and timeline.html in {folder}", file=sys.stderr)
    if report["interrupted"]:
        print("interrupted: the faults were undone", file=sys.stderr)
        sys.exit(130)
    if not report["passed"]:
        failed = [drill["name"] for drill in report["drills"] if not drill["passed"]]
        raise KvrelayError(f"{', '.join(failed)} failed" if failed else "memory grew in the soak")


def _print_results(report: Json) -> None:
    rows = [
        [
            drill["name"],
            "passed" if drill["passed"] else "FAILED",
            "yes" if drill["fired"] else "NO",
            len(drill["requests"]),
            sum(request["outcome"] == "lost" for request in drill["requests"]),
            f"{drill['longest_stall_s']:.2f} s",
            f"{drill['duration_s']:.1f} s",
        ]
        for drill in report["drills"]
    ]
    print_table(["drill", "result", "fired", "requests", "lost", "longest stall", "took"], rows)
    for drill in report["drills"]:
        for check in (check for check in drill["checks"] if not check["passed"]):
            print(f"{drill['name']}: not true that {check['name']}. {check['detail']}".rstrip())
    for role, peak in (report["memory"] or {}).get("peak_rss", {}).items():
        earlier, last = (peak[key] >> 20 for key in ("earlier_bytes", "last_third_bytes"))
        print(f"peak RSS of {role}: {earlier} MiB, and {last} MiB in the last third")
    print(f"Compared: {report['compared']}.")
