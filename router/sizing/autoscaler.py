"""Decides when to switch workers' roles, and when to add or remove workers."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvrelay.router.sizing.need import ClusterSize, Need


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
    """For how long the need must have called for each kind of change, without a break."""

    switch_s: float = 20.0
    add_s: float = 10.0
    remove_s: float = 180.0


class Autoscaler:
    """Follows the cluster's `Need` without flapping. Call `decide` about once a second."""

    def __init__(
        self, min_workers: int, max_workers: int, patience: Patience | None = None
    ) -> None:
        self._min_workers = min_workers
        self._max_workers = max_workers
        self._patience = patience or Patience()
        self._longest_s = max(vars(self._patience).values())
        self._history: deque[tuple[float, Need]] = deque()  # Oldest first.

    def decide(self, now_s: float, current: ClusterSize, need: Need) -> Decision | None:
        """The next change, if one is due.

        `current` must show every earlier decision as done: it counts the workers that are starting,
        and a switching worker in its new role. It leaves out the workers that are being removed.
        """
        history = self._history
        history.append((now_s, need))
        while len(history) > 1 and history[1][0] <= now_s - self._longest_s:
            history.popleft()
        total = self._total(now_s, current.total)
        wanted = need.split(total)
        if switch := self._switch(now_s, current, total):
            role = "prefill" if switch > 0 else "decode"
            size = ClusterSize(current.prefill + switch, current.decode - switch)
            return Decision("switch", role, abs(switch), size, need.reason)
        if not (change := total - current.total):
            return None
        # Change the role that is furthest from its wanted number, and by no more than that.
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

        def wanted(need: Need) -> int:
            return need.size.total

        at_least = min(self._recent(now_s, self._patience.add_s, wanted), default=0)
        at_most = max(self._recent(now_s, self._patience.remove_s, wanted), default=math.inf)
        total = int(max(min(current, at_most), at_least))
        return min(max(total, self._min_workers), self._max_workers)

    def _switch(self, now_s: float, current: ClusterSize, total: int) -> int:
        """How many decode workers should become prefill workers. Negative for the reverse."""
        if current.prefill and not current.decode:
            return -1
        ideals = self._recent(now_s, self._patience.switch_s, lambda n: n.ideal_prefill(total))
        if not ideals:
            return 0
        # The ideal must be half a worker beyond the point at which it rounds to another number.
        fewest, most = math.floor(min(min(ideals), total - 1) - 0.5), math.floor(max(ideals) + 0.5)
        to_prefill = min(fewest - current.prefill, current.decode - (total - fewest))
        to_decode = min(current.prefill - most, total - most - current.decode)
        return max(to_prefill, 0) - max(to_decode, 0)

    def _recent(self, now_s: float, span_s: float, value: Callable[[Need], float]) -> list[float]:
        """`value` of each need in the last `span_s`. Empty if the history is not yet that long."""
        values = []
        for at_s, need in reversed(self._history):
            values.append(value(need))
            if at_s <= now_s - span_s:
                return values
        return []

    def _describe_bounds(self, wanted: int) -> str:
        if wanted > self._max_workers:
            return f", but --max-workers is {self._max_workers}"
        return f", but --min-workers is {self._min_workers}" if wanted < self._min_workers else ""
