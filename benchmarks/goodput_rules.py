"""Goodput without I/O: the arrivals, what makes a request good, and the search for the rate."""

import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

GOOD_PERCENT = 90


@dataclass(frozen=True)
class Workload:
    """What must be equal for two settings' results to be compared."""

    input_tokens: int
    output_tokens: int
    ttft_limit_s: float
    gap_limit_s: float
    streams: int  # These two describe the overlap.
    stream_input_tokens: int


@dataclass
class Timing:
    """One request. Times are seconds since it was sent."""

    arrivals_s: list[float] = field(default_factory=list)  # Of the chunks that carry tokens.
    tokens: int = 0  # As the server counts them, once it has finished.
    error: str = ""
    assumed: bool = False  # It would have been alone, so the lone probe stands for it.

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0]

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals_s)]


def p99(gaps_s: list[float]) -> float:
    return float(np.percentile(gaps_s, 99)) if gaps_s else 0


def has_failed(timing: Timing, age_s: float, work: Workload) -> bool:
    """Of a request that is still running: whether nothing that follows can make it good."""
    if timing.error:
        return True
    if not timing.arrivals_s:
        return age_s > work.ttft_limit_s
    to_come = 0 if timing.tokens else work.output_tokens - len(timing.arrivals_s)
    best_p99_s = p99(timing.gaps_s + [0.0] * to_come)
    return timing.ttft_s > work.ttft_limit_s or best_p99_s > work.gap_limit_s


def is_good(timing: Timing, work: Workload) -> bool:
    return timing.tokens == work.output_tokens and not has_failed(timing, math.inf, work)


def allowed_failures(num_requests: int) -> int:
    return num_requests * (100 - GOOD_PERCENT) // 100


def pauses_s(num_requests: int, rate: float, seed: int) -> list[float]:
    """From each arrival to the next. One sequence, of mean 1 exactly, is scaled for every rate."""
    dice = random.Random(seed)
    draws = [dice.expovariate(1) for _ in range(num_requests - 1)]
    return [draw * len(draws) / sum(draws) / rate for draw in draws] + [math.inf]


def grid(low: float, high: float, steps: int) -> list[float]:
    """As many rates as bisection can tell apart in `steps`, in a geometric series."""
    if steps == 1:
        return [math.sqrt(low * high)]
    return [float(rate) for rate in np.geomspace(low, high, 2**steps - 1)]


async def highest_rate(rates: list[float], holds: Callable[[float], Awaitable[bool]]) -> float:
    """Of the rising `rates`, or 0."""
    good, bad = -1, len(rates)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if await holds(rates[middle]) else (good, middle)
    return rates[good] if good >= 0 else 0
