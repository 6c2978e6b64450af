"""A worker's gRPC service. It runs on an asyncio event loop, which never waits for the model."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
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
from kvrelay.worker.ranks.group import RemoteRank
from kvrelay.worker.ranks.link import SetFault
from kvrelay.worker.role import JobCall, is_last_update
from kvrelay.worker.role_switch import RoleSwitcher

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")

_FLUSH_WAIT_S = 3  # How long `FlushCache` waits for offloads to finish.


class WorkerService(WorkerServicer):
    """Implements the `Worker` service of proto/worker.proto, on top of a `WorkerCore`."""

    def __init__(
        self,
        core: WorkerCore,
        calls: OpenCalls,
        faults: FaultPoints,
        followers: Sequence[RemoteRank],
        drain_timeout_s: float,
        role_switcher: RoleSwitcher,
    ) -> None:
        self._role_switcher = role_switcher
        self._core = core
        self._calls = calls
        self._faults = faults
        self._followers = followers
        self._drain_timeout_s = drain_timeout_s

    async def Run(self, request: pb.Job, context: Context) -> AsyncIterator[pb.Update]:
        event_loop = asyncio.get_running_loop()

        # The role calls this on the worker loop's thread. The report is held on that thread until
        # the step's KV events are published, and then crosses to the event loop.
        def report_after_step(report: pb.Update | KvrelayError) -> None:
            self._core.defer(lambda: pass_to_event_loop(report))

        def pass_to_event_loop(report: pb.Update | KvrelayError) -> None:
            if isinstance(report, pb.Update):
                report.next_event = self._core.next_event
            event_loop.call_soon_threadsafe(reports.put_nowait, report)

        def on_call_done(_: object) -> None:
            self._core.cancel(call)
            self._calls.close(reports)

        call = JobCall(request, report_after_step)
        async with _errors_as_grpc_status(context):
            reports = self._calls.open(request)
            # Unlike a `finally`, this also runs if the call is cancelled in the middle of a write.
            context.add_done_callback(on_call_done)  # type: ignore[arg-type]
            self._core.submit(call)
            while True:
                report = await reports.get()
                if isinstance(report, KvrelayError):
                    raise report
                yield report
                if is_last_update(report):
                    return

    async def GetState(self, request: pb.StateRequest, context: Context) -> pb.State:
        state = self._core.state()
        state.draining = self._calls.draining
        state.other_load_tokens = self._calls.load_of_other_routers(request.router)
        return state

    async def GetSnapshot(self, request: pb.SnapshotRequest, context: Context) -> pb.CacheSnapshot:
        async with _errors_as_grpc_status(context):
            self._core.check_incarnation(request.incarnation)
            return await self._on_loop(self._core.snapshot)

    async def GetHoldings(self, request: pb.HoldingsRequest, context: Context) -> pb.Holdings:
        async with _errors_as_grpc_status(context):
            holdings = await self._on_loop(lambda: self._core.holdings(request.request_prefix))
        holdings.calls = self._calls.count(request.request_prefix)
        return holdings

    async def FlushCache(self, request: pb.FlushRequest, context: Context) -> pb.FlushReply:
        async with _errors_as_grpc_status(context):
            # An offload in progress holds pages, and would refill the host tier after the flush.
            await self._core.wait_for_offloads(_FLUSH_WAIT_S)
            await self._on_loop(self._core.flush_cache)
        return pb.FlushReply()

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainReply:
        timeout_s = request.timeout_s if request.HasField("timeout_s") else self._drain_timeout_s
        async with _errors_as_grpc_status(context):
            if request.undo:
                self._calls.resume()
            else:
                self._calls.drain(timeout_s)
        return pb.DrainReply(timeout_s=timeout_s)

    async def SwitchRole(self, request: pb.RoleRequest, context: Context) -> pb.RoleReply:
        async with _errors_as_grpc_status(context):
            await self._role_switcher.switch(request)
        return pb.RoleReply()

    async def ArmFault(self, request: pb.FaultRequest, context: Context) -> pb.FaultReply:
        async with _errors_as_grpc_status(context):
            if request.rank > len(self._followers):
                raise InvalidRequestError(f"the worker's last rank is {len(self._followers)}")
            # A follower cannot reply with an error, so a follower's fault is first validated here,
            # by arming it on a throwaway `FaultPoints`.
            arm_fault(FaultPoints(self._faults.enabled) if request.rank else self._faults, request)
        if request.rank:
            message = SetFault(request.SerializeToString())
            # The list of followers starts at rank 1.
            await asyncio.to_thread(self._followers[request.rank - 1].link.send, message)
        # Wake the loop a little later, so that this reply leaves before the fault kills or pauses
        # an idle worker.
        asyncio.get_running_loop().call_later(0.05, self._core.wake)
        return pb.FaultReply()

    async def ClearFaults(self, request: pb.ClearFaultsRequest, context: Context) -> pb.FaultReply:
        self._faults.clear()
        self._core.wake()
        for rank in self._followers:
            await asyncio.to_thread(rank.link.send, SetFault(None))
        return pb.FaultReply()

    async def _on_loop(self, task: Callable[[], T]) -> T:
        """Runs `task` between two of the worker's steps. The RPC's deadline ends the wait."""
        return await asyncio.wrap_future(self._core.between_steps(task))


@contextlib.asynccontextmanager
async def _errors_as_grpc_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except KvrelayError as error:
        await context.abort(grpc_status_for(error), str(error))
