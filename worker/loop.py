"""A rank's main loop: the only thread that may touch its role, its cache and its transfers."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from kvrelay.common.watchdog import Watchdog

_MAX_COMMANDS = 1 << 16
# Between two steps, commands may take this long, or a quarter of the last step if that is longer.
# That way a burst of new jobs does not pause token generation, and slow steps do not starve the
# commands.
COMMAND_BUDGET_S = 0.05


class WorkerLoop:
    """A thread that alternates between other threads' commands and a step, and sleeps when idle."""

    def __init__(
        self,
        watchdog: Watchdog,
        before_sleep: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`before_sleep` runs whenever the loop is about to go idle."""
        self._clock = clock
        self._watchdog = watchdog
        self._before_sleep = before_sleep
        self.ended: Future[None] = Future()  # Has the exception, if the loop crashed.
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._woken = threading.Event()
        self._stopping = False

    def enqueue(self, command: Callable[[], None]) -> bool:
        """Runs `command` between steps, after all earlier commands. False if the queue is full."""
        if has_room := self._commands.qsize() < _MAX_COMMANDS:
            self.enqueue_even_if_full(command)
        return has_room

    def enqueue_even_if_full(self, command: Callable[[], None]) -> None:
        """Like `enqueue`, for a command that must not be lost, such as a job's cancellation."""
        self._commands.put(command)
        self.wake()

    def wake(self) -> None:
        """Makes the loop run another step soon. For any thread."""
        self._woken.set()

    def start(self, step: Callable[[], float | None]) -> None:
        """Starts the thread. `step` returns how long the loop may sleep; None means until woken."""
        self.ended.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[step], name="kv-loop", daemon=True).start()

    def stop(self) -> None:
        """Makes the loop run its remaining commands and end. Does not wait: see `ended`."""
        self._stopping = True
        self.wake()

    def _run(self, step: Callable[[], float | None]) -> None:
        step_s = 0.0
        try:
            while True:
                self._watchdog.heartbeat()
                self._woken.clear()
                stopping = self._stopping
                self._run_commands(math.inf if stopping else max(COMMAND_BUDGET_S, step_s / 4))
                if stopping:
                    break
                started_s = self._clock()
                sleep_s = step()
                step_s = self._clock() - started_s
                self._watchdog.pause()
                if sleep_s != 0 and not self._woken.is_set():
                    self._before_sleep()
                self._woken.wait(sleep_s)
        except Exception as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    def _run_commands(self, budget_s: float) -> None:
        deadline_s = self._clock() + budget_s
        for _ in range(self._commands.qsize()):
            self._commands.get_nowait()()
            if self._clock() >= deadline_s:
                self.wake()  # The loop must not sleep on the commands that are left.
                return
