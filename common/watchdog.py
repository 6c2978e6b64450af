"""Tells whether a worker's loop is stuck or merely busy with a long step."""

import math
import time


class Watchdog:
    """A deadline that the worker's loop extends with each heartbeat. Any thread may read it.

    A worker reports `overdue_s` to the router, which treats a large value as a hang.
    """

    def __init__(self) -> None:
        self._due_s = math.inf

    def heartbeat(self, next_within_s: float = 0) -> None:
        """Record that the loop is alive. The next heartbeat is due in `next_within_s`."""
        self._due_s = time.monotonic() + next_within_s

    def pause(self) -> None:
        """Remove the deadline until the next heartbeat, for a wait that is not a hang."""
        self._due_s = math.inf

    def overdue_s(self) -> float:
        """The time since the deadline passed, or 0 if it has not."""
        return max(time.monotonic() - self._due_s, 0)
