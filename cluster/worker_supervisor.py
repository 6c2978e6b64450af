"""One worker of a cluster, and the groups of actors that run it, one after another."""

import asyncio
import logging
import time
from typing import NoReturn

from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from kvrelay.cluster.placement import NodePlacer
from kvrelay.cluster.worker_actors import WorkerActors, last_line
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import split_address
from kvrelay.router.workers.handle import WorkerHandle

logger = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30
STABLE_AFTER_S = 30
_LEAST_PATIENCE_S = 30


def backoff_s(failures: int) -> float:
    """The pause before a restart, after this many short lives in a row."""
    return min(0.25 * 2.0 ** min(failures, 16), _MAX_BACKOFF_S) if failures else 0


class WorkerSupervisor:
    def __init__(
        self, client: WorkerHandle, plan: WorkerPlan, placer: NodePlacer, patience_s: float
    ) -> None:
        """A group that has not answered the router for `patience_s` is replaced."""
        self.client = client
        self._plan = plan
        self._placer = placer
        self._patience_s = max(patience_s, _LEAST_PATIENCE_S)
        self._node = placer.place(client.id, plan)
        client.node = self._node.id
        self._group: WorkerActors | None = None
        self._port = 0

    async def start(self) -> None:
        client = self.client
        try:
            plan, bundles = self._placer.fit(client.id, self._port)
            self._group, client.node = WorkerActors(client.id, bundles), self._node.id
            address = await self._group.start(plan)
        except ConfigError as error:
            raise ConfigError(f"{client.id} could not start: {error}") from None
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
            stable = avoid is None and time.monotonic() - began_s > STABLE_AFTER_S
            failures, started = 0 if stable else failures + 1, False
            self.kill()  # If only its loop crashed, its calls would wait for ever.
            self.client.set_status("dead", cause)
            await self.client.disconnect("is dead")
            logger.info("restarting %s in %g s", self.client.id, backoff_s(failures))
            await asyncio.sleep(backoff_s(failures))
            await self._placer.refresh()
            self._node = self._placer.place(self.client.id, self._plan, avoid=avoid)
            self.client.set_status("starting", cause)

    def kill(self) -> None:
        if self._group:
            self._group.kill()
        self._group = None

    async def _wait_for_end(self) -> str:
        """Returns why the group has to be replaced."""
        assert self._group is not None
        client, ended = self.client, self._group.wait_for_restart()
        connected_s = time.monotonic()
        try:
            while not (await asyncio.wait([ended], timeout=1))[0]:
                silent_s = time.monotonic() - max(client.status_since_s, connected_s)
                if not (client.is_up or client.leaving) and silent_s > self._patience_s:
                    return f"it has not recovered in {self._patience_s:g} s: {client.last_error}"
            return str(ended.result())
        except RayTaskError as error:
            logger.error("%s crashed: %s", client.id, error)
            return f"it crashed: {last_line(error)}"
        except OutOfMemoryError:
            return (
                "Ray's memory monitor killed it. Start Ray's nodes with "
                "RAY_memory_monitor_refresh_ms=0, or leave them more free memory"
            )
        except RayError:
            return "its process or its Ray node has died"
        finally:
            ended.cancel()
