"""The simulator's virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class VirtualClock:
    """Runs scheduled actions in order of their times, jumping from each to the next."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()  # Actions with equal times run in the order of their scheduling.

    def after(self, delay_s: float, action: Callable[[], None]) -> None:
        self.at(self.now_s + delay_s, action)

    def at(self, time_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (max(time_s, self.now_s), next(self._order), action))

    def run_until(self, time_s: float | None) -> None:
        """Run every action that is due by `time_s`. With None, run until no action is left."""
        while self._due and (time_s is None or self._due[0][0] <= time_s):
            self.now_s, _, action = heapq.heappop(self._due)
            action()
        self.now_s = time_s or self.now_s
