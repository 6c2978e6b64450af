"""Runs a cluster's rollouts, one at a time, and rolls back to the old model if one fails."""

import asyncio
import logging
import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from kvrelay.cluster.controller import ClusterController
from kvrelay.cluster.rollout.model_check import ModelRequirements, check_model_in_child
from kvrelay.cluster.rollout.replacement import ReplacementOptions, WorkerReplacement
from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.controller_routes import RolloutBody
from kvrelay.router.api.errors import HttpError
from kvrelay.router.workers.pairing import RolloutRouting

logger = logging.getLogger(__name__)

_MAX_EVENTS = 100


@dataclass
class Rollout:
    """One rollout: what was asked, and how far it has come."""

    id: int
    model: ModelSettings  # As given to `kvrelay rollout`, before it is resolved to files.
    options: ReplacementOptions
    state: str = "checking"  # Then "running", and then "done"; or "rolling back" and "failed".
    error: str | None = None
    replacement: WorkerReplacement | None = None  # Set once the model has passed its check.
    events: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_MAX_EVENTS))

    def log(self, text: str) -> None:
        logger.info("rollout %d: %s", self.id, text)
        number = self.events[-1]["number"] + 1 if self.events else 0
        self.events.append({"number": number, "time": time.time(), "text": text})


class RolloutRunner:
    """Backs the `/rollout` routes. `run` carries out a rollout even if its caller disconnects."""

    def __init__(
        self,
        controller: ClusterController,
        model: ModelSettings,
        requirements: ModelRequirements,
        failover_timeout_s: float,
    ) -> None:
        """`model` is the cluster's first model, as given to `kvrelay serve`."""
        self._controller = controller
        self._model = model
        self._requirements = requirements
        self._failover_timeout_s = failover_timeout_s
        self._latest: Rollout | None = None
        self._requested = asyncio.Event()
        self._cancelled = asyncio.Event()

    @property
    def is_running(self) -> bool:
        return self._latest is not None and self._latest.state not in ("done", "failed")

    def check_idle(self) -> None:
        if self._latest and self.is_running:
            raise HttpError(
                409,
                f"a rollout to {self._latest.model.model} is under way. Wait for it with "
                "`kvrelay rollout --wait`, or end it with `kvrelay rollout --cancel`.",
            )

    def start(self, request: RolloutBody) -> dict[str, Any]:
        self.check_idle()
        self._controller.check_started()
        model = ModelSettings(request.model) if request.model else self._model
        model = replace(model, revision=request.revision or model.revision)
        options = ReplacementOptions(
            request.surge, request.stream_timeout_s, self._failover_timeout_s
        )
        self._latest = Rollout(self._latest.id + 1 if self._latest else 1, model, options)
        self._cancelled.clear()
        self._requested.set()
        return self._describe(self._latest)

    def cancel(self) -> dict[str, Any]:
        """Make the rollout go back to the old model. A second call does nothing."""
        if not (self._latest and self.is_running):
            raise HttpError(409, "no rollout is under way")
        self._cancelled.set()
        return self._describe(self._latest)

    def describe(self) -> dict[str, Any] | None:
        """The latest rollout, as `GET /rollout` shows it."""
        return self._describe(self._latest) if self._latest else None

    def _describe(self, rollout: Rollout) -> dict[str, Any]:
        replacement, routing = rollout.replacement, self._controller.rollout_routing
        return {
            "id": rollout.id,
            "state": rollout.state,
            "model": rollout.model.model,
            "revision": rollout.model.revision,
            "replaced": sum(not w.leaving for w in replacement.started) if replacement else 0,
            "total": replacement.wanted.total() if replacement else len(self._controller.workers),
            "retiring": sorted(routing.retiring) if routing else [],
            "error": rollout.error,
            "events": list(rollout.events),
        }

    async def run(self) -> NoReturn:
        while True:
            await self._requested.wait()
            self._requested.clear()
            assert self._latest
            await self._carry_out(self._latest)

    async def _carry_out(self, rollout: Rollout) -> None:
        old_model = self._controller.model
        forward = asyncio.create_task(self._roll_forward(rollout))
        cancelled = asyncio.create_task(self._cancelled.wait())
        try:
            await asyncio.wait([forward, cancelled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            forward.cancel()
            cancelled.cancel()
        await asyncio.wait([forward])
        if forward.cancelled():
            rollout.error = "it was cancelled"
        elif error := forward.exception():
            rollout.error = _describe_error(error)
        if rollout.error and rollout.replacement:
            rollout.state = "rolling back"
            rollout.log(f"rolling back to the old model, because {rollout.error}")
            await self._roll_back(rollout, rollout.replacement, old_model)
        self._controller.set_rollout_routing(None)
        rollout.state = "failed" if rollout.error else "done"
        level = logging.ERROR if rollout.error else logging.INFO
        logger.log(level, "rollout %d: %s", rollout.id, rollout.error or "done")

    async def _roll_forward(self, rollout: Rollout) -> None:
        controller = self._controller
        rollout.log(f"checking {rollout.model.model}")
        checked = await check_model_in_child(rollout.model, self._requirements)
        if checked.commit:
            rollout.log(f"the model is at commit {checked.commit}")
        roles = {each.handle.id: each.handle.role for each in controller.workers}
        rollout.state = "running"
        rollout.replacement = WorkerReplacement(
            controller, roles.keys(), Counter(roles.values()), rollout.options, rollout.log
        )
        controller.registry.model_fingerprints.add(checked.fingerprint)
        controller.model = checked.settings
        controller.set_rollout_routing(RolloutRouting())
        await rollout.replacement.run()
        controller.placer.router_model = checked.settings
        self._model = rollout.model

    async def _roll_back(
        self, rollout: Rollout, forward: WorkerReplacement, old_model: ModelSettings
    ) -> None:
        """Bring the cluster back to its old model and size, and add the outcome to the error."""
        controller, unwanted = self._controller, [w for w in forward.started if not w.leaving]
        if old_model == controller.model:
            # The rollout reloaded the served model, so a rollback would load the same files again.
            # Keep the new workers, except the newest one in each role that has too many.
            extra = controller.count_workers() - forward.wanted
            newest = {worker.role: worker for worker in unwanted}
            unwanted = [worker for role, worker in newest.items() if extra[role]]
        controller.model = old_model
        ids = {worker.id for worker in unwanted}
        back = WorkerReplacement(controller, ids, forward.wanted, rollout.options, rollout.log)
        rollout.error = f"{rollout.error}".rstrip(".") + "."
        try:
            await back.run()
        except Exception as error:  # No fault in a rollout may end the cluster.
            rollout.error += f" Rolling back failed too: {_describe_error(error).rstrip('.')}."
            for role, count in (back.wanted - controller.count_workers()).items():
                controller.scale(role, controller.count_workers()[role] + count)
        if num_new := sum(not worker.leaving for worker in forward.started):
            rollout.error += f" {num_new} new worker(s) remain: see `kvrelay status`."
        else:
            rollout.error += " The old model goes on serving."


def _describe_error(error: BaseException) -> str:
    if isinstance(error, KvrelayError):
        return str(error)
    logger.error("a rollout crashed", exc_info=error)
    return f"it crashed with {error!r}"
