"""One worker of a cluster, and the actors that run it, one after another."""

import asyncio
import logging
import time
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError

from kvrelay.cluster.actor import WorkerActor
from kvrelay.cluster.placement import Placer
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.common.network import split_address
from kvrelay.common.settings import WorkerPlan
from kvrelay.router.client import WorkerClient

logger = logging.getLogger(__name__)

_START_TIMEOUT_S = 1800  # A large model on a slow disk.
_SCHEDULING_TIMEOUT_S = 120
_MAX_BACKOFF_S = 30
_STABLE_AFTER_S = 30
_LEAST_PATIENCE_S = 30


def backoff_s(failures: int) -> float:
    """The pause before a restart, after this many short lives in a row."""
    return min(0.25 * 2.0 ** min(failures, 16), _MAX_BACKOFF_S) if failures else 0


class Slot:
    def __init__(
        self, client: WorkerClient, plan: WorkerPlan, placer: Placer, patience_s: float
    ) -> None:
        """An actor that has not answered the router for `patience_s` is replaced."""
        self.client = client
        self._plan = plan
        self._placer = placer
        self._patience_s = max(patience_s, _LEAST_PATIENCE_S)
        self._node = placer.place(client.id, plan)
        self._actor: Any = None
        self._port = 0

    async def start(self) -> None:
        client = self.client
        plan, options = self._placer.fit(client.id, self._port)
        self._actor = ray.remote(WorkerActor).options(**options).remote(client.id)
        client.node = self._node.id
        address: str | KvrelayError = ConfigError("its Ray node has no room for it")
        try:
            await asyncio.wait_for(self._actor.__ray_ready__.remote(), _SCHEDULING_TIMEOUT_S)
            address = ConfigError(f"it took over {_START_TIMEOUT_S} s")
            address = await asyncio.wait_for(self._actor.start.remote(plan), _START_TIMEOUT_S)
        except RayError as error:
            address = ConfigError(_last_line(error))
        except TimeoutError:
            pass
        if isinstance(address, KvrelayError):
            raise ConfigError(f"{client.id} could not start: {address}")
        self._port = split_address(address)[1]
        client.connect(address)

    async def keep_alive(self, *, started: bool) -> NoReturn:
        failures = 0
        while True:
            began_s, avoid = time.monotonic(), None
            try:
                if not started:
                    await self.start()
                    began_s = time.monotonic()
                cause = await self._wait_for_end()
            except ConfigError as error:
                cause, avoid = str(error), self._node
            stable = avoid is None and time.monotonic() - began_s > _STABLE_AFTER_S
            failures, started = 0 if stable else failures + 1, False
            self.kill()  # If only its loop crashed, its calls would wait for ever.
            self.client.set_status("dead", cause)
            await self.client.disconnect("is dead")
            logger.info("restarting %s in %g s", self.client.id, backoff_s(failures))
            await asyncio.sleep(backoff_s(failures))
            self._node = self._placer.place(self.client.id, self._plan, avoid=avoid)
            self.client.set_status("starting", cause)

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = None

    async def _wait_for_end(self) -> str:
        """Returns why the actor has to be replaced."""
        client, ended = self.client, asyncio.ensure_future(self._actor.wait_for_restart.remote())
        connected_s = time.monotonic()
        try:
            while not (await asyncio.wait([ended], timeout=1))[0]:
                silent_s = time.monotonic() - max(client.status_since_s, connected_s)
                if not client.is_up and silent_s > self._patience_s:
                    return f"it has not recovered in {self._patience_s:g} s: {client.last_error}"
            return str(ended.result())
        except RayTaskError as error:
            logger.error("%s crashed: %s", client.id, error)
            return f"it crashed: {_last_line(error)}"
        except RayError:
            return "its process or its Ray node has died"
        finally:
            ended.cancel()


def _last_line(error: RayError) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:300]
