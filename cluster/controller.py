"""Keeps the wanted number of workers running as Ray actors, and registers them with the router."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NoReturn

from kvrelay.cluster.placement import NodePlacer
from kvrelay.cluster.pool_sizes import describe_small_pool
from kvrelay.cluster.router_supervisor import RouterSupervisor
from kvrelay.cluster.worker_supervisor import WorkerSupervisor
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, UnavailableError
from kvrelay.router.observability.worker_report import describe_worker
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.pairing import RolloutRouting
from kvrelay.router.workers.registry import WorkerRegistry

logger = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 30
_RAY_TIMEOUT_S = 20
_POLL_S = 0.05


class ClusterController:
    """Starts, scales and stops a cluster's workers. `serve` runs one on its event loop."""

    def __init__(
        self,
        plans: list[WorkerPlan],
        registry: WorkerRegistry,
        placer: NodePlacer,
        unhealthy_timeout_s: float,
        routers: RouterSupervisor | None = None,
    ) -> None:
        """`plans` has the settings of each role's workers.

        A worker that stays unhealthy for `unhealthy_timeout_s` is restarted. `routers` is None if
        `registry` belongs to the cluster's only router.
        """
        self.registry = registry
        self.placer = placer
        self.plans = {plan.role: plan for plan in plans}
        # The model of every worker that is added from now on. A restart keeps the worker's model.
        self.model = placer.model_for_actors(plans[0].model)
        self._routers = routers
        self._unhealthy_timeout_s = unhealthy_timeout_s
        self._supervisors: list[WorkerSupervisor] = []
        # By worker id: what the worker adds to the ports in --kv-events-config.
        self._port_offsets: dict[str, int] = {}
        self._tasks: asyncio.TaskGroup | None = None

    @property
    def has_started(self) -> bool:
        return self._tasks is not None

    @property
    def workers(self) -> list[WorkerSupervisor]:
        """The controller's workers that are not being removed, oldest first."""
        return [supervisor for supervisor in self._supervisors if not supervisor.handle.leaving]

    def count_workers(self) -> Counter[str]:
        """The number of `workers` in each role. A worker counts in the role that it has now."""
        return Counter(supervisor.handle.role for supervisor in self.workers)

    async def run(self, counts: dict[str, int]) -> None:
        """Start `counts[role]` workers of each role, and keep them alive until cancelled.

        Raises if the cluster cannot start.
        """
        # Place the workers with the most ranks first, or small ones could leave them no room.
        roles = sorted(counts, key=lambda role: -self.plans[role].engine.num_ranks)
        supervisors = [self._add_worker(role) for role in roles for _ in range(counts[role])]
        await asyncio.gather(*(supervisor.start() for supervisor in supervisors))
        try:
            await asyncio.wait_for(self.registry.all_joined.wait(), _JOIN_TIMEOUT_S)
        except TimeoutError:
            late = [
                supervisor.handle.id
                for supervisor in supervisors
                if supervisor.handle.status != "ready"
            ]
            raise ConfigError(f"{', '.join(late)} started, but did not answer") from None
        self.registry.check_ready()
        async with asyncio.TaskGroup() as tasks:
            self._tasks = tasks
            for supervisor in supervisors:
                tasks.create_task(self._supervise(supervisor, started=True))
            # This call never returns. It keeps the task group open even when no worker is left,
            # so that `scale` can still add tasks to it.
            await self._log_small_pools()

    def check_started(self) -> None:
        if not self.has_started:
            raise UnavailableError("the cluster is still starting")

    async def refresh_nodes(self) -> None:
        """Bring the placer up to date. Call this before a method that places or adds a worker."""
        try:
            await asyncio.wait_for(self.placer.refresh(), _RAY_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError("Ray's control service does not answer") from None
        for supervisor in self._supervisors:
            supervisor.follow_role()

    def scale(self, role: str, count: int) -> None:
        """Set the number of workers of a role, without waiting for them to start or leave.

        When scaling down, workers that are not ready leave first, then the newest.
        """
        assert self._tasks
        staying = [each.handle for each in self.workers if each.handle.role == role]
        for handle in sorted(staying, key=lambda handle: handle.status != "ready")[count:]:
            self.registry.remove(handle)
        for supervisor in [self._add_worker(role) for _ in range(count - len(staying))]:
            self._tasks.create_task(self._supervise(supervisor, started=False))

    def has_room_for(self, role: str, *, without: str | None = None) -> bool:
        """Whether a worker of this role could start now, or once the worker `without` stops."""
        return self.placer.has_room_for(self.plans[role], without=without)

    @contextlib.contextmanager
    def tentative_worker(self, role: str, outgoing: Collection[str]) -> Iterator[WorkerSupervisor]:
        """Add a worker for the block to start. The worker stays only if the block succeeds.

        `outgoing` has the ids of workers that will soon stop, and leave their cores to this one.
        """
        assert self._tasks
        self.placer.outgoing = set(outgoing)
        supervisor = self._add_worker(role)
        try:
            yield supervisor
        except BaseException:
            self.registry.remove(supervisor.handle)
            self._drop(supervisor)
            raise
        finally:
            self.placer.outgoing = set()
        self._tasks.create_task(self._supervise(supervisor, started=True))

    async def remove_worker(self, supervisor: WorkerSupervisor) -> None:
        """Stop a worker. Requests that still run on it get the drain timeout, and then move."""
        self.registry.remove(supervisor.handle)
        await self.wait_for_departures()

    async def wait_for_departures(self) -> None:
        """Wait until the workers being removed have stopped, which the drain timeout bounds."""
        while any(supervisor.handle.leaving for supervisor in self._supervisors):
            await asyncio.sleep(_POLL_S)

    @property
    def rollout_routing(self) -> RolloutRouting | None:
        return self.registry.pairing.rollout

    def set_rollout_routing(self, routing: RolloutRouting | None) -> None:
        """Tell every router which workers a rollout is trying or retiring. None ends that."""
        self.registry.pairing.set_rollout(routing)

    def is_retired(self, worker: WorkerHandle) -> bool:
        """Whether no router has a request on a retiring worker, or would send it a new one."""
        on_other_routers = not self._routers or self._routers.is_retired(worker.id)
        return on_other_routers and self.registry.pairing.is_retired(worker)

    def stop(self) -> None:
        """Kill all workers at once. Call this after the router has drained."""
        for supervisor in self._supervisors:
            supervisor.kill()

    async def _log_small_pools(self) -> NoReturn:
        """Warn, once for each start of a worker, if its KV pool is smaller than its peers'."""
        checked: set[str] = set()  # Incarnations: the random ids that workers take at each start.
        while True:
            ready = {c.state.incarnation: c for c in self.registry.workers if c.is_up}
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
        handle, plan = self.registry.add(role), replace(self.plans[role], model=self.model)
        # Reuse the ports of workers that have gone. Otherwise rollouts and --autoscale would in
        # time move one socket's ports into the other's.
        taken = set(self._port_offsets.values())
        self._port_offsets[handle.id] = offset = next(
            n for n in itertools.count() if n not in taken
        )
        if events := plan.worker.kv_events_config:
            worker = replace(plan.worker, kv_events_config=events.shifted(offset))
            plan = replace(plan, worker=worker)
        self._supervisors.append(
            WorkerSupervisor(handle, plan, self.placer, self._unhealthy_timeout_s)
        )
        return self._supervisors[-1]

    async def _supervise(self, supervisor: WorkerSupervisor, *, started: bool) -> None:
        """Keep a worker alive until it is removed from the registry, then kill it."""
        async with asyncio.TaskGroup() as group:
            keep_alive = group.create_task(supervisor.keep_alive(started=started))
            await supervisor.handle.removed.wait()
            if self._routers:
                await self._routers.wait_until_unused(supervisor.handle.id)
            keep_alive.cancel()
        self._drop(supervisor)
        # A restart may have connected the worker again while it was leaving.
        await supervisor.handle.disconnect("was removed")

    def _drop(self, supervisor: WorkerSupervisor) -> None:
        supervisor.kill()
        self._supervisors.remove(supervisor)
        del self._port_offsets[supervisor.handle.id]
        self.placer.forget(supervisor.handle.id)
