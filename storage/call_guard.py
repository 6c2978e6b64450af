"""A deadline and a backoff for calls to a store, which may hang or fail at any time."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from kvrelay.common.background_thread import BackgroundThread

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5.0
_BACKOFF_AFTER_ERROR_S = 1.0
_BACKOFF_AFTER_TIMEOUT_S = 15.0  # Longer, because each timeout holds up a request.


class StoreCallGuard:
    """Runs calls to a store on a helper thread, so that the caller can give up on a slow one.

    Each calling thread needs its own guard. A call that was given up on may still finish later, so
    a call must never touch a KV pool.
    """

    def __init__(self, action: str) -> None:
        """`action` is for the log: "read from" or "write to"."""
        self.num_failures = 0
        self._action = action
        self._thread = BackgroundThread("kv-store")
        self._last_call: Future[Any] | None = None
        self._retry_at_s = 0.0
        self._is_failing = False

    def call(self, task: Callable[[], T]) -> T | None:
        """Return the task's result, or None if it raised or took too long.

        After a failure, returns None at once until the backoff has passed and the failed call has
        ended.
        """
        if (self._last_call and not self._last_call.done()) or time.monotonic() < self._retry_at_s:
            return None
        self._last_call = result = self._thread.submit(task)
        answered = wait([result], TIMEOUT_S).done
        if error := result.exception() if answered else f"no answer in {TIMEOUT_S:g} s":
            if not self._is_failing:
                logger.warning("cannot %s storage, so serving without: %s", self._action, error)
            self.num_failures += 1
            self._is_failing = True
            backoff_s = _BACKOFF_AFTER_ERROR_S if answered else _BACKOFF_AFTER_TIMEOUT_S
            self._retry_at_s = time.monotonic() + backoff_s
            return None
        if self._is_failing:
            logger.info("can %s storage again", self._action)
        self._is_failing, self._last_call = False, None
        return result.result()
