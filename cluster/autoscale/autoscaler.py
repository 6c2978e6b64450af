"""Carries out the decisions of router/sizing/ on a running cluster.

In this file, the *policy* is the `Autoscaler` of router/sizing/, and a *turn* is one call of
`follow`. There is *room* for a worker if a Ray node has the free CPUs and GPUs for that worker.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from kvrelay.cluster.autoscale.node_requests import Bundles, NodeRequests
from kvrelay.cluster.controller import ClusterController
from kvrelay.cluster.worker_supervisor import WorkerSupervisor
from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.router.observability.wanted_workers import MEASURE_INTERVAL_S, measure_need
from kvrelay.router.sizing.autoscaler import Autoscaler, Decision, Patience
from kvrelay.router.sizing.demand import DemandMeter
from kvrelay.router.sizing.need import ClusterSize, Need
from kvrelay.router.workers.role_switch import switch_role

logger = logging.getLogger(__name__)

_MAX_DECISIONS = 50  # The number of past decisions that `GET /cluster` shows.
_PAUSE_AFTER_FAILURE_S = 60.0
_RETRY_REFUSAL_AFTER_S = 600.0
_OTHER_ROLE = {"prefill": "decode", "decode": "prefill"}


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
        # A HiSparse decode worker refuses a prompt that does not fit on its device.
        self._needs_prefill = self._may_split and decode.engine.enable_hisparse
        self._meter = DemandMeter(decode.engine.max_running_requests)
        self._policy = Autoscaler(*bounds)
        # While there is no room to add a worker: the current number of workers, and a policy whose
        # bounds are both that number, so that it only switches roles.
        self._policy_without_room: tuple[int, Autoscaler] | None = None
        self._nodes = NodeRequests()
        self._wanted_bundles: Bundles = []  # What the current turn asks of Ray's autoscaler.
        # By role: since when a switch to that role has been due, and no worker could make it.
        self._blocked_since_s: dict[str, float] = {}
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
        """Give the policy the latest `need`, and carry out the policy's decision, if any."""
        if self._needs_prefill:
            need = replace(need, prompts=max(need.prompts, 1), remote_share=1)
        self._need, self._wanted_bundles = need, []
        # The policy is asked even during a pause, so that it knows how long a need has lasted.
        decision = self._policy.decide(self._clock(), self._size(), need)
        if not decision or decision.action != "add":
            self._policy_without_room = None
        if not decision or decision.action != "switch":
            self._blocked_since_s.clear()
        if decision and not self._is_paused() and self._clock() >= self._paused_until_s:
            try:
                await self._carry_out(decision, need)
            except Exception as error:  # No fault in a change may end the cluster.
                if not isinstance(error, KvrelayError):
                    logger.exception("the autoscaler could not %s", decision)
                self._paused_until_s = self._clock() + _PAUSE_AFTER_FAILURE_S
                action = f"pause for {_PAUSE_AFTER_FAILURE_S:g} s"
                self._record(action, f"the last {decision.action} failed: {error}")
        self._nodes.ask_for(self._wanted_bundles)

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
        size = self._size()
        await self._controller.refresh_nodes()
        if self._size() != size or self._is_paused():  # A manual change or rollout began.
            return
        if decision.action == "switch":
            if not await self._switch(decision):
                self._resize_instead_of(decision, need)
        elif decision.action == "remove":
            for supervisor in self._removable(decision.role)[: decision.count]:
                self._remove(supervisor, decision.reason)
        elif not self._add(decision):
            await self._switch_without_room(need)

    def _add(self, decision: Decision) -> bool:
        """Add a worker and return True. If there is no room, ask Ray for nodes and return False."""
        controller, role = self._controller, decision.role
        # The placer counts a worker's resources once the worker starts, so add one at each turn.
        if has_room := controller.has_room_for(role):
            controller.scale(role, controller.count_workers()[role] + 1)
            self._record(f"add {controller.workers[-1].handle.id}", decision.reason)
        else:
            self._ask_for_nodes(decision)
        return has_room

    def _ask_for_nodes(self, decision: Decision) -> None:
        controller, role = self._controller, decision.role
        bundles = controller.placer.bundles_with(controller.plans[role], decision.count)
        self._wanted_bundles = bundles
        workers = f"{decision.count} more {role} worker(s)"
        action = f"ask Ray for nodes for {workers}" if bundles else f"do without {workers}"
        cause = "" if bundles else " on this host, and other hosts count only with --multi-node"
        if not self._decisions or self._decisions[-1]["action"] != action:
            self._record(action, f"{decision.reason}. There is no room{cause}")

    async def _switch_without_room(self, need: Need) -> None:
        """Switch the existing workers to their best roles, since room for more may never come."""
        size = self._size()
        if not self._policy_without_room or self._policy_without_room[0] != size.total:
            self._policy_without_room = size.total, Autoscaler(size.total, size.total)
        if decision := self._policy_without_room[1].decide(self._clock(), size, need):
            await self._switch(decision)

    async def _switch(self, decision: Decision) -> bool:
        """Ask one worker to switch its role. Return False if no worker can be asked.

        If more switches are due, the policy says so again at the next turn.
        """
        controller, role, now_s = self._controller, decision.role, self._clock()
        other_role = _OTHER_ROLE[role]
        ready = [w.handle for w in self._least_busy(other_role) if w.handle.status == "ready"]
        self._refusals = {id_: until for id_, until in self._refusals.items() if until > now_s}
        willing = [worker for worker in ready if worker.id not in self._refusals]
        worker = next((w for w in willing if controller.placer.may_take_role(w.id, role)), None)
        if not worker or (other_role == "decode" and len(ready) == 1):
            return False
        self._record(f"switch {worker.id} to {role}", decision.reason)
        try:
            await switch_role(controller.registry, worker, role)
        except InvalidRequestError as refusal:
            self._refusals[worker.id] = now_s + _RETRY_REFUSAL_AFTER_S
            self._record(f"leave {worker.id} a {other_role} worker", str(refusal))
        else:
            self._blocked_since_s.clear()
        return True

    def _resize_instead_of(self, switch: Decision, need: Need) -> None:
        """When no worker can make `switch`, add or remove a worker to approach the same roles."""
        role, other_role, now_s = switch.role, _OTHER_ROLE[switch.role], self._clock()
        reason = f"{switch.reason}, and no {other_role} worker can switch"
        # The policy puts a switch before any other change, so ask it what would follow the switch.
        following = self._policy.decide(now_s, switch.size, need)
        addition = replace(switch, action="add", reason=reason)
        blocked_since_s = self._blocked_since_s.get(role, now_s)
        self._blocked_since_s = {role: blocked_since_s}
        if following and following.action == "add":
            addition = replace(addition, count=min(switch.count, following.count))
            if self._add(addition):
                return
        if not (removable := self._removable(other_role)):
            return
        is_short = getattr(need.size, role) > getattr(self._size(), role)
        if following and following.action == "remove":
            self._remove(removable[0], reason)
        elif is_short and now_s - blocked_since_s >= Patience.remove_s:
            # Replace a worker: remove an `other_role` worker now, and the policy adds a `role`
            # worker at a later turn. First check that the new worker will have room.
            if self._controller.has_room_for(role, without=removable[0].handle.id):
                self._remove(removable[0], reason)
                self._blocked_since_s.clear()
            else:
                self._ask_for_nodes(addition)

    def _remove(self, supervisor: WorkerSupervisor, reason: str) -> None:
        self._record(f"remove {supervisor.handle.id}", reason)
        self._controller.registry.remove(supervisor.handle)

    def _removable(self, role: str) -> list[WorkerSupervisor]:
        """`_least_busy`, without the last worker of a role that the cluster cannot do without."""
        workers = self._least_busy(role)
        return workers[:-1] if role == "decode" or self._needs_prefill else workers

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
