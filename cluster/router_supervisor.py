"""Keeps the routers of `--routers N` running as Ray actors, and in step with the controller."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.cluster.placement import NodePlacer
from kvrelay.cluster.ray_calls import call_ray, call_ray_later
from kvrelay.cluster.router_actor import (
    ClusterMember,
    ClusterView,
    ControllerAnswer,
    ControllerCall,
    RouterActor,
    RouterSyncReply,
)
from kvrelay.cluster.worker_actors import last_line
from kvrelay.cluster.worker_supervisor import STABLE_AFTER_S, backoff_s
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.router.api.controller_routes import Controller
from kvrelay.router.api.errors import http_status
from kvrelay.router.workers.registry import WorkerRegistry

logger = logging.getLogger(__name__)

_SYNC_INTERVAL_S = 0.25
_START_TIMEOUT_S = 1800  # A router on another node may have to download a whole GGUF model.
_SYNC_TIMEOUT_S = 60  # A router that does not answer a sync within this time is restarted.
_DRAIN_GRACE_S = 5  # Added to the drain timeout, for a router's last replies.


class RouterSupervisor:
    """Starts and restarts the router actors, and syncs each with the controller.

    A sync sends a router the list of workers, and brings back its calls and removals.
    """

    def __init__(
        self, count: int, plan: RouterPlan, registry: WorkerRegistry, placer: NodePlacer
    ) -> None:
        """`registry` is the controller's list of workers. No request is routed through it."""
        self._names = [f"router-{number}" for number in range(count)]
        self._plan = plan
        self._registry = registry
        self._placer = placer
        self._actors: dict[str, Any] = {}
        # By router name: the ids of the workers that the router may still use.
        self._in_use: dict[str, set[str]] = {}
        # By router name: the ids of the retiring workers that the router is done with.
        self._retired: dict[str, set[str]] = {}

    async def run(self, controller: Controller) -> None:
        """Start the routers and keep them alive until cancelled. Raises if a first start fails."""
        self._controller = controller
        await asyncio.gather(*map(self._start, self._names))
        await asyncio.gather(*map(self._keep_alive, self._names))

    def is_retired(self, worker_id: str) -> bool:
        """Whether every running router has reported that it is done with a retiring worker."""
        return all(worker_id in retired for retired in self._retired.values())

    async def wait_until_unused(self, worker_id: str) -> None:
        """Wait, for up to the drain timeout, until no router has requests on a leaving worker."""
        deadline_s = time.monotonic() + self._plan.http.drain_timeout_s + _DRAIN_GRACE_S
        while time.monotonic() < deadline_s and any(worker_id in w for w in self._in_use.values()):
            await asyncio.sleep(_SYNC_INTERVAL_S)

    async def drain(self) -> None:
        calls = [actor.drain.remote() for actor in self._actors.values()]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._plan.http.drain_timeout_s + _DRAIN_GRACE_S):
                await asyncio.gather(*calls, return_exceptions=True)

    def stop(self) -> None:
        for name in list(self._actors):
            self._kill(name)

    def _view(self) -> ClusterView:
        registry = self._registry
        staying = [worker for worker in registry.workers if not worker.leaving]
        return ClusterView(
            [ClusterMember(w.id, w.role, w.address, w.node, w.last_error) for w in staying],
            frozenset(registry.model_fingerprints),
            registry.pairing.rollout,
            self._controller.describe(),
        )

    async def _start(self, name: str) -> None:
        await self._placer.refresh()
        node, plan = self._placer.place_router(name, self._plan)
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor_class = ray.remote(RouterActor).options(num_cpus=0, scheduling_strategy=strategy)
        actor: Any = await call_ray(partial(actor_class.remote, name))
        self._actors[name], self._retired[name] = actor, set()
        try:
            error = await asyncio.wait_for(actor.start.remote(plan, self._view()), _START_TIMEOUT_S)
        except (RayError, TimeoutError) as failure:
            error = last_line(failure)
        if error:
            raise ConfigError(f"{name} could not start: {error}")
        logger.info("%s runs on the node at %s", name, node.ip)

    async def _keep_alive(self, name: str) -> NoReturn:
        failures = 0
        while True:
            began_s = time.monotonic()
            try:
                if name not in self._actors:
                    await self._start(name)
                await self._sync(name)
            except (ConfigError, RayError, TimeoutError) as error:
                failures = 0 if time.monotonic() - began_s > STABLE_AFTER_S else failures + 1
                logger.warning(
                    "restarting %s in %g s: %s", name, backoff_s(failures), last_line(error)
                )
            self._kill(name)
            await asyncio.sleep(backoff_s(failures))

    async def _sync(self, name: str) -> NoReturn:
        """Sync with one router again and again. Raises when the router fails."""
        answers: list[ControllerAnswer] = []
        while True:
            view = self._view()
            self._in_use.setdefault(name, set()).update(member.id for member in view.members)
            call = self._actors[name].sync.remote(view, answers)
            reply: RouterSyncReply = await asyncio.wait_for(call, _SYNC_TIMEOUT_S)
            self._in_use[name], self._retired[name] = reply.in_use, reply.retired
            for worker in [
                worker for worker in self._registry.workers if worker.id in reply.leaving
            ]:
                self._registry.remove(worker)
            answers = [await self._answer(each) for each in reply.calls]
            await asyncio.sleep(0 if answers else _SYNC_INTERVAL_S)

    async def _answer(self, call: ControllerCall) -> ControllerAnswer:
        try:
            value = await getattr(self._controller, call.method)(*call.arguments)
        except KvrelayError as error:
            return ControllerAnswer(http_status(error), str(error))
        return ControllerAnswer(200, value)

    def _kill(self, name: str) -> None:
        if name in self._actors:
            call_ray_later(partial(ray.kill, self._actors.pop(name)))
        self._in_use.pop(name, None)
        self._retired.pop(name, None)
