"""Reads a server's load from its metrics, and tells the router's own requests from the others.

The metrics are read in the background, apart from the health poll. A busy llama-server answers
only between two steps, which may take longer than the router's --hang-timeout.
"""

import asyncio
import logging
import time

from kvrelay.common.errors import KvrelayError
from kvrelay.router.routing.load import STREAM_TOKENS
from kvrelay.router.workers.http.engines.base import Engine, ServerLoad

logger = logging.getLogger(__name__)

# Rendering its metrics takes a vLLM server's event loop several milliseconds.
_MIN_INTERVAL_S = 0.9


class LoadMonitor:
    """The latest load of one server process. `HttpWorker` calls `refresh` at each poll."""

    def __init__(self, engine: Engine) -> None:
        self.load = ServerLoad()
        self.progress_s = 0.0  # When the metrics last showed that the server had computed.
        self.num_other_requests = 0  # From other routers, and from the server's direct clients.
        self._engine = engine
        self._reading: asyncio.Task[None] | None = None
        self._asked_s = 0.0
        # The most jobs that this router had on the server at once, since the last reading began
        # and in the interval before that. Metrics lag, so any of those jobs may be in a reading.
        self._most_jobs = self._most_jobs_before = 0

    @property
    def other_load_tokens(self) -> int:
        """The other requests' load, if each is as long as the running requests are on average."""
        context_tokens = self.load.held_tokens // max(self.load.running, 1)
        return self.num_other_requests * (STREAM_TOKENS + context_tokens)

    def note_jobs(self, num_jobs: int) -> None:
        """Record how many jobs this router has on the server."""
        self._most_jobs = max(self._most_jobs, num_jobs)

    def refresh(self, num_jobs: int) -> None:
        """Start a new reading, if one is due."""
        is_due = time.monotonic() - self._asked_s >= _MIN_INTERVAL_S
        if is_due and (not self._reading or self._reading.done()):
            self._most_jobs_before, self._most_jobs = self._most_jobs, num_jobs
            self._asked_s = time.monotonic()
            self._reading = asyncio.create_task(self._read())

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _read(self) -> None:
        before = self.load
        try:
            self.load = load = await self._engine.read_load()
        except KvrelayError as error:  # Routing then counts this router's own jobs alone.
            logger.debug("cannot read a server's load: %s", error)
            self.load, self.num_other_requests = ServerLoad(), 0
            return
        if (load.held_tokens, load.work_counter) != (before.held_tokens, before.work_counter):
            self.progress_s = time.monotonic()
        num_own = max(self._most_jobs, self._most_jobs_before)
        self.num_other_requests = max(load.running + load.waiting - num_own, 0)
