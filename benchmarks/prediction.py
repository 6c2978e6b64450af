"""Compares the attainment that `kvrelay simulate` predicts with that of a live cluster.

Attainment is the share of requests that meet both latency targets. The simulator gets its costs
from `kvrelay bench --calibrate`, and gets the same requests and targets as the live cluster. The
workloads, targets and loads are those of benchmarks/goodput.py.
"""

import json
import math
import subprocess
import tempfile
from itertools import count, islice, product
from pathlib import Path
from statistics import mean

from benchmarks.goodput_servers import kvrelay_flags, kvrelay_server, probe_machine, target_flags
from benchmarks.harness import KVRELAY, new_parser, print_table
from benchmarks.workloads import WORKLOADS, Arrival, arrivals
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import number
from kvrelay.drills.load.goodput import Targets
from kvrelay.drills.load.traces import BLOCK_TOKENS

_RATIOS = {"tuned": "1:1", "tuned-colocated": "0:1"}  # Each server's prefill and decode workers.
_WINDOW_IN_TTFT_TARGETS = 8
_COMMAND_TIMEOUT_S = 900


def kvrelay(*arguments: object) -> str:
    command = [str(part) for part in (KVRELAY, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def write_trace(path: Path, trial: list[Arrival]) -> None:
    """Write a trial in Mooncake's format, with no block shared between prompts."""
    block_ids = count()
    rows = (
        {
            "timestamp": arrival.time_s * 1e3,
            "input_length": arrival.input_tokens,
            "output_length": arrival.output_tokens,
            "hash_ids": list(islice(block_ids, math.ceil(arrival.input_tokens / BLOCK_TOKENS))),
        }
        for arrival in trial
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def predict(server: str, trial: list[Arrival], targets: Targets, costs: Path) -> float:
    write_trace(trace := costs.with_name("trace.jsonl"), trial)
    flags = ["--costs", costs, "--ratios", _RATIOS[server], "--shared-cores", "--json"]
    return float(
        json.loads(kvrelay("simulate", trace, *flags, *target_flags(targets)))["attainment"]
    )


def main() -> None:
    parser, positive = new_parser(__doc__), flag_type(number(float, 1e-3))
    add = parser.add_argument
    add("--servers", choices=list(_RATIOS), nargs="+", default=list(_RATIOS), help="to run")
    add("--workloads", choices=list(WORKLOADS), nargs="+", default=["mixed"], help="to send")
    add("--loads", type=positive, nargs="+", default=[0.6, 0.9, 1.4], help="rate over capacity")
    add("--seeds", type=int, nargs="+", default=[0, 1], help="of the arrivals")
    add("--window", type=positive, help="seconds of arrivals in a trial, if not 8 TTFT targets")
    args = parser.parse_args()
    speed, rows = probe_machine(), []
    targets = speed.targets
    window_s = args.window or _WINDOW_IN_TTFT_TARGETS * targets.ttft_s
    with tempfile.TemporaryDirectory() as folder:
        costs = Path(folder, "costs.json")
        for server in args.servers:
            with kvrelay_server(*kvrelay_flags(server, targets)) as client:
                print(kvrelay("bench", "--url", client.url, "--calibrate", costs), flush=True)
                for workload, load in product(args.workloads, args.loads):
                    rate, live, predicted = load * speed.capacity(workload), [], []
                    for seed in args.seeds:
                        trial = arrivals(workload, rate, window_s, seed)
                        outcomes = client.run_trial(trial, targets)
                        client.wait_until_idle()
                        live.append(100 * mean(outcome.is_good(targets) for outcome in outcomes))
                        predicted.append(100 * predict(server, trial, targets, costs))
                    shares = [", ".join(f"{x:.0f}%" for x in each) for each in (live, predicted)]
                    error = f"{mean(predicted) - mean(live):+.0f}"
                    rows.append([server, workload, f"{load}x", str(len(trial)), *shares, error])
                    print(rows[-1], flush=True)
    headings = ["Server", "Workload", "Load", "Requests", "Live, by seed", "Predicted"]
    print_table([*headings, "Mean error in points (target 10)"], rows)
    print(f"\nThe targets were {targets.ttft_s} s and {targets.itl_s * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
