"""Keeps one worker of a cluster running, by replacing its Ray actors whenever they fail."""

import asyncio
import logging
import time
from dataclasses import replace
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
STABLE_AFTER_S = 30  # A process that ran this long before it failed is restarted at once.
_MIN_UNHEALTHY_TIMEOUT_S = 30


def backoff_s(failures: int) -> float:
    """The pause before a restart, after `failures` early failures in a row."""
    return min(0.25 * 2.0 ** min(failures, 16), _MAX_BACKOFF_S) if failures else 0


class WorkerSupervisor:
    """Starts and restarts one worker, which keeps its id, model and role, and its port if free."""

    def __init__(
        self, handle: WorkerHandle, plan: WorkerPlan, placer: NodePlacer, unhealthy_timeout_s: float
    ) -> None:
        """`handle` is the router's record of the worker.

        The worker is restarted if the router finds it unhealthy for `unhealthy_timeout_s`.
        """
        self.handle = handle
        self._plan = plan
        self._placer = placer
        self._unhealthy_timeout_s = max(unhealthy_timeout_s, _MIN_UNHEALTHY_TIMEOUT_S)
        self._node = placer.place(handle.id, plan)
        handle.node = self._node.id
        self._actors: WorkerActors | None = None
        self._port = 0

    async def start(self) -> None:
        """Create the worker's actors, wait until it serves, and connect the router to it."""
        handle = self.handle
        try:
            plan, resources = self._placer.fit(handle.id, self._port)
            self._actors, handle.node = WorkerActors(handle.id, resources), self._node.id
            address = await self._actors.start(plan)
        except ConfigError as error:
            raise type(error)(f"{handle.id} could not start: {error}") from None
        self._port = split_address(address)[1]
        handle.connect(address)

    async def keep_alive(self, *, started: bool) -> NoReturn:
        """Restart the worker whenever it ends, until cancelled. Start it first unless `started`."""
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
            # Kill the actors even if only the worker's loop crashed, or the worker's open gRPC
            # calls would never end.
            self.kill()
            self.handle.set_status("dead", cause)
            await self.handle.disconnect("is dead")
            logger.info("restarting %s in %g s", self.handle.id, backoff_s(failures))
            await asyncio.sleep(backoff_s(failures))
            await self._placer.refresh()
            self.follow_role()
            self._node = self._placer.place(self.handle.id, self._plan, avoid=avoid)
            self.handle.set_status("starting", cause)

    def follow_role(self) -> None:
        """Take note of a role switch. The worker keeps its other settings, as the switch did."""
        if self.handle.role != self._plan.role:
            self._plan = replace(self._plan, role=self.handle.role)
            self._placer.note_role(self.handle.id, self.handle.role)

    def kill(self) -> None:
        if self._actors:
            self._actors.kill()
        self._actors = None

    async def _wait_for_end(self) -> str:
        """Wait until the worker's actors must be replaced, and return the reason."""
        assert self._actors is not None
        handle, ended = self.handle, self._actors.wait_for_restart()
        connected_s = time.monotonic()
        try:
            while not (await asyncio.wait([ended], timeout=1))[0]:
                in_status_s = time.monotonic() - max(handle.status_since_s, connected_s)
                if not (handle.is_up or handle.leaving) and in_status_s > self._unhealthy_timeout_s:
                    return (
                        f"it has not recovered in {self._unhealthy_timeout_s:g} s: "
                        f"{handle.last_error}"
                    )
            return str(ended.result())
        except RayTaskError as error:
            logger.error("%s crashed: %s", handle.id, error)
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
