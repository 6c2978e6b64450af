"""Show each worker of a running cluster, and where its requests spend their time."""

import argparse
import json
import sys
import time
from collections import deque
from typing import Any

from kvrelay.cli.options import add_admin, add_json, call_router
from kvrelay.cli.tables import print_table
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.common.errors import UnavailableError

Json = dict[str, Any]
_WINDOW_S = 30
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
# `advice` names a stage only if its wait exceeds both this share of the TTFT and `_NOTABLE_S`.
_NOTABLE_SHARE = 0.25
_NOTABLE_S = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin(parser)
    add_json(parser)
    parser.add_argument(
        "--watch", action="store_true", help=f"go on, showing the last {_WINDOW_S} s"
    )
    parser.add_argument(
        "--interval",
        type=flag_type(number(float, 0.1, _WINDOW_S)),
        default=2,
        metavar="S",
        help="between the updates of --watch (default: 2)",
    )


def run(args: argparse.Namespace) -> None:
    if args.watch:
        return _watch(args)
    cluster = call_router(args, "GET", "/cluster", timeout_s=15)
    return print(json.dumps(cluster, indent=2)) if args.json else _show(cluster, None, 0)


def advice(mean_s: dict[str, float], num_preempted: int) -> str:
    """Say which role is short of workers, given a request's mean time in each stage.

    `num_preempted` counts the requests that workers retracted or returned to the router.
    """
    waits_s = {stage: mean_s[stage] for stage in ("prefill_queue", "decode_queue", "transfer")}
    worst = max(waits_s, key=waits_s.__getitem__)
    notable_s = max(_NOTABLE_SHARE * (sum(waits_s.values()) + mean_s["prefill"]), _NOTABLE_S)
    if waits_s[worst] > notable_s:
        return {
            "prefill_queue": "Requests wait for prefill: add prefill workers.",
            "decode_queue": "Requests wait for pages or a slot on decode: add decode workers.",
            "transfer": "KV is slow to land: check the transfer backend, and decode's step time.",
        }[worst]
    if num_preempted:
        return "Streams run out of KV memory: add decode workers."
    return "No role is short. If tokens come too slowly, more decode workers make batches smaller."


def _watch(args: argparse.Namespace) -> None:
    history: deque[tuple[float, Json]] = deque(maxlen=int(_WINDOW_S / args.interval))
    while True:
        try:
            cluster, now_s = call_router(args, "GET", "/cluster", timeout_s=15), time.monotonic()
        except UnavailableError as error:
            if not history:
                raise
            print(error, file=sys.stderr)  # Keep watching: the router may be restarting.
        else:
            if args.json:
                print(json.dumps(cluster))
            else:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
                then_s, earlier = history[0] if history else (now_s, None)
                _show(cluster, earlier, now_s - then_s)
            history.append((now_s, cluster))
        sys.stdout.flush()
        time.sleep(args.interval)


def _show(cluster: Json, earlier: Json | None, elapsed_s: float) -> None:
    """Print a `GET /cluster` reply. Times cover the span since `earlier`, or since the start."""
    # Key the earlier totals by `incarnation`, the random id of one start of a worker, because a
    # restart resets the totals.
    before = {w["incarnation"]: w["totals"] for w in (earlier or {}).get("workers", [])}

    def growth(worker: Json, total: str) -> Any:
        return worker["totals"][total] - before.get(worker["incarnation"], {}).get(total, 0)

    headings = ["worker", "state", "running", "waiting", "held", "cached", "free", "prefilled"]
    rows = []
    for worker in cluster["workers"]:
        pages, totals = worker["pages"], worker["totals"]
        cells = [worker[name] for name in ("id", "state", "running", "waiting")]
        cells += [pages["held"], pages["cached"], pages["free"], totals["prefill_tokens"]]
        received = ", ".join(f"{n} {backend}" for backend, n in totals["received_tokens"].items())
        busy = [f"{min(growth(worker, 'busy_s') / elapsed_s, 1):.0%}"] if earlier else []
        rows.append([*cells, received or "0", *busy])
    print_table([*headings, "received", *["busy"] * bool(earlier)], rows)
    print("held, cached and free count pages; prefilled and received, tokens")
    _show_weights(cluster["workers"])
    for worker in cluster["workers"]:
        _show_notes(worker)

    now, then = cluster["router"]["stages"], earlier and earlier["router"]["stages"]
    # A count that fell means that the router has restarted.
    if not then or then["requests"] > now["requests"]:
        then = {"requests": 0, "seconds": dict.fromkeys(now["seconds"], 0)}
    if count := now["requests"] - then["requests"]:
        mean_s = {
            stage: (s - then["seconds"][stage]) / count for stage, s in now["seconds"].items()
        }
        print(f"\nmean time of {count} requests" + (f" in {elapsed_s:.0f} s" if earlier else ""))
        print_table(
            [s.replace("_", " ") for s in mean_s], [[f"{s:.3f} s" for s in mean_s.values()]]
        )
        num_preempted = sum(
            growth(w, k) for w in cluster["workers"] for k in ("retractions", "handed_back")
        )
        print(advice(mean_s, num_preempted))


def _show_weights(workers: list[Json]) -> None:
    """Print one line for each set of workers that have the same weights and KV dtype."""
    ids_by_text: dict[str, list[str]] = {}
    for worker in workers:
        # A worker that has never answered has no KV dtype, and an older router reports none.
        if kv_dtype := worker.get("kv_cache_dtype"):
            weights = " in ".join(filter(None, (worker["quantization"], worker["dtype"])))
            text = f"weights {weights}, revision {worker['weights_revision']}, KV {kv_dtype}"
            ids_by_text.setdefault(text, []).append(worker["id"])
    for text, ids in ids_by_text.items():
        print(text if len(ids) == len(workers) else f"{', '.join(ids)}: {text}")


def _show_notes(worker: Json) -> None:
    """Print a worker's speculation and HiSparse figures, warning and last error, if it has them."""
    if drafted := worker["totals"].get("draft_tokens"):  # An older router reports none.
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
