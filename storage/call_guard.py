"""Deadlines and rests around a store, which may hang or fail at any time."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from kvrelay.common.background_thread import BackgroundThread

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5.0
REST_S = 1.0  # After an error.
LONG_REST_S = 15.0  # After a timeout, which is dearer to repeat.


class StoreCallGuard:
    """For one thread's calls. A call that is given up may go on, so it must touch no pool."""

    def __init__(self, doing: str) -> None:
        self.num_failures = 0
        self._doing = doing
        self._thread = BackgroundThread("kv-store")
        self._last: Future[Any] | None = None
        self._resting_until_s = 0.0
        self._is_failing = False

    def call(self, task: Callable[[], T]) -> T | None:
        """None if it failed or took too long, and at once for a while after that."""
        if (self._last and not self._last.done()) or time.monotonic() < self._resting_until_s:
            return None
        self._last = result = self._thread.submit(task)
        answered = wait([result], TIMEOUT_S).done
        if error := result.exception() if answered else f"no answer in {TIMEOUT_S:g} s":
            if not self._is_failing:
                logger.warning("cannot %s storage, so serving without: %s", self._doing, error)
            self.num_failures += 1
            self._is_failing = True
            self._resting_until_s = time.monotonic() + (REST_S if answered else LONG_REST_S)
            return None
        if self._is_failing:
            logger.info("can %s storage again", self._doing)
        self._is_failing, self._last = False, None
        return result.result()
