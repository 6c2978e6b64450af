"""Measures the cluster's load, and exports the number of workers that each role needs for it.

The load is read from the workers' own counters. So every router reports the whole cluster's need,
however few of the requests went through that router.
"""

import asyncio
import time
from collections.abc import Iterator
from typing import NoReturn

from prometheus_client.core import GaugeMetricFamily, Metric

from kvrelay.router.sizing.demand import DemandMeter
from kvrelay.router.sizing.need import Need
from kvrelay.router.workers.registry import WorkerRegistry

MEASURE_INTERVAL_S = 1.0


def measure_need(
    meter: DemandMeter, registry: WorkerRegistry, now_s: float, *, may_split: bool
) -> Need | None:
    """Record the workers' latest states in `meter`, and return how many workers the load needs.

    Returns None while no worker is up or the meter has no estimate. `may_split` says whether the
    cluster may have prefill workers. If it may not, the whole load is assigned to decode workers.
    """
    # Other engines' servers report no step costs, and kvrelay cannot start more of them.
    states = {w.id: w.state for w in registry.workers if w.is_up and not w.server_url}
    meter.record(now_s, states)
    if not (states and meter.demand):
        return None
    need = Need.of(meter.demand)
    return need if may_split else Need(prompts=0, streams=need.prompts + need.streams)


class WantedWorkers:
    """The Prometheus collector of `kvrelay_wanted_workers`. `watch` keeps the gauge current."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._meter = DemandMeter()
        self._need: Need | None = None

    async def watch(self) -> NoReturn:
        while True:
            self.measure(time.monotonic())
            await asyncio.sleep(MEASURE_INTERVAL_S)

    def measure(self, now_s: float) -> None:
        registry = self._registry
        self._need = measure_need(self._meter, registry, now_s, may_split=registry.expects_prefill)

    def collect(self) -> Iterator[Metric]:
        """While the need is unknown, the gauge has no samples: a 0 would shrink the cluster."""
        gauge = GaugeMetricFamily(
            "kvrelay_wanted_workers", "Workers that the whole cluster's load needs", labels=["role"]
        )
        for role, count in self._need.size._asdict().items() if self._need else ():
            gauge.add_metric([role], count)
        yield gauge
