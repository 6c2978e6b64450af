"""What happened to the requests that ended in the last minute, in a fixed amount of memory.

A request's *gap* is the longest time between two tokens of any of its choices. A request is *good*
if its time to first token (TTFT) and its gap both meet the latency targets. A *slot* is
a 2 s interval of the minute, and is unrelated to a worker's slots.
"""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.router.observability.request_trace import STAGES, RequestTrace

WINDOW_S = 60
_SLOT_S = 2  # Requests are added up in slots of this length, and forgotten a slot at a time.
_NUM_SLOTS = WINDOW_S // _SLOT_S
# Latencies are counted in bins that each end 4% above the last, which bounds a percentile's error.
_BIN_RATIO = 1.04
_SHORTEST_S = 1e-4


@dataclass(frozen=True)
class LatencySummary:
    """The percentiles of one kind of latency, and its maximum in each slot of the minute."""

    p50: float
    p90: float
    p99: float
    max: float
    max_by_slot: list[float | None]  # Oldest first. None for a slot in which no request ended.


@dataclass(frozen=True)
class RecentSummary:
    """The last minute's requests. `GET /cluster` has this under "recent"."""

    window_s: float  # Less than a minute in a router that has just started.
    requests: int  # The requests that reached a worker.
    refused: int  # With status 429.
    failed: int  # With status 503.
    output_tokens: int
    judged: int  # The requests that were compared with the latency targets.
    good: int  # The judged requests that met both targets and did not fail.
    missed_ttft: int
    missed_gap: int
    ttft_s: LatencySummary | None
    longest_gap_s: LatencySummary | None
    mean_stage_s: dict[str, float]


@dataclass
class _Histogram:
    counts: Counter[int] = field(default_factory=Counter)  # By bin.
    max_s: float | None = None

    def add(self, seconds: float) -> None:
        self.counts[math.ceil(math.log(max(seconds, _SHORTEST_S), _BIN_RATIO))] += 1
        self.max_s = max(self.max_s or 0.0, seconds)


@dataclass
class _Slot:
    counts: Counter[str] = field(default_factory=Counter)  # By field of `RecentSummary`.
    stages_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    ttft: _Histogram = field(default_factory=_Histogram)
    gap: _Histogram = field(default_factory=_Histogram)


class RecentRequests:
    """`Telemetry` records each request here as it ends, and `ClusterReport` reads the summary."""

    def __init__(
        self, get_targets: Callable[[], LatencyTargets], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`clock` must be the clock that `RequestTrace` uses."""
        self._get_targets = get_targets
        self._clock = clock
        self._start_s = clock()
        self._slots = deque((_Slot() for _ in range(_NUM_SLOTS)), _NUM_SLOTS)  # Oldest first.
        self._newest_slot = 0  # Slots are numbered from `_start_s`.

    def record(
        self, trace: RequestTrace, status: int, output_tokens: int, stages_s: Mapping[str, float]
    ) -> None:
        """Record a request that has just ended with this HTTP status."""
        now_s = self._advance()
        slot = self._slots[-1]
        slot.counts["refused"] += status == 429
        slot.counts["failed"] += status == 503
        slot.counts["output_tokens"] += output_tokens
        if stages_s and status != 429:
            slot.counts["requests"] += 1
            for stage, seconds in stages_s.items():
                slot.stages_s[stage] += seconds
        # A background request waits by design, so its latencies say nothing about the cluster.
        if trace.priority <= 0 and status != 429 and (stages_s or status == 503):
            if trace.ttft_s is not None:
                slot.ttft.add(trace.ttft_s)
            if trace.longest_gap_s:
                slot.gap.add(trace.longest_gap_s)
            self._judge(trace, now_s, slot.counts, has_failed=status == 503)

    def summarize(self) -> RecentSummary:
        now_s = self._advance()
        counts: Counter[str] = Counter()
        for slot in self._slots:
            counts.update(slot.counts)
        oldest_slot = max(self._newest_slot + 1 - _NUM_SLOTS, 0)
        return RecentSummary(
            window_s=now_s - self._start_s - oldest_slot * _SLOT_S,
            requests=counts["requests"],
            refused=counts["refused"],
            failed=counts["failed"],
            output_tokens=counts["output_tokens"],
            judged=counts["judged"],
            good=counts["good"],
            missed_ttft=counts["missed_ttft"],
            missed_gap=counts["missed_gap"],
            ttft_s=_summarize([slot.ttft for slot in self._slots]),
            longest_gap_s=_summarize([slot.gap for slot in self._slots]),
            mean_stage_s={
                stage: sum(slot.stages_s[stage] for slot in self._slots) / (counts["requests"] or 1)
                for stage in STAGES
            },
        )

    def _advance(self) -> float:
        """Add an empty slot for each interval that has begun, dropping the oldest. Return now."""
        now_s = self._clock()
        due = int((now_s - self._start_s) // _SLOT_S)
        self._slots.extend(_Slot() for _ in range(min(due - self._newest_slot, _NUM_SLOTS)))
        self._newest_slot = due
        return now_s

    def _judge(
        self, trace: RequestTrace, now_s: float, counts: Counter[str], *, has_failed: bool
    ) -> None:
        """Compare a request with the targets in force. A failed request is never good."""
        targets = self._get_targets()
        if not (targets.ttft_target_s or targets.itl_target_s):
            return
        waited_s = now_s - trace.start_s if trace.ttft_s is None else trace.ttft_s
        missed_ttft = waited_s > (targets.ttft_target_s or math.inf)
        missed_gap = trace.longest_gap_s > (targets.itl_target_s or math.inf)
        if trace.ttft_s is None and not (missed_ttft or has_failed):
            return  # The client left while the first token could still have come in time.
        counts["judged"] += 1
        counts["missed_ttft"] += missed_ttft
        counts["missed_gap"] += missed_gap
        counts["good"] += not (missed_ttft or missed_gap or has_failed)


def _summarize(histograms: Sequence[_Histogram]) -> LatencySummary | None:
    counts: Counter[int] = Counter()
    for histogram in histograms:
        counts.update(histogram.counts)
    if not counts:
        return None
    max_s = max(histogram.max_s or 0.0 for histogram in histograms)
    bins = sorted(counts.items())

    def percentile(percent: int) -> float:
        """The end of the bin that holds the percentile, or the maximum if that is lower."""
        num_left = math.ceil(percent * counts.total() / 100)
        bin_ = next(bin_ for bin_, count in bins if (num_left := num_left - count) <= 0)
        return min(_BIN_RATIO**bin_, max_s)

    max_by_slot = [histogram.max_s for histogram in histograms]
    return LatencySummary(percentile(50), percentile(90), percentile(99), max_s, max_by_slot)
