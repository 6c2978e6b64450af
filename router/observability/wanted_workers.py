"""Measures the cluster's load, and exports the number of workers that each role needs for it."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.router.workers.registry import WorkerRegistry


class WantedWorkers:
    def __init__(self, registry: WorkerRegistry, targets: LatencyTargets) -> None:
        self._registry = registry

    async def watch(self) -> None:
        return

    def collect(self) -> Iterator[Metric]:
        yield from ()
