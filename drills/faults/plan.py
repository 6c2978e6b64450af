"""Chooses the drills that can run on a cluster, runs them, and builds the report."""

import asyncio
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from kvrelay.common.errors import ConfigError
from kvrelay.common.program import stop_signals
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.catalog import DRILLS, Drill
from kvrelay.drills.faults.context import Json
from kvrelay.drills.faults.own_cluster import OwnCluster
from kvrelay.drills.faults.runner import DrillRunner
from kvrelay.drills.faults.soak import memory_growth, soak


@dataclass(frozen=True)
class DrillPlan:
    """What the user asked of `kvrelay drill`: which drills, on which workers, for how long."""

    # The drills that the user named. If empty, all drills that suit the cluster and the targets.
    named: list[Drill]
    live: bool  # The cluster was running already, at --url.
    targets: list[str] = field(default_factory=list)  # If any, only these workers get faults.
    force: bool = False  # Allow a drill to take down the last worker of a role.
    timeout_s: float = 120
    soak_s: float | None = None  # If set, run random drills for this long.
    interval_s: float = 20  # The time between the starts of two drills of a soak.
    seed: int | None = None

    def drills(self, workers: dict[str, Json]) -> list[Drill]:
        if unknown := [name for name in self.targets if name not in workers]:
            raise ConfigError(f"--target {unknown[0]} is not one of {', '.join(workers)}")
        has_prefill = any(worker["role"] == "prefill" for worker in workers.values())
        drills = self.named or [
            drill
            for drill in DRILLS.values()
            if any(drill.applies_to(workers[name]) for name in self.targets or workers)
            and (has_prefill or not drill.needs_handoff)
            and not (self.live and drill.needs_own_cluster)
            and not (self.soak_s and (drill.role is None or drill.needs_own_cluster))
        ]
        return sorted(drills, key=lambda drill: drill.replaces_model)

    def victims(self, drill: Drill, workers: dict[str, Json]) -> list[str]:
        """The workers that `drill` would inject faults into. Raises if the drill is refused."""
        if drill.needs_own_cluster and (self.live or self.soak_s):
            raise ConfigError("it needs a cluster of its own, and no --soak")
        return drill.victims(workers, self.targets, self.force or not self.live)

    def check(self, workers: dict[str, Json]) -> list[Drill]:
        """Return the drills to run. Raise before any starts if one of them would be refused."""
        for drill in (drills := self.drills(workers)):
            try:
                self.victims(drill, workers)  # Raises if the drill is refused.
            except ConfigError as error:
                raise ConfigError(f"cannot run {drill.name}: {error}") from None
        return drills


async def _fetch_workers(endpoint: EndpointClient) -> dict[str, Json]:
    return {worker["id"]: worker for worker in (await endpoint.get("/cluster"))["workers"]}


async def run_plan(plan: DrillPlan, endpoint: EndpointClient, own: OwnCluster | None) -> Json:
    """Run the plan's drills, and return the report.

    A stop signal clears the armed faults. The report then has only the drills that had finished.
    """
    drills = plan.check(await _fetch_workers(endpoint))
    # Fail now, not within a drill, if we lack the admin key.
    await endpoint.get("/holdings?request_prefix=drill-")
    runner = DrillRunner(endpoint, own, plan.targets, plan.force or not plan.live, plan.timeout_s)
    results: list[Json] = []

    async def one_by_one() -> AsyncIterator[Json]:
        for drill in drills:
            yield await runner.run(drill)

    async def run_all() -> None:
        await runner.record_references()
        rounds = one_by_one()
        if plan.soak_s:
            rounds = soak(runner, drills, plan.soak_s, plan.interval_s, plan.seed)
        async for result in rounds:
            results.append(result)
            print(
                f"{result['name']}: {'passed' if result['passed'] else 'FAILED'}", file=sys.stderr
            )

    running = asyncio.create_task(run_all())
    # Cancel only once: a second signal must not interrupt the clearing of faults.
    for signal_number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(
            signal_number, lambda: running.cancelling() or running.cancel()
        )
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()
    memory = memory_growth(results) if plan.soak_s else None
    passed = all(result["passed"] for result in results) and (not memory or memory["flat"])
    return {
        "passed": passed and not running.cancelled(),
        "interrupted": running.cancelled(),
        "compared": runner.comparison_note,
        "memory": memory,
        "drills": results,
    }
