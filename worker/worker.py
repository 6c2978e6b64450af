"""A whole worker. A Ray actor and a role binary both wrap this."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import socket
from importlib.metadata import version
from typing import Any

import grpc

from kvrelay.cache.publisher import Publisher
from kvrelay.common.errors import ConfigError, RestartNeededError
from kvrelay.common.events_config import EventsConfig
from kvrelay.common.machine import rdma_devices
from kvrelay.common.model_config import open_model
from kvrelay.common.network import WILDCARDS, is_loopback, join_address, listen
from kvrelay.common.rpc import SERVER_OPTIONS
from kvrelay.common.settings import WorkerPlan
from kvrelay.engine.loading import choose_device, load_engine
from kvrelay.proto.worker_pb2 import EventStream, State
from kvrelay.proto.worker_pb2_grpc import add_WorkerServicer_to_server
from kvrelay.transfer import fake
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends import plan_backends
from kvrelay.transfer.room import REPEAT_INTERVAL_S
from kvrelay.transfer.station import Station
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.core import Core
from kvrelay.worker.loop import Loop
from kvrelay.worker.role import RoleFactory
from kvrelay.worker.sabotage import Sabotage
from kvrelay.worker.service import Service

logger = logging.getLogger(__name__)

_LAST_STEP_TIMEOUT_S = 10
_LAST_WORDS_S = 2  # After the drain, for handing back the jobs that are left.


class Worker:
    """Building it loads the model. Then, on one event loop: `start`, `wait`, `stop`."""

    def __init__(self, plan: WorkerPlan, make_role: RoleFactory) -> None:
        self._listen = plan.listen
        with listen(plan.listen.host, plan.listen.port) as probe:  # Fail before the slow part.
            host = self._host = probe.getsockname()[0]
        self._advertised = plan.worker.advertise_host or (
            socket.gethostname() if host in WILDCARDS else host
        )
        on_gpu = choose_device(plan.engine.device).type == "cuda"
        backends = plan_backends(
            plan.worker.transfer_backend,
            on_gpu=on_gpu,
            on_loopback=is_loopback(host),
            has_rdma=bool(plan.worker.disaggregation_ib_device or rdma_devices()),
        )
        events = plan.worker.kv_events_config or EventsConfig()
        engine = load_engine(
            open_model(plan.model),
            plan.engine,
            plan.neighbours,
            prefill_only=plan.role == "prefill",
            shared_pool=backends.needs_shared_pool(plan.role),
            record_events=events.publisher == "zmq",
        )
        self._loop = loop = Loop(engine.pulse)
        self._station = Station(
            backends,
            BackendContext(
                plan.role, engine.memory, host, self._advertised, plan.worker, loop.wake
            ),
            (engine.info.model, engine.info.weights_revision, engine.info.dtype),
            loop.call,
        )
        handoffs = self._station.handoffs
        faults, cache = handoffs.context.mail.faults, engine.scheduler.cache
        self._publisher = Publisher(events, host, faults) if cache.recorder.enabled else None
        self._sabotage = None
        if faults.enabled:
            self._sabotage = Sabotage(
                faults, engine.runner, cache, host, lambda why: self._core.ask_for_restart(why)
            )
            engine = dataclasses.replace(engine, runner=self._sabotage)
        identity = State(
            role=plan.role,
            version=version("kvrelay"),
            pids=[os.getpid()],
            peer=handoffs.me,
            kernels=engine.info.kernels,
            device=engine.info.device,
            warning=fake.WARNING if handoffs.is_fake else "",
            events=self._describe_events(events.format),
            alarm_port=self._sabotage.alarm_port if self._sabotage else 0,
        )
        role = make_role(engine, handoffs, plan.worker)
        self._core = Core(identity, role, engine, handoffs, self._publisher, loop)
        self._calls = OpenCalls()

    async def start(self) -> str:
        """Returns the address for routers."""
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        service = Service(self._core, self._calls, self._listen.drain_timeout_s)
        add_WorkerServicer_to_server(service, self._server)
        try:
            self.port = self._server.add_insecure_port(join_address(self._host, self._listen.port))
        except RuntimeError as error:
            raise ConfigError(f"port {self._listen.port} is already in use") from error
        self._loop.start(self._step)
        await self._server.start()
        address = join_address(self._advertised, self.port)
        logger.info("listening on %s", address)
        return address

    async def wait(self) -> None:
        """Returns after `stop`. Raises if the loop crashed, or after draining for a restart."""
        ended: asyncio.Future[Any] = asyncio.wrap_future(self._loop.ended)
        needed = asyncio.wrap_future(self._core.restart_needed)
        await asyncio.wait([ended, needed], return_when=asyncio.FIRST_COMPLETED)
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
        await self._server.stop(0 if crashed else _LAST_WORDS_S)
        self._loop.stop()
        ended = asyncio.wrap_future(self._loop.ended)
        await asyncio.wait([ended], timeout=_LAST_STEP_TIMEOUT_S)
        if ended.done():  # Until then the sockets are the loop's.
            ended.exception()  # `wait` reports it.
            self._station.close()
            if self._publisher:
                self._publisher.close()

    def _step(self) -> float | None:
        must_return = self._sabotage and self._sabotage.between_steps()
        sleep_s = self._core.step()
        return REPEAT_INTERVAL_S if sleep_s is None and must_return else sleep_s

    def _describe_events(self, id_format: str) -> EventStream | None:
        if not self._publisher:
            return None
        live, replay = (
            join_address(self._advertised if host in (self._host, *WILDCARDS) else host, port)
            for host, port in (self._publisher.live_at, self._publisher.replay_at)
        )
        return EventStream(address=live, replay_address=replay, format=id_format)
