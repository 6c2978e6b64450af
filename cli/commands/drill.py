"""Inject faults under load, and check that no request, token or page suffers."""

import argparse
import asyncio
import os
import signal
import sys
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

from kvrelay.cli.drill_output import print_list, print_plans, print_report
from kvrelay.cli.options import add_admin, add_json, add_role_flags, call_router
from kvrelay.cli.output_files import check_writable
from kvrelay.cluster.ray_setup.two_nodes import two_nodes
from kvrelay.common.config.flags import add_flags, flag_type, read_flags, write_flags
from kvrelay.common.config.settings import EngineSettings, ModelSettings, WorkerSettings, number
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.common.program import stop_signals
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.catalog import select_drills
from kvrelay.drills.faults.cluster_shapes import DrillCluster, plan_clusters
from kvrelay.drills.faults.context import Json
from kvrelay.drills.faults.own_cluster import OwnCluster, own_cluster
from kvrelay.drills.faults.plan import DrillPlan, run_plan

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROLES = "prefill", "decode"
_POOL_TOKENS = 4096
_WORKERS_PER_ROLE = 2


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
        "--model", help=f"the model, as for serve (default: $KVRELAY_MODEL or {_DEFAULT_MODEL})"
    )
    add_role_flags(own, default_count=_WORKERS_PER_ROLE)
    add_flags(own, ModelSettings, EngineSettings, WorkerSettings)


def run(args: argparse.Namespace) -> None:
    if args.list:
        return print_list(as_json=args.json)
    targets = [name.strip() for names in args.target for name in names.split(",")]
    options = args.force, args.timeout, args.soak, args.interval, args.seed
    plan = DrillPlan(select_drills(args.names), bool(args.url), targets, *options)
    flags = write_flags(args, EngineSettings, WorkerSettings)
    if args.url and (flags or args.model or args.prefill is not None or args.decode):
        raise ConfigError("--model and the workers' flags are for a new cluster, not for --url")
    folder = args.out or Path(time.strftime("drill-%Y%m%d-%H%M%S"))
    if args.url:
        workers = {w["id"]: w for w in call_router(args, "GET", "/cluster")["workers"]}
        plans = [(plan, workers)]
    else:
        args.model = args.model or os.environ.get("KVRELAY_MODEL") or _DEFAULT_MODEL
        source = open_model(read_flags(args, ModelSettings))
        roles = {
            role: (_num_workers(args, role), read_flags(args, EngineSettings, role))
            for role in _ROLES
        }
        clusters = plan_clusters(plan, source.config, roles)
        plans = [(cluster.plan, cluster.workers) for cluster in clusters]
    if args.dry_run:
        return print_plans(plans, as_json=args.json)
    for each, workers in plans:
        each.check(workers)  # Raises if a drill would be refused.
    _make_report_folder(folder)
    if args.url:
        report = asyncio.run(_run_plan_at(plan, args.url, None, args.admin_key, args.api_key))
    else:
        report = _run_on_own_clusters(source, clusters, flags, folder)
    return print_report(report, folder, as_json=args.json)


def _run_on_own_clusters(
    source: ModelSource, clusters: list[DrillCluster], flags: list[str], folder: Path
) -> Json:
    """Start each cluster in turn on a private Ray, run its drills, and merge the reports."""
    source.fetch_weights()
    model_arguments, reports = [str(source.path), f"--context-length={source.context_length}"], []
    _handle_stop_signals(signal.default_int_handler)
    with two_nodes() as ray:
        for cluster, name in zip(clusters, ("cluster.log", "second-cluster.log"), strict=False):
            _handle_stop_signals(signal.default_int_handler)
            print(f"starting a cluster, whose log is {folder / name}", file=sys.stderr)
            # If a flag is given twice, the later one wins.
            all_flags = [
                f"--max-total-tokens={_POOL_TOKENS}",
                *flags,
                *cluster.flags,
            ]
            with own_cluster(ray, model_arguments, all_flags, folder / name) as own:
                reports.append(asyncio.run(_run_plan_at(cluster.plan, own.url, own)))
                # Let no signal interrupt the cluster's shutdown.
                _handle_stop_signals(signal.SIG_IGN)
            if reports[-1]["interrupted"]:
                break
    return reports[-1] | {
        "passed": all(report["passed"] for report in reports),
        "compared": "; then ".join(dict.fromkeys(report["compared"] for report in reports)),
        "drills": [drill for report in reports for drill in report["drills"]],
    }


def _handle_stop_signals(handler: Any) -> None:
    for each in stop_signals():
        signal.signal(each, handler)


async def _run_plan_at(
    plan: DrillPlan, url: str, own: OwnCluster | None, *keys: str | None
) -> Json:
    """Run a plan against the router at `url`. `keys` are the admin key and the API key.

    `own` is the cluster that this command started, or None for a cluster that was running already.
    """
    async with aclosing(EndpointClient(url, plan.timeout_s + 60, *keys)) as endpoint:
        return await run_plan(plan, endpoint, own)


def _num_workers(args: argparse.Namespace, role: str) -> int:
    """The number of workers to start for `role`."""
    given: int | None = getattr(args, role)
    return _WORKERS_PER_ROLE if given is None else given


def _make_report_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {folder}: {error.strerror}") from error
    check_writable(folder / "report.json")
