"""Builds, serves and stops a worker. The Ray actor and the standalone commands both run this."""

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
from kvrelay.engine.decode_parts import DecodeParts
from kvrelay.engine.engine import Engine
from kvrelay.engine.factory import build_engine
from kvrelay.engine.parallel.cores import shared_cores_id
from kvrelay.proto.worker_pb2 import KVEventStream, Pacing, State
from kvrelay.proto.worker_pb2_grpc import add_WorkerServicer_to_server
from kvrelay.transfer.backends import fake
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.room import RETRANSMIT_INTERVAL_S
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.fault_injection import FaultInjectingRunner, PageHoarder
from kvrelay.worker.ranks.group import RankGroup
from kvrelay.worker.ranks.rank import WorkerRank
from kvrelay.worker.role import Role, WorkerResources
from kvrelay.worker.role_switch import RoleSwitcher
from kvrelay.worker.service import WorkerService
from kvrelay.worker.state import StateReporter

if TYPE_CHECKING:
    from kvrelay.worker.probes import ProbeServer

logger = logging.getLogger(__name__)

# How long `stop` waits for each stage of a shutdown, once the drain is over.
_HAND_BACK_TIMEOUT_S = 2  # For the unfinished jobs to be returned to their routers.
_OFFLOAD_TIMEOUT_S = 20  # For the copies of pages to lower cache tiers to finish.
_LAST_STEP_TIMEOUT_S = 10  # For the loop's thread to end.


