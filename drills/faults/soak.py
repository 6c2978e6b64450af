"""`kvrelay drill --soak`: random drills under steady load, and a check that memory stays flat."""

import random
import time
from collections.abc import AsyncIterator

from kvrelay.drills.faults.catalog import Drill
from kvrelay.drills.faults.context import Json
from kvrelay.drills.faults.runner import DrillRunner

_MAX_GROWTH = 0.05


async def soak(
    runner: DrillRunner, drills: list[Drill], duration_s: float, interval_s: float, seed: int | None
) -> AsyncIterator[Json]:
    """Run a random drill every `interval_s`, and yield each drill's entry in the report.

    A drill that outlasts its interval delays the next, which then starts at once.
    """
    rng, start_s, rounds = random.Random(seed), time.monotonic(), 0
    while not rounds or time.monotonic() < start_s + duration_s:
        rounds += 1
        yield await runner.run(rng.choice(drills), start_s + min(rounds * interval_s, duration_s))


def memory_growth(results: list[Json]) -> Json:
    """Compare each role's peak RSS in the last third of the drills with its peak before that.

    Only peaks can be compared: RSS grows while a pool fills, and falls again at each restart.
    """
    last_third_start, roles = len(results) * 2 // 3, {}
    for role in ("router", "prefill", "decode"):
        peaks = [
            max((n for name, n in each["rss_bytes"].items() if name.startswith(role)), default=0)
            for each in results
        ]
        if last_third_start and max(peaks[:last_third_start]):
            roles[role] = {
                "earlier_bytes": max(peaks[:last_third_start]),
                "last_third_bytes": max(peaks[last_third_start:]),
            }
    flat = all(
        r["last_third_bytes"] <= (1 + _MAX_GROWTH) * r["earlier_bytes"] for r in roles.values()
    )
    return {"flat": flat, "peak_rss": roles}
