"""A soak: steady load, a random drill at intervals, and a check that memory stays flat."""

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
    """A drill that outlasts its interval delays the next, which then starts at once."""
    dice, start_s, rounds = random.Random(seed), time.monotonic(), 0
    while not rounds or time.monotonic() < start_s + duration_s:
        rounds += 1
        yield await runner.run(dice.choice(drills), start_s + min(rounds * interval_s, duration_s))


def memory_growth(results: list[Json]) -> Json:
    """Each role's peak RSS in the last third, against that before it.

    Pools are touched as they fill, and restarts begin that anew, so only peaks can be compared.
    """
    cut, roles = len(results) * 2 // 3, {}
    for role in ("router", "prefill", "decode"):
        peaks = [
            max((n for name, n in each["rss_bytes"].items() if name.startswith(role)), default=0)
            for each in results
        ]
        if cut and max(peaks[:cut]):
            roles[role] = {"earlier_bytes": max(peaks[:cut]), "last_third_bytes": max(peaks[cut:])}
    flat = all(
        r["last_third_bytes"] <= (1 + _MAX_GROWTH) * r["earlier_bytes"] for r in roles.values()
    )
    return {"flat": flat, "peak_rss": roles}
