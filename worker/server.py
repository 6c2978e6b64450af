"""A whole worker, from its first rank. A Ray actor and a role binary both wrap this."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import grpc

from kvrelay.cache.event_publisher import KVEventPublisher
from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, RankLostError, RestartNeededError
from kvrelay.common.net.addresses import WILDCARDS, join_address, listen
from kvrelay.common.net.rpc import SERVER_OPTIONS, add_server_port
from kvrelay.engine.factory import build_engine
from kvrelay.proto.worker_pb2 import EventStream, State
from kvrelay.proto.worker_pb2_grpc import add_WorkerServicer_to_server
from kvrelay.transfer.backends import fake
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.room import REPEAT_INTERVAL_S
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.fault_injection import FaultInjectingRunner, FaultInjector, PageHoarder
from kvrelay.worker.ranks.group import RankGroup
from kvrelay.worker.ranks.rank import WorkerRank
from kvrelay.worker.role import RoleFactory
from kvrelay.worker.service import WorkerService

if TYPE_CHECKING:
    from kvrelay.worker.probes import ProbeServer

logger = logging.getLogger(__name__)

_LAST_STEP_TIMEOUT_S = 10
_LAST_WORDS_S = 2  # After the drain, for handing back the jobs that are left.
_LAST_WRITES_S = 20  # And for the pages on their way to storage.


class WorkerServer:
    """Building it loads the model. Then, on one event loop: `start`, `wait`, `stop`."""

    def __init__(self, plan: WorkerPlan, make_role: RoleFactory, rank_group: RankGroup) -> None:
        self._plan, self._listen, secret = plan, plan.listen, plan.access.cluster_secret
        self._rank_group = rank_group
        listen(plan.listen.host, plan.listen.port).close()  # Fail before the slow part.
        self._probes: ProbeServer | None = None
        if plan.probes.metrics_port is not None:
            self._probe_listener = listen(
                plan.listen.host, plan.probes.metrics_port, "--metrics-port"
            )
        rank_group.gather()
        rank = WorkerRank(plan, 0, rank_group.board)
        self._host, self._advertised = rank.host, rank.advertised_host
        self._loop, self._station, rank_group.wake = rank.loop, rank.transport, rank.loop.wake
        events, faults = plan.worker.kv_events_config or KVEventsConfig(), rank.faults
        published = events.publisher == "zmq"
        engine = build_engine(
            rank.source,
            plan.engine,
            rank.loaded,
            rank_group,
            record_events=published,
            prefill_only=plan.role == "prefill",
            wake=rank.loop.wake,
        )
        transfer_manager = KVTransferManager(rank.rank_transfers, rank_group.peers())
        self._publisher = (
            KVEventPublisher(events, rank.host, faults, plan.access) if published else None
        )
        self._hoarder = PageHoarder(faults, engine.scheduler)
        if sabotage := FaultInjector(faults, rank.host, secret) if faults.enabled else None:
            faults.handlers["restart"] = lambda _: self._core.ask_for_restart("an injected fault")
            engine = dataclasses.replace(
                engine, runner=FaultInjectingRunner(engine.runner, sabotage)
            )
        identity = State(
            role=plan.role,
            version=version("kvrelay"),
            pids=[os.getpid(), *(follower.pid for follower in rank_group.ranks)],
            pp_size=plan.engine.pp_size,
            tp_size=plan.engine.tp_size,
            local_prefill_tokens=plan.worker.local_prefill_limit(engine.info.device),
            peer=transfer_manager.me,
            vocabulary=rank.source.vocabulary_digest if plan.role == "decode" else "",
            kernels=engine.info.kernels,
            device=engine.info.device,
            warning=fake.WARNING if transfer_manager.is_fake else "",
            events=self._describe_events(events.format),
            alarm_port=sabotage.alarm_port if sabotage else 0,
        )
        role = make_role(engine, transfer_manager, plan.worker)
        self._core = WorkerCore(
            identity, role, engine, transfer_manager, self._publisher, rank.loop, rank_group.ranks
        )
        self._calls = OpenCalls()
        gc.freeze()  # A full collection over all that torch has imported would show as a gap.

    async def start(self) -> str:
        """Returns the address for routers."""
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        service = WorkerService(self._core, self._calls, self._listen.drain_timeout_s)
        add_WorkerServicer_to_server(service, self._server)
        try:
            wanted = join_address(self._host, self._listen.port)
            self.port = add_server_port(self._server, wanted, self._plan.access.cluster_secret)
        except RuntimeError as error:
            raise ConfigError(f"port {self._listen.port} is already in use") from error
        self._loop.start(self._step)
        await self._server.start()
        address = join_address(self._advertised, self.port)
        if self._plan.probes.metrics_port is not None:
            from kvrelay.worker.probes import ProbeServer  # Slow to import.

            self._probes = ProbeServer(self._plan, address, self._core.state, self._calls)
            self._probes.start(self._probe_listener)
        logger.info("listening on %s", address)
        return address

    async def wait(self) -> None:
        """Returns after `stop`. Raises if the loop crashed, or if it needs a restart."""
        ended: asyncio.Future[Any] = asyncio.wrap_future(self._loop.ended)
        needed = asyncio.wrap_future(self._core.restart_needed)
        lost = asyncio.wrap_future(self._rank_group.lost)
        await asyncio.wait([ended, needed, lost], return_when=asyncio.FIRST_COMPLETED)
        error = lost.result() if lost.done() else ended.done() and ended.exception()
        if isinstance(error, RankLostError):
            logger.warning("restarting all ranks: %s", error)
            await self._server.stop(0)  # Nothing in hand can finish, so let it fail over now.
            raise error
        if needed.done():
            logger.warning("draining, to restart: %s", needed.result())
            await self.stop()
            raise RestartNeededError(needed.result())
        ended.result()

    async def stop(self) -> None:
        """Takes no new jobs. Those in hand finish, or after the drain timeout go elsewhere."""
        if not (crashed := self._loop.ended.done()):
            timeout_s = self._listen.drain_timeout_s
            self._calls.drain(timeout_s, for_good=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._calls.idle.wait(), timeout_s + _LAST_WORDS_S)
            await self._core.wait_for_writes(_LAST_WRITES_S)
        await self._server.stop(0 if crashed else _LAST_WORDS_S)
        if self._probes:
            await self._probes.stop()
        self._loop.stop()
        ended = asyncio.wrap_future(self._loop.ended)
        await asyncio.wait([ended], timeout=_LAST_STEP_TIMEOUT_S)
        self._rank_group.close()
        if ended.done():  # Until then the sockets are the loop's.
            ended.exception()  # `wait` reports it.
            self._station.close()
            if self._publisher:
                self._publisher.close()

    def _step(self) -> float | None:
        must_return = self._hoarder.between_steps()
        sleep_s = self._core.step()
        return REPEAT_INTERVAL_S if sleep_s is None and must_return else sleep_s

    def _describe_events(self, id_format: str) -> EventStream | None:
        if not self._publisher:
            return None
        live, replay = (
            join_address(self._advertised if host in (self._host, *WILDCARDS) else host, port)
            for host, port in (self._publisher.live_address, self._publisher.replay_address)
        )
        return EventStream(
            address=live,
            replay_address=replay,
            format=id_format,
            is_open=self._publisher.open.live,
            replay_is_open=self._publisher.open.replay,
        )
