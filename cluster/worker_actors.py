"""The Ray actors of one run of a worker: a placement group, with an actor for each rank."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.cluster.placement import NoRoomError, RankResources, live_nodes
from kvrelay.cluster.rank_actor import RankActor
from kvrelay.cluster.ray_calls import call_ray, call_ray_later
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError

_START_TIMEOUT_S = 1800  # Long enough for a large model on a slow disk.
_SCHEDULING_TIMEOUT_S = 120


class WorkerActors:
    """Creates, starts and kills the actors of a worker's ranks. A restart makes a new object."""

    def __init__(self, worker_id: str, resources: RankResources) -> None:
        self._worker_id = worker_id
        self._resources = resources
        self._placement: PlacementGroup | None = None
        self._actors: list[Any] = []

    def _create(self) -> None:
        worker_id, resources = self._worker_id, self._resources
        asked = {"CPU": resources.cpus, "GPU": resources.gpus}
        # Ray refuses an empty bundle, so ask for one byte of memory if for nothing else.
        bundle = {name: amount for name, amount in asked.items() if amount} or {"memory": 1.0}
        labels = [{"ray.io/node-id": resources.node}] * resources.count if resources.node else None
        options: dict[str, Any] = {"bundle_label_selector": labels}
        self._placement = placement_group([bundle] * resources.count, "PACK", **options)
        self._actors = [
            ray.remote(RankActor)
            .options(
                num_cpus=resources.cpus,
                num_gpus=resources.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank),
            )
            .remote(f"{worker_id} rank {rank}" if rank else worker_id)
            for rank in range(resources.count)
        ]

    async def start(self, plan: WorkerPlan) -> str:
        """Create the actors and start the worker in them. Return the worker's gRPC address."""
        await call_ray(self._create)
        rank_0, *others = self._actors
        timeout: ConfigError = NoRoomError("other jobs hold the CPUs or GPUs that it needs")
        try:
            async with asyncio.timeout(_SCHEDULING_TIMEOUT_S):
                await self._wait_for_actors()
            timeout = ConfigError(f"it took over {_START_TIMEOUT_S} s")
            async with asyncio.timeout(_START_TIMEOUT_S):
                calls = [
                    rank_0.open_rank_group.remote(plan),
                    *(actor.prepare.remote() for actor in others),
                ]
                joining = zip(others, (await _gather_results(calls))[0], strict=True)
                calls = [rank_0.start.remote(plan), *(a.follow.remote(plan, i) for a, i in joining)]
                return str((await _gather_results(calls))[0])
        except RayError as error:
            raise ConfigError(last_line(error)) from None
        except TimeoutError:
            raise timeout from None

    def wait_for_restart(self) -> Any:
        """Return a future of the reason why the worker needs a restart.

        Only rank 0 is asked, because it notices when another rank is lost.
        """
        return asyncio.ensure_future(self._actors[0].wait_for_restart.remote())

    def kill(self) -> None:
        call_ray_later(self._destroy)

    def _destroy(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._placement:
            remove_placement_group(self._placement)

    async def _wait_for_actors(self) -> None:
        """Wait until Ray has scheduled every actor.

        Raises if the chosen node has died, because Ray would wait for that node for ever.
        """
        ready = asyncio.create_task(
            _gather_results([a.__ray_ready__.remote() for a in self._actors])
        )
        try:
            while not (await asyncio.wait([ready], timeout=1))[0]:
                chosen = self._resources.node
                if chosen and chosen not in [node.id for node in await call_ray(live_nodes)]:
                    raise ConfigError("its Ray node has died")
            ready.result()
        finally:
            ready.cancel()


async def _gather_results(calls: list[Any]) -> list[Any]:
    """Gather the results of actor calls. Raise as soon as one raises or returns an error."""

    async def result(call: Any) -> Any:
        if isinstance(value := await call, KvrelayError):
            raise ConfigError(str(value))
        return value

    return await asyncio.gather(*map(result, calls))


def last_line(error: Exception) -> str:
    """The last line of an error's text. In a Ray error, that is the cause below the traceback."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:300]
