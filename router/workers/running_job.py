"""A job on one worker."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.common.net.rpc import error_from_grpc
from kvrelay.proto.worker_pb2 import Job, Update


@dataclass
class Liveness:
    """When one incarnation of a worker last showed signs of life. Its client and jobs share it."""

    accepted_job_s: float = 0.0
    healthy_s: float = 0.0  # When the last poll was sent whose answer showed no stuck step.


class JobFailedError(Exception):
    def __init__(
        self,
        worker_id: str,
        error: KvrelayError,
        *,
        lost_worker: bool,
        worker_recovered: Callable[[], bool] = lambda: False,
    ) -> None:
        """`lost_worker` means that the worker seemed to die or hang with the job in hand.

        `worker_recovered` says whether the same process has been found healthy since.
        """
        super().__init__(str(error))
        self.worker_id = worker_id
        self.error = error
        self.lost_worker = lost_worker
        self.worker_recovered = worker_recovered


class RunningJob:
    def __init__(
        self,
        worker_id: str,
        call: "grpc.aio.UnaryStreamCall[Job, Update]",
        connected: bool,
        closed: Callable[["RunningJob"], None],
        liveness: Liveness | None = None,
    ) -> None:
        """`connected` says whether the worker had a connection on which to get the job."""
        self.next_event = 0
        self._worker_id = worker_id
        self._call = call
        self._connected = connected
        self._accepted = False
        self._closed: Callable[[RunningJob], None] | None = closed
        self._liveness = liveness or Liveness()
        self._abort: KvrelayError | None = None
        self._worker_hung = False

    async def read(self) -> Update:
        """Raises `JobFailedError`. Do not read past the update that has a finish reason."""
        error: KvrelayError
        try:
            if isinstance(update := await self._call.read(), Update):
                if not self._accepted:
                    self._accepted, self._liveness.accepted_job_s = True, time.monotonic()
                self.next_event = update.next_event
                return update
            error = UnavailableError(f"{self._worker_id} ended the job without finishing it")
        except grpc.aio.AioRpcError as failure:
            error = error_from_grpc(failure, self._worker_id)
        except asyncio.CancelledError:
            if not self._abort or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            error = self._abort
        # A worker that never answered may have hung before the job came, as when a node is cut off.
        # But a job can kill a worker before the acceptance has left it, so a death always counts.
        had_it = self._accepted or (self._connected and not self._worker_hung)
        liveness, failed_s = self._liveness, time.monotonic()
        raise JobFailedError(
            self._worker_id,
            error,
            lost_worker=had_it and type(error) is UnavailableError,
            worker_recovered=lambda: liveness.healthy_s > failed_s,
        )

    def abort(self, error: KvrelayError, *, worker_died: bool = False) -> None:
        """Makes `read` fail, for a worker that is dead or may never answer."""
        if not self._abort:
            self._abort, self._worker_hung = error, not worker_died
        self._call.cancel()

    def close(self) -> None:
        """Cancels the job if it still runs, and gives back its claim."""
        self._call.cancel()
        closed, self._closed = self._closed, None
        if closed:
            closed(self)
