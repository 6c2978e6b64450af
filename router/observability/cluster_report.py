"""The replies to `GET /cluster` and `GET /cluster/summary`."""

import asyncio
import time
from collections.abc import Callable
from statistics import median_high
from typing import Any, NoReturn

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.router.observability.recent_requests import RecentRequests
from kvrelay.router.observability.verdict import judge_cluster
from kvrelay.router.observability.worker_activity import (
    SAMPLE_INTERVAL_S,
    WorkerActivity,
    WorkerStates,
)
from kvrelay.router.observability.worker_report import describe_worker, summarize_worker
from kvrelay.router.workers.registry import WorkerRegistry

Json = dict[str, Any]  # The values may be dataclasses, which msgspec encodes.


class ClusterReport:
    """Describes the cluster as one router sees it, for `kvrelay status` and the status page."""

    def __init__(
        self,
        model_name: str,
        registry: WorkerRegistry,
        given_targets: LatencyTargets,
        describe_router: Callable[[], Json],
    ) -> None:
        self.recent_requests = RecentRequests(self._targets_in_force)
        self._model_name = model_name
        self._registry = registry
        self._given_targets = given_targets
        self._sections: dict[str, Callable[[], object]] = {"router": describe_router}
        self._activity = WorkerActivity()

    def add_section(self, key: str, describe: Callable[[], object]) -> None:
        """Add a key to both replies. Each open status page calls `describe` once a second."""
        self._sections[key] = describe

    async def watch(self) -> NoReturn:
        """Sample the workers' states for ever."""
        while True:
            self._activity.add_sample(self._worker_states(), time.monotonic())
            await asyncio.sleep(SAMPLE_INTERVAL_S)

    async def describe(self) -> Json:
        """Poll every worker, and report all that is known of each."""
        await self._registry.refresh()
        return {"workers": list(map(describe_worker, self._registry.workers)), **self._overview()}

    def summarize(self) -> Json:
        """Report each worker's main figures from the routine polls, without calling any worker."""
        return {"workers": list(map(summarize_worker, self._registry.workers)), **self._overview()}

    def _overview(self) -> Json:
        recent = self.recent_requests.summarize()
        activity = self._activity.summarize(self._worker_states(), time.monotonic())
        targets = self._targets_in_force()
        down = [w.id for w in self._registry.workers if w.status in ("dead", "unreachable")]
        return {
            "model": self._model_name,
            "verdict": judge_cluster(self._count_ready(), down, activity, recent),
            "targets": {"ttft_s": targets.ttft_target_s, "itl_s": targets.itl_target_s},
            "recent": recent,
            "waiting": {role: queue.waiting for role, queue in activity.queues.items()},
            "busy": activity.busy,
            **{key: describe() for key, describe in self._sections.items()},
        }

    def _worker_states(self) -> WorkerStates:
        return {worker.id: worker.state for worker in self._registry.workers if worker.is_up}

    def _count_ready(self) -> dict[str, int]:
        registry = self._registry
        counts = {"decode": len(registry.pairing.decodes)}
        if registry.expects_prefill:
            counts["prefill"] = sum(
                worker.role == "prefill" and worker.status == "ready" for worker in registry.workers
            )
        return counts

    def _targets_in_force(self) -> LatencyTargets:
        """The targets of the router's flags, or else the median of the decode workers' own."""
        given = self._given_targets
        pacings = [worker.state.pacing for worker in self._registry.pairing.decodes]
        return LatencyTargets(
            given.ttft_target_s or _median([pacing.ttft_target_s for pacing in pacings]),
            given.itl_target_s or _median([pacing.itl_target_s for pacing in pacings]),
        )


def _median(targets_s: list[float]) -> float | None:
    """The median target, leaving out the 0 of a worker that has not timed its steps yet."""
    return median_high(known_s) if (known_s := list(filter(None, targets_s))) else None
