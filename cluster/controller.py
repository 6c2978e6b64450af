"""Keeps the wanted number of workers running as Ray actors, and tells the router who they are."""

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
    def __init__(
        self,
        plans: list[WorkerPlan],
        registry: WorkerRegistry,
        placer: NodePlacer,
        patience_s: float,
        before_end: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """A worker that has left `registry` is ended once `before_end` has returned for its id."""
        self._before_end = before_end
        self._plans = {plan.role: plan for plan in plans}
        self._registry = registry
        self._placer = placer
        self._patience_s = patience_s
        self._slots: list[WorkerSupervisor] = []
        self._num_made = 0
        self._keepers: asyncio.TaskGroup | None = None

    async def run(self, counts: dict[str, int]) -> None:
        """Until it is cancelled. Raises if the cluster cannot start."""
        # The largest first, or the small ones could leave no node with room for them.
        roles = sorted(counts, key=lambda role: -self._plans[role].engine.num_ranks)
        slots = [self._add(role) for role in roles for _ in range(counts[role])]
        await asyncio.gather(*(slot.start() for slot in slots))
        try:
            await asyncio.wait_for(self._registry.all_joined.wait(), _JOIN_TIMEOUT_S)
        except TimeoutError:
            late = [slot.client.id for slot in slots if slot.client.status != "ready"]
            raise ConfigError(f"{', '.join(late)} started, but did not answer") from None
        self._registry.check_ready()
        async with asyncio.TaskGroup() as keepers:
            self._keepers = keepers
            for slot in slots:
                keepers.create_task(self._keep(slot, started=True))
            # This call never returns. It keeps the task group open even when no worker is left,
            # so that `scale` can still add tasks to it.
            await self._log_small_pools()

    async def scale(self, role: str, count: int) -> None:
        """Does not wait for the workers. Workers that are not up leave first, then the newest."""
        if self._keepers is None:
            raise UnavailableError("the cluster is still starting")
        try:
            await asyncio.wait_for(self._placer.refresh(), _RAY_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError("Ray's control service does not answer") from None
        own = [s.client for s in self._slots if s.client.role == role and not s.client.leaving]
        for client in sorted(own, key=lambda client: client.status != "ready")[count:]:
            self._registry.remove(client)
        for slot in [self._add(role) for _ in range(count - len(own))]:
            self._keepers.create_task(self._keep(slot, started=False))

    def stop(self) -> None:
        """The router has drained by now, so the workers have nothing in hand."""
        for slot in self._slots:
            slot.kill()

    async def _log_small_pools(self) -> NoReturn:
        """Check each worker's pool once, whenever the worker has started."""
        checked: set[str] = set()
        while True:
            ready = {c.state.peer.incarnation: c for c in self._registry.workers if c.is_up}
            if started := ready.keys() - checked:
                workers = {
                    incarnation: describe_worker(client) for incarnation, client in ready.items()
                }
                for incarnation in started:
                    if message := describe_small_pool(workers[incarnation], [*workers.values()]):
                        logger.warning("%s", message)
            checked = set(ready)
            await asyncio.sleep(1)

    def _add(self, role: str) -> WorkerSupervisor:
        plan = self._plans[role]
        if events := plan.worker.kv_events_config:
            events = events.shifted(self._num_made)
            plan = replace(plan, worker=replace(plan.worker, kv_events_config=events))
        self._num_made += 1
        self._slots.append(
            WorkerSupervisor(self._registry.add(role), plan, self._placer, self._patience_s)
        )
        return self._slots[-1]

    async def _keep(self, slot: WorkerSupervisor, *, started: bool) -> None:
        async with asyncio.TaskGroup() as group:
            keeping = group.create_task(slot.keep_alive(started=started))
            await slot.client.removed.wait()
            if self._before_end:
                await self._before_end(slot.client.id)
            keeping.cancel()
        slot.kill()
        await slot.client.disconnect("was removed")  # It may have connected while it was leaving.
        self._slots.remove(slot)
        self._placer.forget(slot.client.id)
