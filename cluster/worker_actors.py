"""One life of a worker: a placement group, with an actor for each rank."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.cluster.placement import RankResources, live_nodes
from kvrelay.cluster.rank_actor import RankActor
from kvrelay.cluster.ray_calls import call_ray, call_ray_later
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError

_START_TIMEOUT_S = 1800  # A large model on a slow disk.
_SCHEDULING_TIMEOUT_S = 120


class WorkerActors:
    def __init__(self, worker_id: str, bundles: RankResources) -> None:
        self._worker_id = worker_id
        self._bundles = bundles
        self._placement: PlacementGroup | None = None
        self._actors: list[Any] = []

    def _create(self) -> None:
        worker_id, bundles = self._worker_id, self._bundles
        asked = {"CPU": bundles.cpus, "GPU": bundles.gpus}
        # A bundle has to ask for something.
        resources = {name: amount for name, amount in asked.items() if amount} or {"memory": 1.0}
        labels = [{"ray.io/node-id": bundles.node}] * bundles.count if bundles.node else None
        options: dict[str, Any] = {"bundle_label_selector": labels}
        self._placement = placement_group([resources] * bundles.count, "PACK", **options)
        self._actors = [
            ray.remote(RankActor)
            .options(
                num_cpus=bundles.cpus,
                num_gpus=bundles.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank),
            )
            .remote(f"{worker_id} rank {rank}" if rank else worker_id)
            for rank in range(bundles.count)
        ]

    async def start(self, plan: WorkerPlan) -> str:
        """Returns the worker's address."""
        await call_ray(self._create)
        (first, *others), late = self._actors, "other jobs hold the CPUs or GPUs that it needs"
        try:
            async with asyncio.timeout(_SCHEDULING_TIMEOUT_S):
                await self._wait_for_actors()
            late = f"it took over {_START_TIMEOUT_S} s"
            async with asyncio.timeout(_START_TIMEOUT_S):
                calls = [first.invite.remote(plan), *(actor.prepare.remote() for actor in others)]
                invited = zip(others, (await _results(calls))[0], strict=True)
                calls = [first.start.remote(plan), *(a.follow.remote(plan, i) for a, i in invited)]
                return str((await _results(calls))[0])
        except RayError as error:
            raise ConfigError(last_line(error)) from None
        except TimeoutError:
            raise ConfigError(late) from None

    def wait_for_restart(self) -> Any:
        """A future of the cause. The first rank also answers for the others."""
        return asyncio.ensure_future(self._actors[0].wait_for_restart.remote())

    def kill(self) -> None:
        call_ray_later(self._destroy)

    def _destroy(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._placement:
            remove_placement_group(self._placement)

    async def _wait_for_actors(self) -> None:
        """Ray would wait for ever for a node that has died since it was chosen."""
        ready = asyncio.create_task(_results([a.__ray_ready__.remote() for a in self._actors]))
        try:
            while not (await asyncio.wait([ready], timeout=1))[0]:
                chosen = self._bundles.node
                if chosen and chosen not in [node.id for node in await call_ray(live_nodes)]:
                    raise ConfigError("its Ray node has died")
            ready.result()
        finally:
            ready.cancel()


async def _results(calls: list[Any]) -> list[Any]:
    """Raises as soon as one has failed."""

    async def result(call: Any) -> Any:
        if isinstance(value := await call, KvrelayError):
            raise ConfigError(str(value))
        return value

    return await asyncio.gather(*map(result, calls))


def last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:300]
