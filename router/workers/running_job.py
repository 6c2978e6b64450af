"""A job that has been sent to one worker, and whether its failure counts as losing that worker.

A *job* is one choice of an API request. A worker is *lost* if it seems to die or hang while it has
the job. A job that loses several workers is suspected of killing them (dispatch/failover.py).
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.router.workers.base import JobStream
from kvrelay.router.workers.job import JobUpdate


@dataclass
class Liveness:
    """When a worker process was last known to be working. A restart gets a new `Liveness`.

    The worker's handle and its running jobs share this object.
    """

    accepted_job_s: float = 0.0  # When the worker last accepted a job.
    healthy_s: float = 0.0  # When the router sent the latest poll that found the worker healthy.


class JobFailedError(Exception):
    """A job failed on one worker. `FailoverState` decides whether it gets another attempt."""

    def __init__(
        self,
        worker_id: str,
        error: KvrelayError,
        *,
        lost_worker: bool,
        worker_recovered: Callable[[], bool] = lambda: False,
    ) -> None:
        """`lost_worker` means that the worker seemed to die or hang while it had the job.

        `worker_recovered` says whether the same process has been found healthy since.
        """
        super().__init__(str(error))
        self.worker_id = worker_id
        self.error = error
        self.lost_worker = lost_worker
        self.worker_recovered = worker_recovered


class RunningJob:
    """A job on one worker. The dispatcher reads its updates, and `WorkerHandle` may abort it."""

    def __init__(
        self,
        worker_id: str,
        stream: JobStream,
        was_connected: bool,
        on_close: Callable[["RunningJob"], None],
        liveness: Liveness | None = None,
    ) -> None:
        """`was_connected` says whether the worker had a connection when the job was sent."""
        self.stream = stream
        self._worker_id = worker_id
        self._was_connected = was_connected
        self.is_accepted = False
        self._on_close: Callable[[RunningJob], None] | None = on_close
        self._liveness = liveness or Liveness()
        self._abort_error: KvrelayError | None = None
        self._worker_hung = False

    async def read(self) -> JobUpdate:
        """Wait for the next update, or raise `JobFailedError`. Do not read past the last one."""
        try:
            update = await self.stream.read()
        except KvrelayError as error:
            raise self._failure(error) from None
        except asyncio.CancelledError:
            if not self._abort_error or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            raise self._failure(self._abort_error) from None
        if not self.is_accepted:
            self.is_accepted, self._liveness.accepted_job_s = True, time.monotonic()
        return update

    def abort(self, error: KvrelayError, *, worker_died: bool = False) -> None:
        """Make `read` fail with `error`, because the worker is dead or may never answer."""
        if not self._abort_error:
            self._abort_error, self._worker_hung = error, not worker_died
        self.stream.cancel()

    def close(self) -> None:
        """Cancel the job if it still runs, and release its load. A second call does nothing."""
        self.stream.cancel()
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close(self)

    def _failure(self, error: KvrelayError) -> JobFailedError:
        # A worker that hangs without accepting the job may have hung before the job came, as when
        # a node is cut off. A death always counts, because a job can kill a worker before the
        # worker has sent its acceptance.
        worker_had_job = self.is_accepted or (self._was_connected and not self._worker_hung)
        liveness, failed_s = self._liveness, time.monotonic()
        return JobFailedError(
            self._worker_id,
            error,
            lost_worker=worker_had_job and type(error) is UnavailableError,
            worker_recovered=lambda: liveness.healthy_s > failed_s,
        )
