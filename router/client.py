"""The router's line to one worker, and what it last learned over it."""

import logging
from collections.abc import Callable
from typing import Any

import grpc

from kvrelay.common.errors import UnavailableError
from kvrelay.common.network import split_address
from kvrelay.common.rpc import CHANNEL_OPTIONS, error_of
from kvrelay.proto.worker_pb2 import FlushRequest, Job, State, StateRequest, Update
from kvrelay.proto.worker_pb2_grpc import WorkerStub

logger = logging.getLogger(__name__)

_STATE_TIMEOUT_S = 3
_FLUSH_TIMEOUT_S = 120  # It waits for the step in progress.


class WorkerClient:
    def __init__(self, worker_id: str, role: str, model: str, changed: Callable[[], None]) -> None:
        """`changed` is called when the worker comes, goes or restarts."""
        self.id = worker_id
        self.role = role
        self.status = "starting"
        self.state = State()
        self.restarts = 0
        self.last_error: str | None = None
        self.mismatch: str | None = None  # With a worker of the other role.
        self.address: str | None = None
        self._model = model
        self._changed = changed
        self._channel: grpc.aio.Channel | None = None

    def connect(self, address: str) -> None:
        self.address = address
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = WorkerStub(self._channel)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close(_STATE_TIMEOUT_S)  # Or a `refresh` would be cancelled.

    async def refresh(self) -> None:
        if self._channel is None or self.status == "dead":
            return
        try:
            state = await self._stub.GetState(StateRequest(), timeout=_STATE_TIMEOUT_S)
        except grpc.aio.UsageError:
            return  # The channel is closed: the worker is about to have another address.
        except grpc.aio.AioRpcError as failure:
            status = "starting" if self.status == "starting" else "unreachable"
            self.set_status(status, f"no answer from {self.address}: {failure.details()}")
            return
        if state.role != self.role:
            self.set_status("unreachable", f"{self.address} is a {state.role} worker")
        elif (model := state.peer.spec.model) != self._model:
            problem = f"it serves the model {model}, but the router has {self._model}"
            self.set_status("unreachable", problem)
        else:
            self._accept(state)

    def set_status(self, status: str, error: str | None) -> None:
        if self.status == "dead":
            return
        previous, self.status, self.last_error = self.status, status, error
        if status != previous:
            level = logging.WARNING if error else logging.INFO
            logger.log(level, "%s is %s%s", self.id, status, f": {error}" if error else "")
            self._changed()

    def run(self, job: Job) -> "RunningJob":
        job.incarnation = self.state.peer.incarnation
        return RunningJob(self, self._stub.Run(job))

    async def flush_cache(self) -> None:
        try:
            await self._stub.FlushCache(FlushRequest(), timeout=_FLUSH_TIMEOUT_S)
        except grpc.aio.AioRpcError as failure:
            raise error_of(failure, self.id) from None

    def describe(self) -> dict[str, Any]:
        """Its entry in `GET /cluster`."""
        state = self.state
        totals = {field.name: getattr(state.totals, field.name) for field in _TOTALS}
        return {
            "id": self.id,
            "role": self.role,
            "state": self.status,
            "host": split_address(self.address)[0] if self.address else None,
            "pids": list(state.pids),
            "incarnation": state.peer.incarnation or None,
            "version": state.version or None,
            "kernels": state.kernels or None,
            "restarts": self.restarts,
            "last_error": self.last_error or self.mismatch or state.last_error or None,
            "warning": state.warning or None,
            "faults_fired": dict(state.faults_fired),
            "running": state.running,
            "waiting": state.waiting,
            "rooms": state.rooms,
            "pages": {field.name: getattr(state.pages, field.name) for field in _PAGES},
            "totals": {k: v if isinstance(v, int) else dict(v) for k, v in totals.items()},
        }

    def _accept(self, state: State) -> None:
        restarted = self.state.peer.incarnation not in ("", state.peer.incarnation)
        state.peer.id = self.id
        self.state = state
        if self.status != "ready":
            self.set_status("ready", None)
        if restarted:
            self.restarts += 1
            self._changed()


_PAGES = State().pages.DESCRIPTOR.fields
_TOTALS = State().totals.DESCRIPTOR.fields


class RunningJob:
    def __init__(self, worker: WorkerClient, call: "grpc.aio.UnaryStreamCall[Job, Update]") -> None:
        self._worker = worker
        self._call = call

    async def read(self) -> Update:
        """Raises the worker's error. Do not read past the update that has a finish reason."""
        try:
            update = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            error = error_of(failure, self._worker.id)
            if isinstance(error, UnavailableError):
                await self._worker.refresh()  # So that the next attempt knows.
            raise error from None
        if not isinstance(update, Update):
            raise UnavailableError(f"{self._worker.id} ended the job without finishing it")
        return update

    def cancel(self) -> None:
        self._call.cancel()
