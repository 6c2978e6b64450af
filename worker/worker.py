"""A whole worker. A Ray actor and a role binary both wrap this."""

import asyncio
import logging
import socket
from typing import Any

import grpc

from kvrelay.common.errors import ConfigError, RestartNeededError
from kvrelay.common.machine import rdma_devices
from kvrelay.common.model_config import open_model
from kvrelay.common.network import WILDCARDS, is_loopback, join_address, listen
from kvrelay.common.rpc import SERVER_OPTIONS
from kvrelay.common.settings import WorkerPlan
from kvrelay.engine.loading import choose_device, load_engine
from kvrelay.proto.worker_pb2_grpc import add_WorkerServicer_to_server
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends import plan_backends
from kvrelay.transfer.station import Station
from kvrelay.worker.core import Core
from kvrelay.worker.loop import Loop
from kvrelay.worker.role import RoleFactory
from kvrelay.worker.service import Service

logger = logging.getLogger(__name__)

_LAST_STEP_TIMEOUT_S = 10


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
        engine = load_engine(
            open_model(plan.model),
            plan.engine,
            plan.neighbours,
            prefill_only=plan.role == "prefill",
            shared_pool=backends.needs_shared_pool(plan.role),
        )
        self._loop = loop = Loop()
        self._station = Station(
            backends,
            BackendContext(
                plan.role, engine.memory, host, self._advertised, plan.worker, loop.wake
            ),
            (engine.info.model, engine.info.weights_revision, engine.info.dtype),
            loop.call,
        )
        handoffs = self._station.handoffs
        role = make_role(engine, handoffs, plan.worker)
        self._core = Core(
            plan.role, role, engine, handoffs, self._loop, plan.worker.max_queued_requests
        )

    async def start(self) -> str:
        """Returns the address for routers."""
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        add_WorkerServicer_to_server(Service(self._core), self._server)
        try:
            self.port = self._server.add_insecure_port(join_address(self._host, self._listen.port))
        except RuntimeError as error:
            raise ConfigError(f"port {self._listen.port} is already in use") from error
        self._loop.start(self._core.step)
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
        """Takes no new calls, and gives those in hand until the drain timeout."""
        crashed = self._loop.ended.done()
        await self._server.stop(0 if crashed else self._listen.drain_timeout_s)
        self._loop.stop()
        ended = asyncio.wrap_future(self._loop.ended)
        await asyncio.wait([ended], timeout=_LAST_STEP_TIMEOUT_S)
        if ended.done():  # Until then the sockets are the loop's.
            ended.exception()  # `wait` reports it.
            self._station.close()
