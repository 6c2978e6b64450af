"""Joins the controller, rollouts and the autoscaler, and answers what routers ask of them."""

import asyncio
from dataclasses import dataclass
from typing import Any

from kvrelay.cluster.autoscale.autoscaler import ClusterAutoscaler
from kvrelay.cluster.controller import ClusterController
from kvrelay.cluster.rollout.model_check import ModelRequirements
from kvrelay.cluster.rollout.runner import RolloutRunner
from kvrelay.common.config.settings import ModelSettings
from kvrelay.router.api.controller_routes import RolloutBody


@dataclass(frozen=True)
class ControlPlan:
    """What the control plane starts with."""

    counts: dict[str, int]  # The number of workers of each role.
    model: ModelSettings  # As the operator named it.
    requirements: ModelRequirements
    failover_timeout_s: float
    autoscale_bounds: tuple[int, int] | None  # The fewest and most workers, under --autoscale.


class ControlPlane:
    """The routers' `Controller`. A rollout excludes scaling, whether by hand or automatic."""

    def __init__(self, controller: ClusterController, plan: ControlPlan) -> None:
        self._controller = controller
        self._counts = plan.counts
        self._rollouts = RolloutRunner(
            controller, plan.model, plan.requirements, plan.failover_timeout_s
        )
        self._autoscaler = plan.autoscale_bounds and ClusterAutoscaler(
            controller, plan.autoscale_bounds, lambda: self._rollouts.is_running
        )

    async def run(self) -> None:
        """Run until cancelled. Raises if the cluster cannot start."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._controller.run(self._counts))
                tasks.create_task(self._rollouts.run())
                if self._autoscaler:
                    tasks.create_task(self._autoscaler.run())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def stop(self) -> None:
        """Kill all workers at once. Call this after the routers have drained."""
        self._controller.stop()
        if self._autoscaler:
            self._autoscaler.stop()

    async def scale(self, role: str, count: int) -> None:
        self._controller.check_started()
        await self._controller.refresh_nodes()
        self._rollouts.check_idle()
        self._controller.scale(role, count)

    async def start_rollout(self, request: RolloutBody) -> dict[str, Any]:
        return self._rollouts.start(request)

    async def cancel_rollout(self) -> dict[str, Any]:
        return self._rollouts.cancel()

    def describe(self) -> dict[str, Any]:
        autoscale = self._autoscaler.describe() if self._autoscaler else None
        return {"rollout": self._rollouts.describe(), "autoscale": autoscale}
