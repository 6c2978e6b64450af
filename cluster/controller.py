"""Places the workers as Ray actors, and tells the router who they are."""

import asyncio
import dataclasses
import math
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.cluster.actor import WorkerActor
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.common.settings import Neighbours, WorkerPlan
from kvrelay.router.client import WorkerClient
from kvrelay.router.registry import Registry

_START_TIMEOUT_S = 1800  # A large model on a slow disk.
_JOIN_TIMEOUT_S = 30


class _Slot:
    """One worker, and the actor that runs it now."""

    def __init__(self, client: WorkerClient, plan: WorkerPlan, options: dict[str, Any]) -> None:
        self.client = client
        self._plan = plan
        self._options = options
        self._actor: Any = None

    async def start(self) -> None:
        self._actor = ray.remote(WorkerActor).options(**self._options).remote(self.client.id)
        try:
            address = await asyncio.wait_for(self._actor.start.remote(self._plan), _START_TIMEOUT_S)
        except (RayError, TimeoutError) as error:
            address = ConfigError(str(error) or f"it took over {_START_TIMEOUT_S} s")
        if isinstance(address, KvrelayError):
            raise ConfigError(f"{self.client.id} could not start: {address}")
        await self.client.close()
        self.client.connect(address)

    async def watch(self) -> None:
        """Returns when the worker is dead."""
        try:
            while True:
                await self._actor.wait_for_restart.remote()
                self.kill()
                await self.start()
        except (ConfigError, RayError) as error:
            self.client.set_status("dead", str(error))
            self.kill()  # If only its loop crashed, its calls would wait for ever.

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)


class Controller:
    """Every actor runs on this node, where the model's files are and loopback reaches it."""

    def __init__(self, plans: list[WorkerPlan], registry: Registry) -> None:
        self._registry = registry
        self._slots: list[_Slot] = []
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)  # type: ignore[no-untyped-call]
        num_gpus = int(node["Resources"].get("GPU", 0))
        wanting_gpu = sum(plan.engine.device != "cpu" for plan in plans)
        per_gpu = max(math.ceil(wanting_gpu / num_gpus), 1) if num_gpus else 1
        for plan in plans:
            on_gpu = num_gpus and plan.engine.device != "cpu"
            options = {
                "num_cpus": 0,  # The workers divide the cores among themselves.
                "num_gpus": math.floor(1000 / per_gpu) / 1000 if on_gpu else 0,
                "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
            }
            shared = dataclasses.replace(plan, neighbours=Neighbours(len(plans), per_gpu))
            self._slots.append(_Slot(registry.add(plan.role), shared, options))

    async def run(self) -> None:
        """Raises if the cluster cannot start, and later if every worker has died."""
        await asyncio.gather(*(slot.start() for slot in self._slots))
        try:
            await asyncio.wait_for(self._registry.all_joined.wait(), _JOIN_TIMEOUT_S)
        except TimeoutError:
            late = [slot.client.id for slot in self._slots if slot.client.status != "ready"]
            raise ConfigError(f"{', '.join(late)} started, but did not answer") from None
        self._registry.check_ready()
        await asyncio.gather(*(slot.watch() for slot in self._slots))
        self._registry.check_ready()

    def stop(self) -> None:
        """The router has drained by now, so the workers have nothing in hand."""
        for slot in self._slots:
            slot.kill()
