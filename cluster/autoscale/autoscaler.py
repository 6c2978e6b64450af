"""Carries out the decisions of router/sizing/ on a running cluster."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from kvrelay.cluster.autoscale.node_requests import NodeRequests
from kvrelay.cluster.controller import ClusterController
from kvrelay.cluster.worker_supervisor import WorkerSupervisor
from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.router.observability.wanted_workers import MEASURE_INTERVAL_S, measure_need
from kvrelay.router.sizing.autoscaler import Autoscaler, Decision
from kvrelay.router.sizing.demand import DemandMeter
from kvrelay.router.sizing.need import ClusterSize, Need
from kvrelay.router.workers.role_switch import switch_role

logger = logging.getLogger(__name__)

_MAX_DECISIONS = 50  # That `GET /cluster` shows.
_PAUSE_AFTER_FAILURE_S = 60.0
_RETRY_REFUSAL_AFTER_S = 600.0


class ClusterAutoscaler:
    """Measures the load once a second, and switches, adds and removes the controller's workers."""

    def __init__(
        self,
        controller: ClusterController,
        bounds: tuple[int, int],
        is_paused: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`bounds` are the fewest and the most workers. Nothing changes while `is_paused()`."""
        self._controller = controller
        self._bounds = bounds
        self._is_paused = is_paused
        self._clock = clock
        decode = controller.plans["decode"]
        self._may_split = decode.worker.transfer_backend != "fake"  # That backend moves no KV.
        self._meter = DemandMeter(decode.engine.max_running_requests)
        self._policy = Autoscaler(*bounds)
        # While there is no room for more workers: their number, and a policy for just that many.
        self._policy_without_room: tuple[int, Autoscaler] | None = None
        self._nodes = NodeRequests()
        self._need: Need | None = None
        self._paused_until_s = -math.inf
        # The workers that have refused a switch, by id, each with the time to ask it again.
        self._refusals: dict[str, float] = {}
        self._decisions: deque[dict[str, Any]] = deque(maxlen=_MAX_DECISIONS)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(MEASURE_INTERVAL_S)
            if self._controller.has_started:
                registry, now_s = self._controller.registry, self._clock()
                if need := measure_need(self._meter, registry, now_s, may_split=self._may_split):
                    await self.follow(need)

    async def follow(self, need: Need) -> None:
        """Make the change that `need` and the needs before it call for, if any."""
        self._need = need
        # The policy is asked even during a pause, so that it knows how long a need has lasted.
        decision = self._policy.decide(self._clock(), self._size(), need)
        if not decision or decision.action != "add":
            self._nodes.ask_for([])
            self._policy_without_room = None
        if not decision or self._is_paused() or self._clock() < self._paused_until_s:
            return
        size = self._size()
        try:
            await self._controller.refresh_nodes()
            if self._size() == size and not self._is_paused():  # No operator has come between.
                await self._carry_out(decision, need)
        except KvrelayError as error:
            self._paused_until_s = self._clock() + _PAUSE_AFTER_FAILURE_S
            action = f"pause for {_PAUSE_AFTER_FAILURE_S:g} s"
            self._record(action, f"the last {decision.action} failed: {error}")

    def stop(self) -> None:
        """Withdraw any request for nodes, which Ray would keep after this program has ended."""
        self._nodes.ask_for([])

    def describe(self) -> dict[str, Any]:
        """The entry "autoscale" of `GET /cluster`."""
        (fewest, most), wanted = self._bounds, self._size()
        if self._need:
            wanted = self._need.split(min(max(self._need.size.total, fewest), most))
        return {
            "min_workers": fewest,
            "max_workers": most,
            "wanted": wanted._asdict(),
            "decisions": list(self._decisions),
        }

    async def _carry_out(self, decision: Decision, need: Need) -> None:
        if decision.action == "switch":
            await self._switch(decision)
        elif decision.action == "remove":
            for supervisor in self._least_busy(decision.role)[: decision.count]:
                self._remove(supervisor, decision.reason)
        elif not self._add(decision):
            await self._split_without_room(need)

    def _add(self, decision: Decision) -> bool:
        """Add the workers that fit, and ask Ray for nodes for the rest. Return whether any fit."""
        controller, role = self._controller, decision.role
        # The placer counts a worker's resources once the worker starts, so add one at each turn.
        if controller.has_room_for(role):
            controller.scale(role, controller.count_workers()[role] + 1)
            self._record(f"add {controller.workers[-1].handle.id}", decision.reason)
            return True
        bundles = controller.placer.bundles_with(controller.plans[role], decision.count)
        self._nodes.ask_for(bundles)
        workers = f"{decision.count} more {role} worker(s)"
        action = f"ask Ray for nodes for {workers}" if bundles else f"do without {workers}"
        cause = "" if bundles else " on this host, and other hosts count only with --multi-node"
        if not self._decisions or self._decisions[-1]["action"] != action:
            self._record(action, f"{decision.reason}. There is no room{cause}")
        return False

    async def _split_without_room(self, need: Need) -> None:
        """Give the workers that exist the best roles, since more workers may never come."""
        size = self._size()
        if not self._policy_without_room or self._policy_without_room[0] != size.total:
            self._policy_without_room = size.total, Autoscaler(size.total, size.total)
        if decision := self._policy_without_room[1].decide(self._clock(), size, need):
            await self._switch(decision, may_remove=False)

    async def _switch(self, decision: Decision, *, may_remove: bool = True) -> None:
        """Switch one worker. If more are due, the policy says so again at the next turn."""
        controller, role = self._controller, decision.role
        other_role = "decode" if role == "prefill" else "prefill"
        ready = [each for each in self._least_busy(other_role) if each.handle.status == "ready"]
        if len(ready) < (2 if other_role == "decode" else 1):
            return  # The other decode workers are still starting, or are down.
        movable = [w for w in ready if controller.placer.may_take_role(w.handle.id, role)]
        if not movable and may_remove:  # The policy then adds a `role` worker, if one is needed.
            self._remove(ready[0], f"{decision.reason}, and its node takes no {role} worker")
        now_s = self._clock()
        self._refusals = {id_: until for id_, until in self._refusals.items() if until > now_s}
        if worker := next((w.handle for w in movable if w.handle.id not in self._refusals), None):
            self._record(f"switch {worker.id} to {role}", decision.reason)
            try:
                await switch_role(controller.registry, worker, role)
            except InvalidRequestError as refusal:
                self._refusals[worker.id] = now_s + _RETRY_REFUSAL_AFTER_S
                self._record(f"leave {worker.id} a {other_role} worker", str(refusal))

    def _remove(self, supervisor: WorkerSupervisor, reason: str) -> None:
        self._record(f"remove {supervisor.handle.id}", reason)
        self._controller.registry.remove(supervisor.handle)

    def _least_busy(self, role: str) -> list[WorkerSupervisor]:
        """The role's workers: first those that are not ready, then by their number of requests."""
        workers = [each for each in reversed(self._controller.workers) if each.handle.role == role]
        return sorted(workers, key=lambda w: (w.handle.status == "ready", w.handle.state.running))

    def _size(self) -> ClusterSize:
        counts = self._controller.count_workers()
        return ClusterSize(counts["prefill"], counts["decode"])

    def _record(self, action: str, reason: str) -> None:
        logger.info("autoscale: %s: %s", action, reason)
        self._decisions.append({"time": time.time(), "action": action, "reason": reason})
