"""The gRPC face of a worker. It runs on an event loop, and never waits for the model."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import grpc

from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.common.faults import FaultPoints
from kvrelay.common.net.rpc import grpc_status_for
from kvrelay.proto import worker_pb2 as pb
from kvrelay.proto.worker_pb2_grpc import WorkerServicer
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.fault_injection import arm_fault
from kvrelay.worker.ranks.link import Arm
from kvrelay.worker.role import JobCall

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")

_FLUSH_WAIT_S = 3


class WorkerService(WorkerServicer):
    def __init__(self, core: WorkerCore, calls: OpenCalls, drain_timeout_s: float) -> None:
        self._core = core
        self._calls = calls
        self._drain_timeout_s = drain_timeout_s

    async def Run(self, request: pb.Job, context: Context) -> AsyncIterator[pb.Update]:
        loop = asyncio.get_running_loop()

        def deliver(report: pb.Update | KvrelayError) -> None:
            self._core.defer(lambda: send(report))

        def send(report: pb.Update | KvrelayError) -> None:
            if isinstance(report, pb.Update):
                report.next_event = self._core.next_event
            loop.call_soon_threadsafe(reports.put_nowait, report)

        def end(_: object) -> None:
            self._core.cancel(call)
            self._calls.close(reports)

        call = JobCall(request, deliver)
        async with _explaining(context):
            reports = self._calls.open(request)
            # Unlike a `finally`, this also runs if the call is cancelled in the middle of a write.
            context.add_done_callback(end)  # type: ignore[arg-type]
            self._core.submit(call)
            while True:
                report = await reports.get()
                if isinstance(report, KvrelayError):
                    raise report
                yield report
                if report.finish_reason:
                    return

    async def GetState(self, request: pb.StateRequest, context: Context) -> pb.State:
        state = self._core.state()
        state.draining = self._calls.draining
        state.other_load_tokens = self._calls.load_of_other_routers(request.router)
        return state

    async def GetSnapshot(self, request: pb.SnapshotRequest, context: Context) -> pb.Snapshot:
        async with _explaining(context):
            self._core.check_incarnation(request.incarnation)
            return await self._on_loop(self._core.snapshot)

    async def GetHoldings(self, request: pb.HoldingsRequest, context: Context) -> pb.Holdings:
        async with _explaining(context):
            holdings = await self._on_loop(lambda: self._core.holdings(request.request_prefix))
        holdings.calls = self._calls.count(request.request_prefix)
        return holdings

    async def FlushCache(self, request: pb.FlushRequest, context: Context) -> pb.FlushReply:
        async with _explaining(context):
            await self._core.wait_for_writes(_FLUSH_WAIT_S)  # They hold pages, and add to the host.
            await self._on_loop(self._core.flush_cache)
        return pb.FlushReply()

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainReply:
        timeout_s = request.timeout_s if request.HasField("timeout_s") else self._drain_timeout_s
        async with _explaining(context):
            if request.undo:
                self._calls.resume()
            else:
                self._calls.drain(timeout_s)
        return pb.DrainReply(timeout_s=timeout_s)

    async def ArmFault(self, request: pb.FaultRequest, context: Context) -> pb.FaultReply:
        async with _explaining(context):
            if request.rank > len(followers := self._core.followers):
                raise InvalidRequestError(f"the worker's last rank is {len(followers)}")
            # For a follower, this only checks it.
            arm_fault(
                FaultPoints(self._core.faults.enabled) if request.rank else self._core.faults,
                request,
            )
        if request.rank:
            message = Arm(request.SerializeToString())
            await asyncio.to_thread(followers[request.rank - 1].link.send, message)
        # Later, so that this reply leaves before a fault kills or pauses an idle worker.
        asyncio.get_running_loop().call_later(0.05, self._core.wake)
        return pb.FaultReply()

    async def ClearFaults(self, request: pb.ClearRequest, context: Context) -> pb.FaultReply:
        self._core.faults.clear()
        self._core.wake()
        for rank in self._core.followers:
            await asyncio.to_thread(rank.link.send, Arm(None))
        return pb.FaultReply()

    async def _on_loop(self, task: Callable[[], T]) -> T:
        """Runs it between two steps. The caller's deadline ends the wait."""
        return await asyncio.wrap_future(self._core.between_steps(task))


@contextlib.asynccontextmanager
async def _explaining(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except KvrelayError as error:
        await context.abort(grpc_status_for(error), str(error))
