"""The jobs that routers have open on this worker, and the drain. All on the event loop."""

import asyncio
import math

from kvrelay.common.errors import HandedBackError, InvalidRequestError, KvrelayError
from kvrelay.proto.worker_pb2 import Job, Update

ReportQueue = asyncio.Queue[Update | KvrelayError]  # Bounded by the job's length.


class OpenCalls:
    def __init__(self) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._jobs: dict[ReportQueue, Job] = {}
        self._drain: asyncio.TimerHandle | None = None
        self._drain_ends_s = math.inf
        self._leaving = False

    @property
    def draining(self) -> bool:
        return self._drain is not None

    @property
    def leaving(self) -> bool:
        """Whether its drain can no longer be undone."""
        return self._leaving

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

    def drain(self, timeout_s: float, *, for_good: bool = False) -> None:
        """Refuses new jobs, and hands back those that are still open after `timeout_s`."""
        loop = asyncio.get_running_loop()
        if self._drain:
            self._drain.cancel()
        self._drain_ends_s = min(loop.time() + timeout_s, self._drain_ends_s)
        self._drain = loop.call_at(self._drain_ends_s, self._hand_back)
        self._leaving |= for_good

    def resume(self) -> None:
        if self._leaving:
            raise InvalidRequestError("the worker is shutting down")
        if self._drain:
            self._drain.cancel()
        self._drain, self._drain_ends_s = None, math.inf

    def load_of_other_routers(self, router: str) -> int:
        return sum(job.load_tokens for job in self._jobs.values() if job.router != router)

    def count(self, request_prefix: str) -> int:
        return sum(job.request_id.startswith(request_prefix) for job in self._jobs.values())

    def _hand_back(self) -> None:
        for reports in self._jobs:
            reports.put_nowait(HandedBackError("the worker's drain is over"))
