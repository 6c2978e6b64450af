"""Compares the goodput of kvrelay, given only its two targets, with fixed settings and llama.cpp.

A request is *good* if its TTFT and its longest gap between tokens meet the targets. *Goodput* is
the number of good requests per second of the window in which requests arrive. Every server gets the
same requests, on all the cores. The targets and the arrival rates follow from the machine's speed,
which the first run measures and saves in --out. A later run adds the trials that --out lacks.
"""

import argparse
import time
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path

from benchmarks.goodput_client import GoodputClient
from benchmarks.goodput_report import (
    Results,
    Trial,
    TrialKey,
    load_results,
    plot,
    print_report,
    save_results,
)
from benchmarks.goodput_servers import (
    SERVER_NAMES,
    kvrelay_flags,
    kvrelay_server,
    llama_server,
    probe_machine,
    server_name,
)
from benchmarks.harness import describe_machine, new_parser
from benchmarks.llama_cpp import FLASH_ATTENTION, add_peer_flags, read_peer
from benchmarks.workloads import WORKLOADS, arrivals
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, number
from kvrelay.drills.load.goodput import Targets

_OUR_SERVERS = ["tuned", "split-256", "colocated-16", "colocated-32", "colocated-64"]
_LLAMA_SERVERS = ["llama-16", "llama-32"]
_WINDOW_IN_TTFT_TARGETS = 5
# llama-server looks for closed connections once a second. kvrelay sees them at once.
_LLAMA_DISCONNECT_WAIT_S = 1.2


def parse_arguments() -> argparse.Namespace:
    parser, positive = new_parser(__doc__), flag_type(number(float, 1e-3))
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/goodput.json"), help="the plot goes beside it")
    add("--servers", type=flag_type(server_name), nargs="*", help=f"{SERVER_NAMES}; none to report")
    add("--workloads", choices=list(WORKLOADS), nargs="+", default=list(WORKLOADS), help="to send")
    add("--loads", type=positive, nargs="+", default=[0.9, 1.4], help="arrival rate over capacity")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of the arrivals")
    add("--again", action="store_true", help="also run the trials that --out has, and replace them")
    add("--window", type=positive, help="seconds of arrivals in a trial, if not 5 TTFT targets")
    add_peer_flags(parser, required=False)
    add("--slots", type=flag_type(COUNT), default=16, help="of llama-server")
    add("--flash-attention", choices=FLASH_ATTENTION, default="on", help="of llama-server")
    args = parser.parse_args()
    if args.servers is None:
        args.servers = _OUR_SERVERS + (_LLAMA_SERVERS if args.llama_bin or args.gguf else [])
    if any(name.startswith("llama") for name in args.servers):
        read_peer(args)
    return args


def open_results(args: argparse.Namespace) -> Results:
    """Read the results so far. If there are none, measure the machine's speed to begin them."""
    if args.out.exists():
        results = load_results(args.out)
        if args.servers and results.machine != describe_machine():
            raise SystemExit(f"{args.out} is from {results.machine}. Name another --out.")
        if args.window not in (None, results.window_s):
            raise SystemExit(
                f"{args.out} has a window of {results.window_s} s. Name another --out."
            )
        return results
    if not args.servers:
        raise SystemExit(f"{args.out} does not exist, so there is nothing to report")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    speed = probe_machine()
    window_s = args.window or round(_WINDOW_IN_TTFT_TARGETS * speed.targets.ttft_s, 1)
    save_results(results := Results(describe_machine(), speed, window_s), args.out)
    return results


def start(
    name: str, targets: Targets, args: argparse.Namespace
) -> AbstractContextManager[GoodputClient]:
    if name.startswith("llama"):
        chunk = int(name.removeprefix("llama-"))
        return llama_server(read_peer(args), chunk, args.slots, args.flash_attention)
    return kvrelay_server(*kvrelay_flags(name, targets))


def run_trial(client: GoodputClient, key: TrialKey, results: Results) -> Trial:
    """Run one trial, and leave the server idle."""
    targets, rate = results.speed.targets, key.load * results.speed.capacity(key.workload)
    outcomes = client.run_trial(arrivals(key.workload, rate, results.window_s, key.seed), targets)
    print(
        f"{time.strftime('%X')} {key.server}, {key.workload} at {key.load}x, seed {key.seed}: "
        f"{sum(each.is_good(targets) for each in outcomes)} of {len(outcomes)} good, "
        f"{sum(each.ttft_s > targets.ttft_s for each in outcomes)} late, "
        f"{sum(each.longest_gap_s > targets.itl_s for each in outcomes)} stalled",
        flush=True,
    )
    if key.server.startswith("llama") and not all(each.finished for each in outcomes):
        time.sleep(_LLAMA_DISCONNECT_WAIT_S)
    client.wait_until_idle()
    return Trial(key, outcomes)


def main() -> None:
    args = parse_arguments()
    results = open_results(args)
    print(results.speed, results.speed.targets, flush=True)
    for name in args.servers:
        done = set() if args.again else {trial.key for trial in results.trials}
        wanted = product(args.seeds, args.workloads, args.loads)
        keys = [TrialKey(name, workload, load, seed) for seed, workload, load in wanted]
        if missing := [key for key in keys if key not in done]:
            with start(name, results.speed.targets, args) as client:
                for key in missing:
                    results.add(run_trial(client, key, results))
                    save_results(results, args.out)
    if results.trials:
        print_report(results)
        plot(results, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
