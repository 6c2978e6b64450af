"""Simulates `--autoscale` on a Mooncake trace, against clusters with fixed roles or a fixed size.

Time is virtual, so the figures do not depend on the machine. The workers are Llama 3.1 8B on one
H100 each, with estimated costs. `shift` changes the mix of lengths during the run, and `day` swings
the load.
"""

import argparse
import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table
from kvrelay.common.config.settings import LatencyTargets
from kvrelay.drills.load.traces import BLOCK_TOKENS, TraceRequest, read_trace
from kvrelay.drills.planner.estimates import estimate_costs, llama_8b
from kvrelay.drills.simulator.settings import (
    SimulatedAutoscaling,
    SimulatedCluster,
    SimulationSettings,
)
from kvrelay.drills.simulator.simulation import Simulation, Workload

COSTS = estimate_costs(llama_8b(), "H100")
TARGETS_ONLY = SimulationSettings(LatencyTargets(ttft_target_s=5, itl_target_s=0.05))
WORKERS = 16
DAY_S, NIGHT_SHARE = 2 * 3600, 0.2  # A day is compressed, but a worker's start-up time is not.


@cache
def workload(trace: Path, peak_speed: float | None) -> Workload:
    """A day with this peak, or with None the trace whose mix shifts."""
    requests = read_trace(trace)
    return Workload(list(daily(requests, peak_speed) if peak_speed else shifted(requests)))


def simulate(
    trace: Path, peak_speed: float | None, prefill: int, decode: int, **flags: Any
) -> dict[str, Any]:
    cluster = SimulatedCluster("kv_aware", prefill, COSTS.blocks, decode, COSTS.blocks)
    settings = replace(TARGETS_ONLY, **flags)
    return Simulation(workload(trace, peak_speed), cluster, COSTS, settings).run().figures


def shifted(trace: list[TraceRequest]) -> Iterator[TraceRequest]:
    """The first half has outputs / 4. The second half has prompts / 4 and outputs * 4."""
    for request in trace:
        if request.arrival_s < trace[-1].arrival_s / 2:
            yield replace(request, output_tokens=math.ceil(request.output_tokens / 4))
        else:
            length = math.ceil(request.input_tokens / 4)
            blocks = request.blocks[: math.ceil(length / BLOCK_TOKENS)]
            yield TraceRequest(request.arrival_s, length, 4 * request.output_tokens, blocks)


def daily(trace: list[TraceRequest], peak_speed: float) -> Iterator[TraceRequest]:
    """The trace over and over, with new prompts each time, at a speed that follows a sine."""
    now_s, num_ids = 0.0, 1 + max(max(request.blocks) for request in trace)
    for repeat in count():
        previous_s = 0.0
        for request in trace:
            height = (1 - math.cos(2 * math.pi * now_s / DAY_S)) / 2
            speed = peak_speed * (NIGHT_SHARE + (1 - NIGHT_SHARE) * height)
            now_s += (request.arrival_s - previous_s) / speed
            previous_s = request.arrival_s
            if now_s > DAY_S:
                return
            blocks = [block + repeat * num_ids for block in request.blocks]
            yield replace(request, arrival_s=now_s, blocks=blocks)


def shift(pool: Executor, trace: Path, speed: float) -> None:
    def start(prefill: int, **flags: Any) -> Future[dict[str, Any]]:
        return pool.submit(simulate, trace, None, prefill, WORKERS - prefill, speed=speed, **flags)

    started = {}
    splits = [(prefill, 4096) for prefill in range(3, 9)]
    for prefill, chunk in [*((0, chunk) for chunk in (256, 384, 512, 768)), *splits]:
        name = f"fixed {prefill}:{WORKERS - prefill}, chunks of {chunk}"
        started[name] = start(prefill, chunked_prefill_size=chunk, max_local_prefill_tokens=256)
    fixed = list(started.values())
    for prefill in (0, 4, 6):
        started[f"targets alone, {prefill}:{WORKERS - prefill}"] = start(prefill)
    fixed_roles = list(started.values())
    switching = SimulatedAutoscaling(WORKERS, WORKERS)
    started["role switching, from 8:8"] = start(8, autoscaling=switching)
    runs = {name: future.result() for name, future in started.items()}
    baselines = {
        "To best fixed split": [each for each in fixed if each.result()["workers"]],
        "To best fixed chunks": fixed,
        "To best fixed roles": fixed_roles,
    }
    bests = [max(each.result()["goodput"] for each in group) for group in baselines.values()]
    print(f"\nThe mix shifts, at {speed:g} times the trace's speed:")
    print_table(
        ["Cluster", "Attainment", "Good requests/s", *baselines],
        [
            [name, f"{run['attainment']:.3f}", f"{run['goodput']:.2f}"]
            + [f"{run['goodput'] / each:.2f}x" for each in bests]
            for name, run in runs.items()
        ],
    )


def day(pool: Executor, trace: Path, peak_speed: float, totals: list[int]) -> None:
    """Compares autoscaling with fixed clusters of `totals` workers, in the best of 3 ratios."""

    def start(prefill: int, decode: int, **flags: Any) -> Future[dict[str, Any]]:
        return pool.submit(simulate, trace, peak_speed, prefill, decode, **flags)

    autoscaled = start(0, 4, autoscaling=SimulatedAutoscaling(1, WORKERS))
    fixed = [[start(p, total - p) for p in (0, total // 3, total // 2)] for total in totals]
    scaled = autoscaled.result()
    runs = {f"--autoscale, {len(scaled['decisions'])} decisions": scaled}
    for futures in fixed:
        best = max((each.result() for each in futures), key=lambda run: run["attainment"])
        runs[f"fixed {best['workers']}:{best['decode_workers']}"] = best
    print(f"\nA day of {scaled['requests']} requests, peaking at {peak_speed:g} times the speed:")
    print_table(
        ["Cluster", "Attainment", "Worker-hours", "Saved by --autoscale"],
        [
            [
                name,
                f"{run['attainment']:.3f}",
                f"{run['worker_hours']:.1f}",
                f"{1 - scaled['worker_hours'] / run['worker_hours']:.0%}",
            ]
            for name, run in runs.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--shift-speeds", type=float, nargs="*", default=[7, 8])
    parser.add_argument("--peak-speeds", type=float, nargs="*", default=[4])
    parser.add_argument("--fixed-sizes", type=int, nargs="*", default=[12, 11])
    parser.add_argument("--jobs", type=int, help="simulations at a time (default: one per core)")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        for speed in args.shift_speeds:
            shift(pool, args.trace, speed)
        for speed in args.peak_speeds:
            day(pool, args.trace, speed, args.fixed_sizes)


if __name__ == "__main__":
    main()
