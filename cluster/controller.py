"""Keeps the wanted number of workers running as Ray actors, and registers them with the router."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NoReturn

from kvrelay.cluster.placement import NodePlacer
from kvrelay.cluster.pool_sizes import describe_small_pool
from kvrelay.cluster.worker_supervisor import WorkerSupervisor
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, UnavailableError
from kvrelay.router.observability.worker_report import describe_worker
from kvrelay.router.workers.registry import WorkerRegistry

logger = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 30
_RAY_TIMEOUT_S = 20


class ClusterController:
    """Starts, scales and stops a cluster's workers. `serve` runs one on its event loop."""

    def __init__(
        self,
        plans: list[WorkerPlan],
        registry: WorkerRegistry,
        placer: NodePlacer,
        unhealthy_timeout_s: float,
        before_kill: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """`plans` has the settings of each role's workers.

        A worker that stays unhealthy for `unhealthy_timeout_s` is restarted. When a worker has left
        `registry`, the controller awaits `before_kill(worker_id)` and then kills the worker's
        actors.
        """
        self._before_kill = before_kill
        self._plans = {plan.role: plan for plan in plans}
        self._registry = registry
        self._placer = placer
        self._unhealthy_timeout_s = unhealthy_timeout_s
        self._supervisors: list[WorkerSupervisor] = []
        self._num_workers_added = 0
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self, counts: dict[str, int]) -> None:
        """Start `counts[role]` workers of each role, and keep them alive until cancelled.

        Raises if the cluster cannot start.
        """
        # Place the workers with the most ranks first, or small ones could leave them no room.
        roles = sorted(counts, key=lambda role: -self._plans[role].engine.num_ranks)
        supervisors = [self._add_worker(role) for role in roles for _ in range(counts[role])]
        await asyncio.gather(*(supervisor.start() for supervisor in supervisors))
        try:
            await asyncio.wait_for(self._registry.all_joined.wait(), _JOIN_TIMEOUT_S)
        except TimeoutError:
            late = [
                supervisor.handle.id
                for supervisor in supervisors
                if supervisor.handle.status != "ready"
            ]
            raise ConfigError(f"{', '.join(late)} started, but did not answer") from None
        self._registry.check_ready()
        async with asyncio.TaskGroup() as tasks:
            self._tasks = tasks
            for supervisor in supervisors:
                tasks.create_task(self._supervise(supervisor, started=True))
            # This call never returns. It keeps the task group open even when no worker is left,
            # so that `scale` can still add tasks to it.
            await self._log_small_pools()

    async def scale(self, role: str, count: int) -> None:
        """Set the number of workers of a role, without waiting for them to start or leave.

        When scaling down, workers that are not ready leave first, then the newest.
        """
        if self._tasks is None:
            raise UnavailableError("the cluster is still starting")
        try:
            await asyncio.wait_for(self._placer.refresh(), _RAY_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError("Ray's control service does not answer") from None
        staying = [
            s.handle for s in self._supervisors if s.handle.role == role and not s.handle.leaving
        ]
        for handle in sorted(staying, key=lambda handle: handle.status != "ready")[count:]:
            self._registry.remove(handle)
        for supervisor in [self._add_worker(role) for _ in range(count - len(staying))]:
            self._tasks.create_task(self._supervise(supervisor, started=False))

    def stop(self) -> None:
        """Kill all workers at once. Call this after the router has drained."""
        for supervisor in self._supervisors:
            supervisor.kill()

    async def _log_small_pools(self) -> NoReturn:
        """Warn, once for each start of a worker, if its KV pool is smaller than its peers'."""
        checked: set[str] = set()  # Incarnations: the random ids that workers take at each start.
        while True:
            ready = {c.state.incarnation: c for c in self._registry.workers if c.is_up}
            if started := ready.keys() - checked:
                workers = {
                    incarnation: describe_worker(handle) for incarnation, handle in ready.items()
                }
                for incarnation in started:
                    if message := describe_small_pool(workers[incarnation], [*workers.values()]):
                        logger.warning("%s", message)
            checked = set(ready)
            await asyncio.sleep(1)

    def _add_worker(self, role: str) -> WorkerSupervisor:
        """Register and place a new worker, without starting it."""
        plan = self._plans[role]
        if events := plan.worker.kv_events_config:
            # Give each worker its own ports for KV events.
            events = events.shifted(self._num_workers_added)
            plan = replace(plan, worker=replace(plan.worker, kv_events_config=events))
        self._num_workers_added += 1
        self._supervisors.append(
            WorkerSupervisor(
                self._registry.add(role), plan, self._placer, self._unhealthy_timeout_s
            )
        )
        return self._supervisors[-1]

    async def _supervise(self, supervisor: WorkerSupervisor, *, started: bool) -> None:
        """Keep a worker alive until it is removed from the registry, then kill it."""
        async with asyncio.TaskGroup() as group:
            keep_alive = group.create_task(supervisor.keep_alive(started=started))
            await supervisor.handle.removed.wait()
            if self._before_kill:
                await self._before_kill(supervisor.handle.id)
            keep_alive.cancel()
        supervisor.kill()
        # A restart may have connected the worker again while it was leaving.
        await supervisor.handle.disconnect("was removed")
        self._supervisors.remove(supervisor)
        self._placer.forget(supervisor.handle.id)
