"""The gRPC face of a worker. It runs on an event loop, and never waits for the model."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc

from kvrelay.common.errors import KvrelayError
from kvrelay.common.faults import Fault
from kvrelay.common.rpc import status_of
from kvrelay.proto.worker_pb2 import (
    FaultReply,
    FaultRequest,
    FlushReply,
    FlushRequest,
    Job,
    State,
    StateRequest,
    Update,
)
from kvrelay.proto.worker_pb2_grpc import WorkerServicer
from kvrelay.worker.core import Core
from kvrelay.worker.role import Call

Context = grpc.aio.ServicerContext[Any, Any]


class Service(WorkerServicer):
    def __init__(self, core: Core) -> None:
        self._core = core

    async def Run(self, request: Job, context: Context) -> AsyncIterator[Update]:
        # Bounded by the job's max_new_tokens.
        reports: asyncio.Queue[Update | KvrelayError] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(report: Update | KvrelayError) -> None:
            self._core.defer(lambda: loop.call_soon_threadsafe(reports.put_nowait, report))

        call = Call(request, deliver)
        # Unlike a `finally`, this also runs when the call is cancelled in the middle of a write.
        context.add_done_callback(lambda _: self._core.cancel(call))  # type: ignore[arg-type]
        try:
            self._core.submit(call)
            while True:
                report = await reports.get()
                if isinstance(report, KvrelayError):
                    raise report
                yield report
                if report.finish_reason:
                    return
        except KvrelayError as error:
            await context.abort(status_of(error), str(error))

    async def GetState(self, request: StateRequest, context: Context) -> State:
        return self._core.state()

    async def FlushCache(self, request: FlushRequest, context: Context) -> FlushReply:
        flushed = asyncio.Event()
        self._core.flush_cache(
            partial(asyncio.get_running_loop().call_soon_threadsafe, flushed.set)
        )
        await flushed.wait()  # The caller's deadline ends this wait.
        return FlushReply()

    async def ArmFault(self, request: FaultRequest, context: Context) -> FaultReply:
        try:
            fault = Fault(request.action, request.delay_s)
            self._core.faults.arm(request.point, fault, request.times)
        except KvrelayError as error:
            await context.abort(status_of(error), str(error))
        return FaultReply()
