"""Tracks the `Run` calls that routers have open on this worker, and drains them."""

import asyncio
import math

from kvrelay.common.errors import HandedBackError, InvalidRequestError, KvrelayError
from kvrelay.proto.worker_pb2 import Job, Update

# The reports (updates, or a final error) that one call has yet to send. The job's output length
# bounds their number.
ReportQueue = asyncio.Queue[Update | KvrelayError]


class OpenCalls:
    """The open `Run` calls, each known by its queue of reports. Only for the event loop's thread.

    A *drain* refuses new jobs and gives the open ones time to finish. Jobs that are still open at
    its deadline are handed back to their routers, which continue them on other workers.
    """

    def __init__(self) -> None:
        self.idle = asyncio.Event()  # Set while no call is open.
        self.idle.set()
        self._jobs: dict[ReportQueue, Job] = {}
        self._drain_timer: asyncio.TimerHandle | None = None
        self._drain_deadline_s = math.inf
        self._shutting_down = False

    @property
    def draining(self) -> bool:
        return self._drain_timer is not None

    @property
    def shutting_down(self) -> bool:
        """Whether the worker drains in order to exit, which cannot be undone."""
        return self._shutting_down

    def open(self, job: Job) -> ReportQueue:
        if self.draining:
            raise HandedBackError("the worker is draining")
        reports = ReportQueue()
        self._jobs[reports] = job
        self.idle.clear()
        return reports

    def close(self, reports: ReportQueue) -> None:
        del self._jobs[reports]
        if not self._jobs:
            self.idle.set()

    def drain(self, timeout_s: float, *, shutting_down: bool = False) -> None:
        """Starts a drain of `timeout_s`. A second drain can only bring the deadline forward."""
        loop = asyncio.get_running_loop()
        if self._drain_timer:
            self._drain_timer.cancel()
        self._drain_deadline_s = min(loop.time() + timeout_s, self._drain_deadline_s)
        self._drain_timer = loop.call_at(self._drain_deadline_s, self._hand_back_all)
        self._shutting_down |= shutting_down

    def resume(self) -> None:
        """Undoes a drain, so that the worker takes jobs again."""
        if self._shutting_down:
            raise InvalidRequestError("the worker is shutting down")
        if self._drain_timer:
            self._drain_timer.cancel()
        self._drain_timer, self._drain_deadline_s = None, math.inf

    def load_of_other_routers(self, router: str) -> int:
        """The load, in tokens, that routers other than `router` have put on this worker."""
        return sum(job.load_tokens for job in self._jobs.values() if job.router != router)

    def count(self, request_prefix: str) -> int:
        """The open calls whose request ids start with `request_prefix`."""
        return sum(job.request_id.startswith(request_prefix) for job in self._jobs.values())

    def _hand_back_all(self) -> None:
        for reports in self._jobs:
            reports.put_nowait(HandedBackError("the worker's drain is over"))
