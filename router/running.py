"""A job on one worker."""

import asyncio
from collections.abc import Callable

import grpc

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.common.rpc import error_of
from kvrelay.proto.worker_pb2 import Job, Update


class JobFailedError(Exception):
    def __init__(self, worker_id: str, error: KvrelayError, *, lost_worker: bool) -> None:
        """`lost_worker` means that the worker died or hung with the job in hand."""
        super().__init__(str(error))
        self.worker_id = worker_id
        self.error = error
        self.lost_worker = lost_worker


class RunningJob:
    def __init__(
        self,
        worker_id: str,
        call: "grpc.aio.UnaryStreamCall[Job, Update]",
        connected: bool,
        closed: Callable[["RunningJob"], None],
    ) -> None:
        """`connected` says whether the worker had a connection on which to get the job."""
        self.next_event = 0
        self._worker_id = worker_id
        self._call = call
        self._connected = connected
        self._accepted = False
        self._closed: Callable[[RunningJob], None] | None = closed
        self._abort: KvrelayError | None = None

    async def read(self) -> Update:
        """Raises `JobFailedError`. Do not read past the update that has a finish reason."""
        error: KvrelayError
        try:
            if isinstance(update := await self._call.read(), Update):
                self._accepted, self.next_event = True, update.next_event
                return update
            error = UnavailableError(f"{self._worker_id} ended the job without finishing it")
        except grpc.aio.AioRpcError as failure:
            error = error_of(failure, self._worker_id)
        except asyncio.CancelledError:
            if not self._abort or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            error = self._abort
        # A worker that never answered may have hung before the job came, as when a node is cut off.
        had_it = self._accepted or (self._connected and not self._abort)
        lost = had_it and type(error) is UnavailableError
        raise JobFailedError(self._worker_id, error, lost_worker=lost)

    def abort(self, error: KvrelayError) -> None:
        """Makes `read` fail, for a worker that may never answer."""
        self._abort = self._abort or error
        self._call.cancel()

    def close(self) -> None:
        """Cancels the job if it still runs, and gives back its claim."""
        self._call.cancel()
        closed, self._closed = self._closed, None
        if closed:
            closed(self)