class WorkerServer:
    """A whole worker, as run by its rank 0: the model, a role on top of it, and the servers.

    The constructor loads the model. Then call `start`, `wait` and `stop`, all on one event loop.
    """

    def __init__(
        self, plan: WorkerPlan, role_class: type[Role], rank_group: RankGroup, started_as: str = ""
    ) -> None:
        """`started_as` is the role that the worker's command names, if that is not the plan's."""
        self._plan, self._listen = plan, plan.listen
        self._rank_group = rank_group
        # Bind the port once now, so that a port in use raises before the slow model load.
        listen(plan.listen.host, plan.listen.port).close()
        self._probes: ProbeServer | None = None
        if plan.probes.metrics_port is not None:
            self._probe_listener = listen(
                plan.listen.host, plan.probes.metrics_port, "--metrics-port"
            )
        rank_group.wait_for_followers()
        self._rank = rank = WorkerRank(plan, 0, rank_group.store)
        self._loop, rank_group.wake = rank.loop, rank.loop.wake

        events = plan.worker.kv_events_config or KVEventsConfig()
        publishes_events = events.publisher == "zmq"
        engine, decode_parts = self._build_engine(record_events=publishes_events)
        transfer_manager = KVTransferManager(rank.transfers, rank_group.peers())
        resources = WorkerResources(engine, transfer_manager, plan.worker)
        self._publisher: KVEventPublisher | None = None
        if publishes_events:
            self._publisher = KVEventPublisher(events, rank.host, rank.faults, plan.access)
        identity = self._describe(resources, events)
        identity.started_as = started_as or plan.role
        reporter = StateReporter(identity, resources, rank.faults, rank_group.ranks)

        role = role_class(resources)
        vocabulary = rank.source.vocabulary_digest if rank.capabilities.can_decode else ""
        self._core = WorkerCore(resources, role, reporter, self._publisher, rank.loop, vocabulary)
        self._calls = OpenCalls()
        self._role_switcher = RoleSwitcher(
            plan, rank, rank_group, resources, decode_parts, self._core, self._calls
        )
        self._hoarder = PageHoarder(rank.faults, engine.scheduler)
        rank.faults.handlers["restart"] = lambda _: self._core.ask_for_restart("an injected fault")
        # A full garbage collection over all that torch has imported would pause every stream.
        gc.freeze()

    @property
    def role_name(self) -> str:
        """The worker's role, which differs from its plan's after a switch."""
        return self._core.role_name

    async def start(self) -> str:
        """Starts the loop and the servers. Returns the gRPC address that routers must use."""
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        service = WorkerService(
            self._core,
            self._calls,
            self._rank.faults,
            self._rank_group.ranks,
            self._listen.drain_timeout_s,
            self._role_switcher,
        )
        add_WorkerServicer_to_server(service, self._server)
        try:
            wanted = join_address(self._rank.host, self._listen.port)
            self.port = add_server_port(self._server, wanted, self._plan.access.cluster_secret)
        except RuntimeError as error:
            raise ConfigError(f"port {self._listen.port} is already in use") from error
        self._loop.start(self._step)
        await self._server.start()
        address = join_address(self._rank.advertised_host, self.port)
        if self._plan.probes.metrics_port is not None:
            from kvrelay.worker.probes import ProbeServer  # Slow to import.

            self._probes = ProbeServer(self._plan, address, self._core.state, self._calls)
            self._probes.start(self._probe_listener)
        logger.info("listening on %s", address)
        return address

    async def wait(self) -> None:
        """Returns after `stop`. Raises if the loop crashes, a rank is lost or a restart is due."""
        ended: asyncio.Future[Any] = asyncio.wrap_future(self._loop.ended)
        restart_needed = asyncio.wrap_future(self._core.restart_needed)
        lost = asyncio.wrap_future(self._rank_group.failure)
        await asyncio.wait([ended, restart_needed, lost], return_when=asyncio.FIRST_COMPLETED)
        error = lost.result() if lost.done() else ended.done() and ended.exception()
        if isinstance(error, RankLostError):
            logger.warning("restarting all ranks: %s", error)
            await self._server.stop(0)  # No open job can finish, so let them fail over at once.
            raise error
        if restart_needed.done():
            logger.warning("draining, to restart: %s", restart_needed.result())
            await self.stop()
            raise RestartNeededError(restart_needed.result())
        ended.result()

    async def stop(self) -> None:
        """Drains the worker and shuts it down. Jobs that outlast the drain go to other workers."""
        if not (crashed := self._loop.ended.done()):
            timeout_s = self._listen.drain_timeout_s
            self._calls.drain(timeout_s, shutting_down=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._calls.idle.wait(), timeout_s + _HAND_BACK_TIMEOUT_S)
            await self._core.wait_for_offloads(_OFFLOAD_TIMEOUT_S)
        await self._server.stop(0 if crashed else _HAND_BACK_TIMEOUT_S)
        if self._probes:
            await self._probes.stop()
        self._loop.stop()
        ended = asyncio.wrap_future(self._loop.ended)
        await asyncio.wait([ended], timeout=_LAST_STEP_TIMEOUT_S)
        self._rank_group.close()
        if ended.done():  # While the loop's thread runs, it may still use the sockets.
            ended.exception()  # Marks a crash as seen. Raising it is left to `wait`.
            self._rank.transport.close()
            if self._publisher:
                self._publisher.close()

    def _step(self) -> float | None:
        """The loop's step. Returns how long the loop may sleep; None means until it is woken."""
        fault_holds_pages = self._hoarder.between_steps()
        sleep_s = self._core.step()
        return RETRANSMIT_INTERVAL_S if sleep_s is None and fault_holds_pages else sleep_s

    def _build_engine(self, *, record_events: bool) -> tuple[Engine, DecodeParts]:
        rank = self._rank
        prefill_only = not rank.capabilities.can_decode
        engine = build_engine(
            rank.source,
            self._plan.engine,
            rank.loaded,
            self._rank_group,
            record_events=record_events,
            prefill_only=prefill_only,
            wake=rank.loop.wake,
            targets=self._plan.targets,
        )
        decode_parts = DecodeParts(
            rank.source, self._plan.engine, rank.loaded, engine, prefill_only=prefill_only
        )
        if rank.fault_injector:
            runner = FaultInjectingRunner(engine.runner, rank.fault_injector)
            engine = dataclasses.replace(engine, runner=runner)
        return engine, decode_parts

    def _describe(self, resources: WorkerResources, events: KVEventsConfig) -> State:
        """The fields of the worker's state that never change."""
        plan, rank, info = self._plan, self._rank, resources.engine.info
        return State(
            version=version("kvrelay"),
            pids=[os.getpid(), *(follower.pid for follower in self._rank_group.ranks)],
            pp_size=plan.engine.pp_size,
            tp_size=plan.engine.tp_size,
            local_prefill_tokens=plan.worker.local_prefill_limit(info.device),
            pacing=Pacing(
                local_prefill_is_fixed=plan.worker.max_local_prefill_tokens is not None,
                shared_cores=shared_cores_id(plan.engine) if info.device == "cpu" else "",
            ),
            kernels=info.kernels,
            device=info.device,
            warning=fake.WARNING if resources.transfer_manager.is_fake else "",
            events=self._describe_events(events.format),
            wake_up_port=rank.fault_injector.wake_up_port if rank.fault_injector else 0,
        )

    def _describe_events(self, id_format: str) -> KVEventStream | None:
        """Where routers can subscribe to the worker's KV events, if it publishes any."""
        if not self._publisher:
            return None
        own_hosts = (self._rank.host, *WILDCARDS)
        live, replay = (
            join_address(self._rank.advertised_host if host in own_hosts else host, port)
            for host, port in (self._publisher.live_address, self._publisher.replay_address)
        )
        return KVEventStream(
            address=live,
            replay_address=replay,
            format=id_format,
            # "Open" means that the socket does not authenticate its subscribers.
            is_unauthenticated=self._publisher.unauthenticated.live,
            replay_is_unauthenticated=self._publisher.unauthenticated.replay,
        )
