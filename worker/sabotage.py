"""The faults that strike a whole worker: its process, its steps and its pool."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from kvrelay.cache.base import BasePrefixCache, PageTable
from kvrelay.common.faults import Fault, Faults
from kvrelay.common.network import listen
from kvrelay.engine.batch import Batch
from kvrelay.engine.runner import Runner

logger = logging.getLogger(__name__)

# A stopped process cannot wake itself. This one does, when the time is up or anybody connects.
# Its input closes once the worker runs again, or has died.
_WAKER = """
import os, select, signal, sys
worker, alarm, delay_s = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
select.select([0, alarm], [], [], delay_s)
while not select.select([0], [], [], 0.05)[0]:
    os.kill(worker, signal.SIGCONT)
"""


class Sabotage:
    """Stands in for the runner on a worker that was started with --enable-fault-injection."""

    def __init__(
        self,
        faults: Faults,
        runner: Runner,
        cache: BasePrefixCache,
        host: str,
        restart: Callable[[str], object],
    ) -> None:
        self._faults = faults
        self._runner = runner
        self._cache = cache
        self._alarm = listen(host)
        self._alarm.setblocking(False)
        self.alarm_port: int = self._alarm.getsockname()[1]
        self._hoard: PageTable | None = None
        self._hoard_until_s = 0.0
        faults.handlers = {
            "kill": self._kill,
            "pause": self._pause,
            "restart": lambda _: restart("an injected fault"),
        }

    def forward(self, batch: Batch) -> list[int]:
        if fault := self._faults.fire("step", (entry.request.id for entry in batch)):
            self._faults.sleep(fault.delay_s)
        return self._runner.forward(batch)

    def between_steps(self) -> bool:
        """True while it has to be called again."""
        fault = self._faults.fire("loop")
        over = time.monotonic() > self._hoard_until_s or not self._faults.is_armed("loop")
        if self._hoard and (fault or over):
            self._cache.release(self._hoard)
            self._hoard = None
        if fault:
            self._hoard = self._cache.acquire([], None)
            self._hoard_until_s = time.monotonic() + fault.delay_s
            pages = self._cache.counts()
            self._cache.grow(self._hoard, pages.free + pages.cached - fault.spare_pages)
        return self._hoard is not None

    def _kill(self, fault: Fault) -> None:
        logger.warning("an injected fault kills this worker")
        os.kill(os.getpid(), signal.SIGKILL)

    def _pause(self, fault: Fault) -> None:
        logger.warning("an injected fault pauses this worker for %g s", fault.delay_s)
        with contextlib.suppress(BlockingIOError):
            while True:  # Calls to wake up that came while it was awake.
                self._alarm.accept()[0].close()
        alarm = self._alarm.fileno()
        arguments = map(str, (os.getpid(), alarm, fault.delay_s))
        command = [sys.executable, "-I", "-S", "-c", _WAKER, *arguments]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[alarm], start_new_session=True
        ):
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.05)  # From another thread than the main one, the stop is not instant.
