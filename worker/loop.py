"""The one thread that touches a worker's role, cache and rooms. Others send it commands."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from kvrelay.common.pulse import Pulse

_MAX_COMMANDS = 1 << 16


class Loop:
    def __init__(self, pulse: Pulse, before_sleep: Callable[[], None] = lambda: None) -> None:
        self._pulse = pulse
        self._before_sleep = before_sleep
        self.ended: Future[None] = Future()  # Holds the exception that ended it, if one did.
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._woken = threading.Event()
        self._stopping = False

    def call(self, command: Callable[[], None]) -> bool:
        """Runs `command` before the next step. False if the queue is full."""
        if has_room := self._commands.qsize() < _MAX_COMMANDS:
            self.insist(command)
        return has_room

    def insist(self, command: Callable[[], None]) -> None:
        """Even if the queue is full: for a command that ends what an earlier one began."""
        self._commands.put(command)
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def start(self, step: Callable[[], float | None]) -> None:
        """`step` returns how long the loop may sleep; None means until it is woken."""
        self.ended.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[step], name="kv-loop", daemon=True).start()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def _run(self, step: Callable[[], float | None]) -> None:
        try:
            while True:
                self._pulse.beat()
                self._woken.clear()
                stopping = self._stopping
                for _ in range(self._commands.qsize()):
                    self._commands.get_nowait()()
                if stopping:
                    break
                sleep_s = step()
                self._pulse.rest()
                if sleep_s != 0 and not self._woken.is_set():
                    self._before_sleep()
                self._woken.wait(sleep_s)
        except Exception as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
