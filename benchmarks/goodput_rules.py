"""The rules of benchmarks/goodput.py: the arrivals, the good requests and the rate search.

A request is *good* if it meets the limits on TTFT and on the p99 gap between tokens. Goodput is the
highest arrival rate at which `GOOD_PERCENT` percent of requests are good. Nothing here does I/O.
"""

import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

GOOD_PERCENT = 90


@dataclass(frozen=True)
class Workload:
    """The lengths and latency limits of a run. Only results with equal workloads compare."""

    input_tokens: int
    output_tokens: int
    ttft_limit_s: float
    gap_limit_s: float
    # The number and the prompt length of the streams that are decoding when a long prompt arrives.
    streams: int
    stream_input_tokens: int


@dataclass
class ReplyTiming:
    """What the client measured of one request's reply, in seconds since the request was sent."""

    arrivals_s: list[float] = field(default_factory=list)  # When each chunk with tokens came.
    tokens: int = 0  # Output tokens by the server's count. 0 until the request has finished.
    error: str = ""
    # The request was not sent. It would have had the server to itself, so it has the timing of an
    # earlier request that did.
    assumed: bool = False

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0]

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals_s)]


def p99(gaps_s: list[float]) -> float:
    return float(np.percentile(gaps_s, 99)) if gaps_s else 0


def has_failed(timing: ReplyTiming, age_s: float, work: Workload) -> bool:
    """Whether a request that has run for `age_s` can no longer be good, whatever follows."""
    if timing.error:
        return True
    if not timing.arrivals_s:
        return age_s > work.ttft_limit_s
    to_come = 0 if timing.tokens else work.output_tokens - len(timing.arrivals_s)
    best_p99_s = p99(timing.gaps_s + [0.0] * to_come)
    return timing.ttft_s > work.ttft_limit_s or best_p99_s > work.gap_limit_s


def is_good(timing: ReplyTiming, work: Workload) -> bool:
    return timing.tokens == work.output_tokens and not has_failed(timing, math.inf, work)


def allowed_failures(num_requests: int) -> int:
    return num_requests * (100 - GOOD_PERCENT) // 100


def pauses_s(num_requests: int, rate: float, seed: int) -> list[float]:
    """The seconds from each Poisson arrival to the next, and infinity after the last.

    Every rate scales the same random sequence, whose mean is exactly 1.
    """
    rng = random.Random(seed)
    draws = [rng.expovariate(1) for _ in range(num_requests - 1)]
    return [draw * len(draws) / sum(draws) / rate for draw in draws] + [math.inf]


def grid(low: float, high: float, steps: int) -> list[float]:
    """As many rates as bisection can tell apart in `steps`, in a geometric series."""
    if steps == 1:
        return [math.sqrt(low * high)]
    return [float(rate) for rate in np.geomspace(low, high, 2**steps - 1)]


async def highest_rate(rates: list[float], holds: Callable[[float], Awaitable[bool]]) -> float:
    """Bisect the rising `rates` for the highest at which `holds` is true. 0 if there is none."""
    good, bad = -1, len(rates)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if await holds(rates[middle]) else (good, middle)
    return rates[good] if good >= 0 else 0
