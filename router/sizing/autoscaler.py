"""Decides when to switch workers' roles, and when to add or remove workers."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvrelay.router.sizing.need import ClusterSize, Need

# A prefill worker switches to decode only once the ideal number of prefill workers is this far
# below the actual number, or below half of it, so that noise does not switch a role back and forth.
_HYSTERESIS = 0.85


@dataclass(frozen=True)
class Decision:
    """One change to the cluster, for the caller to carry out."""

    action: Literal["switch", "add", "remove"]
    role: str  # The role of the workers to add or remove. For a switch, the role that they get.
    count: int
    size: ClusterSize  # The cluster after the change.
    reason: str

    def __str__(self) -> str:
        workers = "worker" if self.count == 1 else "workers"
        if self.action == "switch":
            return f"switch {self.count} {workers} to {self.role}: {self.reason}"
        return f"{self.action} {self.count} {self.role} {workers}: {self.reason}"


@dataclass(frozen=True)
class Patience:
    """The delays before each kind of change. The need must require the change throughout."""

    # A switch to decode interrupts no stream, so it waits for only a quarter of this time.
    switch_s: float = 20.0
    add_s: float = 10.0
    remove_s: float = 180.0


class _Sample(NamedTuple):
    time_s: float
    need: Need
    total: int  # `need.size.total`.


class Autoscaler:
    """Follows the cluster's `Need` without flapping. Call `decide` about once a second."""

    def __init__(
        self, min_workers: int, max_workers: int, patience: Patience | None = None
    ) -> None:
        self._min_workers = min_workers
        self._max_workers = max_workers
        self._patience = patience or Patience()
        self._longest_s = max(vars(self._patience).values())
        self._history: deque[_Sample] = deque()  # Oldest first.

    def decide(self, now_s: float, current: ClusterSize, need: Need) -> Decision | None:
        """The next change, if one is due.

        `current` must show every earlier decision as done: it counts the workers that are starting,
        and a switching worker in its new role. It leaves out the workers that are being removed.
        """
        history = self._history
        history.append(_Sample(now_s, need, need.size.total))
        while len(history) > 1 and history[1].time_s <= now_s - self._longest_s:
            history.popleft()
        total = self._total(now_s, current.total)
        wanted = need.split(total)
        if switch := self._switch(now_s, current, total):
            role = "prefill" if switch > 0 else "decode"
            size = ClusterSize(current.prefill + switch, current.decode - switch)
            return Decision("switch", role, abs(switch), size, need.reason)
        if not (change := total - current.total):
            return None
        # Change the role that is furthest from its wanted number, but not past that number.
        pick = max if change > 0 else min
        decode_gap, prefill_gap = wanted.decode - current.decode, wanted.prefill - current.prefill
        gap = pick(decode_gap, prefill_gap)
        count = min(gap, change, key=abs)
        role = "decode" if gap == decode_gap else "prefill"
        size = current._replace(**{role: getattr(current, role) + count})
        reason = need.reason + self._describe_bounds(need.size.total)
        return Decision("add" if change > 0 else "remove", role, abs(count), size, reason)

    def _total(self, now_s: float, current: int) -> int:
        """The number of workers to have now."""
        patience = self._patience
        at_least = min((each.total for each in self._recent(now_s, patience.add_s)), default=0)
        at_most = max((s.total for s in self._recent(now_s, patience.remove_s)), default=math.inf)
        total = int(max(min(current, at_most), at_least))
        return min(max(total, self._min_workers), self._max_workers)

    def _switch(self, now_s: float, current: ClusterSize, total: int) -> int:
        """How many decode workers should become prefill workers. Negative for the reverse."""
        if current.prefill and not current.decode:
            return -1
        span_s = self._patience.switch_s
        if total > current.total:  # A switch goes first, since it helps sooner than a new worker.
            span_s = min(span_s, self._patience.add_s)

        def ideals(span_s: float) -> list[float]:
            return [each.need.ideal_prefill(total) for each in self._recent(now_s, span_s)]

        fewest = math.floor(min(ideals(span_s), default=0))
        highest = max(ideals(span_s / 4), default=total)
        most = math.floor(highest + min(_HYSTERESIS, highest))
        # A role gives up only the workers that it would not need in a cluster of `total`.
        to_prefill = min(fewest - current.prefill, current.decode - (total - fewest))
        to_decode = min(current.prefill - most, total - most - current.decode)
        return max(to_prefill, 0) - max(to_decode, 0)

    def _recent(self, now_s: float, span_s: float) -> list[_Sample]:
        """The samples of the last `span_s`. Empty if the history is not yet that long."""
        samples = []
        for sample in reversed(self._history):
            samples.append(sample)
            if sample.time_s <= now_s - span_s:
                return samples
        return []

    def _describe_bounds(self, wanted: int) -> str:
        if wanted > self._max_workers:
            return f", but --max-workers is {self._max_workers}"
        return f", but --min-workers is {self._min_workers}" if wanted < self._min_workers else ""
