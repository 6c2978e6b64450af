"""Show each worker of a running cluster, the last minute's requests, and which role is short."""

import argparse
import json
import sys
import time
from typing import Any

from kvrelay.cli.options import add_admin, add_json, call_router
from kvrelay.cli.tables import print_table
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.common.errors import UnavailableError
from kvrelay.common.terminal import printable
from kvrelay.common.worker_state import OWN_ENGINE

Json = dict[str, Any]
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_INDEX_SOURCES = {"events": "routed by its KV events", "prompts": "routed by what it was sent"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin(parser)
    add_json(parser)
    parser.add_argument("--watch", action="store_true", help="go on, until interrupted")
    parser.add_argument(
        "--interval",
        type=flag_type(number(float, 0.1, 30)),
        default=2,
        metavar="S",
        help="between the updates of --watch (default: 2)",
    )


def run(args: argparse.Namespace) -> None:
    if args.watch:
        return _watch(args)
    cluster = call_router(args, "GET", "/cluster", timeout_s=15)
    return print(json.dumps(cluster, indent=2)) if args.json else _show(cluster)


def _watch(args: argparse.Namespace) -> None:
    has_answered = False
    while True:
        try:
            cluster = call_router(args, "GET", "/cluster", timeout_s=15)
        except UnavailableError as error:
            if not has_answered:
                raise
            print(printable(str(error)), file=sys.stderr)  # The router may be restarting.
        else:
            has_answered = True
            if args.json:
                print(json.dumps(cluster))
            else:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
                _show(cluster)
        sys.stdout.flush()
        time.sleep(args.interval)


def _show(cluster: Json) -> None:
    """Print a `GET /cluster` reply."""
    cluster = _printable_json(cluster)
    _show_workers(cluster["workers"], cluster.get("busy", {}))
    _show_weights(cluster["workers"])
    for worker in cluster["workers"]:
        _show_notes(worker)
    if rollout := cluster.get("rollout"):
        _show_rollout(rollout)
    if autoscale := cluster.get("autoscale"):
        _show_autoscale(autoscale)
    if verdict := cluster.get("verdict"):  # A router of an older release has no verdict.
        print()
        _show_recent(cluster["recent"], cluster["targets"])
        print(verdict["text"])


def _printable_json(value: Any) -> Any:
    """A copy of a JSON value in which no text can control the terminal."""
    if isinstance(value, dict):
        return {printable(key): _printable_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_printable_json, value))
    return printable(value) if isinstance(value, str) else value


def _show_workers(workers: list[Json], busy: dict[str, float]) -> None:
    headings = ["worker", "state", "running", "waiting", "held", "cached", "free", "prefilled"]
    rows = []
    for worker in workers:
        pages, totals, busy_share = worker["pages"], worker["totals"], busy.get(worker["id"])
        cells = [worker[name] for name in ("id", "state", "running", "waiting")]
        cells += [pages["held"], pages["cached"], pages["free"], totals["prefill_tokens"]]
        received = ", ".join(f"{n} {backend}" for backend, n in totals["received_tokens"].items())
        rows.append([*cells, received or "0", None if busy_share is None else f"{busy_share:.0%}"])
    print_table([*headings, "received", "busy"], rows)
    print("held, cached and free count pages; prefilled and received, tokens")


def _show_recent(recent: Json, targets: Json) -> None:
    """Print the latencies and the stage times of the last minute's requests."""
    rows = [
        [name, *(_seconds(latency[key]) for key in ("p50", "p90", "max")), _seconds(target_s)]
        for name, latency, target_s in (
            ("TTFT", recent["ttft_s"], targets["ttft_s"]),
            ("longest gap", recent["longest_gap_s"], targets["itl_s"]),
        )
        if latency
    ]
    if rows:
        print_table(["last minute", "p50", "p90", "max", "target"], rows)
    if judged := recent["judged"]:
        print(f"{recent['good']} of {judged} requests met both targets\n")
    if count := recent["requests"]:
        mean_s = recent["mean_stage_s"]
        print(f"mean time of {count} requests in {recent['window_s']:.0f} s")
        print_table([s.replace("_", " ") for s in mean_s], [list(map(_seconds, mean_s.values()))])
    else:
        print("no request has finished in the last minute")


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.3f} s"


def _show_rollout(rollout: Json) -> None:
    progress = f"{rollout['replaced']} of {rollout['total']} workers replaced"
    cause = f": {rollout['error']}" if rollout["error"] else ""
    print(f"rollout of {rollout['model']}: {rollout['state']}, {progress}{cause}")


def _show_autoscale(autoscale: Json) -> None:
    wanted = " and ".join(f"{count} {role}" for role, count in autoscale["wanted"].items())
    print(f"the autoscaler wants {wanted} workers")
    for decision in autoscale["decisions"][-1:]:
        clock = time.strftime("%H:%M:%S", time.localtime(decision["time"]))
        print(f"its last decision, at {clock}: {decision['action']} ({decision['reason']})")


def _show_weights(workers: list[Json]) -> None:
    """Print one line for each set of workers that have the same engine, weights and KV dtype."""
    ids_by_text: dict[str, list[str]] = {}
    for worker in workers:
        if (engine := worker.get("engine")) not in (None, OWN_ENGINE):
            routing = _INDEX_SOURCES[worker["index"]["source"]]
            text = f"{engine} {worker['version']}, weights {worker['weights_revision']}, {routing}"
            ids_by_text.setdefault(text, []).append(worker["id"])
        # A worker that has never answered has no KV dtype, and an older router reports none.
        elif kv_dtype := worker.get("kv_cache_dtype"):
            weights = " in ".join(filter(None, (worker["quantization"], worker["dtype"])))
            text = f"weights {weights}, revision {worker['weights_revision']}, KV {kv_dtype}"
            ids_by_text.setdefault(text, []).append(worker["id"])
    for text, ids in ids_by_text.items():
        print(text if len(ids) == len(workers) else f"{', '.join(ids)}: {text}")


def _show_notes(worker: Json) -> None:
    """Print a worker's speculation and HiSparse figures, warning and last error, if it has them."""
    if drafted := worker["totals"].get("draft_tokens"):  # An older router lacks this field.
        accepted = worker["totals"]["accepted_tokens"]
        print(
            f"{worker['id']}: accepted {accepted} of {drafted} draft tokens "
            f"({accepted / drafted:.0%})"
        )
    if sparse := worker["hisparse"]:
        hit, swapped = (worker["totals"][f"hisparse_{kind}_bytes"] for kind in ("hit", "swapped"))
        print(
            f"{worker['id']}: HiSparse holds {sparse['held_device_pages']} of "
            f"{sparse['device_pages']} device pages, hits {hit / max(hit + swapped, 1):.0%} "
            f"and has swapped in {swapped >> 20} MiB"
        )
    if worker["warning"]:
        print(f"{worker['id']}: {worker['warning']}")
    if worker["last_error"]:
        print(f"last error of {worker['id']}: {worker['last_error']}")
