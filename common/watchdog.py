"""Tells a thread that is stuck from one that has much to do."""

import math
import time


class Watchdog:
    """One thread beats, and any may read."""

    def __init__(self) -> None:
        self._due_s = math.inf

    def beat(self, allowance_s: float = 0) -> None:
        """The work until the next beat may honestly take `allowance_s`."""
        self._due_s = time.monotonic() + allowance_s

    def pause(self) -> None:
        self._due_s = math.inf

    def overdue_s(self) -> float:
        return max(time.monotonic() - self._due_s, 0)
