"""Replaces some of a cluster's workers with workers that load `ClusterController.model`.

A rollout runs one `WorkerReplacement`, and a rollback runs a second. To *retire* a worker is to let
it finish its streams and then stop it.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvrelay.cluster.controller import ClusterController
from kvrelay.cluster.placement import NoRoomError
from kvrelay.cluster.rollout.steps import RolloutWorker, Start, next_step
from kvrelay.cluster.rollout.trial import try_worker
from kvrelay.cluster.worker_supervisor import WorkerSupervisor
from kvrelay.common.errors import ConfigError
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.model_pin import served_model
from kvrelay.router.workers.pairing import RolloutRouting

_POLL_S = 0.1
# A retiring worker stops only after it has been idle at this many polls in a row. One idle poll is
# not enough, because work can still arrive: a request's later choices, the retry of a failed
# attempt, or a stream that waited for the worker's restart, once its router sees the worker again.
_QUIET_POLLS = 20
_RECOVERY_TIMEOUT_S = 120  # How long a new worker that has died may take to come back.


@dataclass(frozen=True)
class ReplacementOptions:
    surge: bool  # Whether the cluster may have more workers than usual, where there is room.
    stream_timeout_s: float  # How long a retiring worker may take to finish its streams.
    failover_timeout_s: float  # How long a stream waits for a decode worker to come back.


class WorkerReplacement:
    """Replaces the workers in `old_ids`. If `run` fails or is cancelled, the rest keep serving."""

    def __init__(
        self,
        controller: ClusterController,
        old_ids: Collection[str],
        wanted: Counter[str],
        options: ReplacementOptions,
        log: Callable[[str], None],
    ) -> None:
        """`wanted` is the number of workers that each role has in the end."""
        self.wanted = wanted
        self.started: list[WorkerHandle] = []  # The new workers that have passed their trial.
        self._controller = controller
        self._old_ids = old_ids
        self._options = options
        self._log = log
        self._surge = options.surge
        # Each worker's role by id, as this class last saw it. A difference from the controller's
        # workers means that an operator has removed a worker or switched its role.
        self._known_roles = {each.handle.id: each.handle.role for each in controller.workers}

    async def run(self) -> None:
        """Start and retire workers until no old one is left. Raises a `KvrelayError`."""
        while True:
            await self._controller.wait_for_departures()
            await self._controller.refresh_nodes()
            await self._wait_for_new_workers()
            self._apply_operator_changes()
            workers = {each.handle.id: each for each in self._controller.workers}
            views = [
                RolloutWorker(id_, w.handle.role, id_ in self._old_ids, w.handle.status == "ready")
                for id_, w in workers.items()
            ]
            step = next_step(views, self.wanted, self._has_room)
            if step is None:
                return
            try:
                if isinstance(step, Start):
                    await self._start(step.role)
                else:
                    await self._retire(workers[step.worker_id])
            finally:
                self._controller.set_rollout_routing(RolloutRouting())

    def _apply_operator_changes(self) -> None:
        """Change `wanted` for each worker that an operator has removed or switched meanwhile."""
        roles = {each.handle.id: each.handle.role for each in self._controller.workers}
        self.wanted.subtract(self._known_roles.values())
        self.wanted.update(roles.values())
        self.wanted |= Counter(decode=1)  # This also drops any count below zero.
        self._known_roles = roles

    def _has_room(self, role: str, without: str | None) -> bool:
        controller = self._controller
        is_extra = len(controller.workers) - bool(without) >= self.wanted.total()
        return (self._surge or not is_extra) and controller.has_room_for(role, without=without)

    async def _start(self, role: str) -> None:
        controller = self._controller
        old = [each.handle for each in controller.workers if each.handle.id in self._old_ids]
        # If the new worker takes the cluster over its wanted size, that many old workers will stop
        # soon. The controller gives the cores of those `outgoing` workers to the new worker.
        num_extra = max(len(controller.workers) + 1 - self.wanted.total(), 0)
        outgoing = sorted(old, key=lambda handle: handle.role != role)[:num_extra]
        try:
            with controller.tentative_worker(role, [each.id for each in outgoing]) as supervisor:
                handle = supervisor.handle
                controller.set_rollout_routing(RolloutRouting(on_trial=frozenset([handle.id])))
                self._log(f"starting {handle.id}")
                await supervisor.start()
                await try_worker(handle)
                self._check_same_weights(handle)
        except NoRoomError as error:  # Other Ray jobs hold the resources that seemed free.
            if not (self._surge and num_extra):
                raise
            self._surge = False
            self._log(f"{error}. From now on, an old worker stops before a new one starts")
            return
        self.started.append(handle)
        self._known_roles[handle.id] = role
        self._log(f"{handle.id} serves weights revision {handle.state.weights_revision}")

    def _check_same_weights(self, worker: WorkerHandle) -> None:
        for other in self.started:
            ours, theirs = worker.state.weights_revision, other.state.weights_revision
            if worker.state.quantization == other.state.quantization and ours != theirs:
                raise ConfigError(
                    f"{worker.id} loaded weights revision {ours} but {other.id} loaded {theirs}: "
                    "the model's files have changed during the rollout, or differ between nodes"
                )

    async def _retire(self, supervisor: WorkerSupervisor) -> None:
        controller, handle = self._controller, supervisor.handle
        controller.set_rollout_routing(RolloutRouting(retiring=frozenset([handle.id])))
        self._log(f"{handle.id} is finishing its requests")
        if await self._wait_for_requests(handle):
            self._known_roles.pop(handle.id)
            await controller.remove_worker(supervisor)
            self._log(f"{handle.id} has stopped")

    async def _wait_for_requests(self, worker: WorkerHandle) -> bool:
        """Wait until a retiring worker is idle, or its stream timeout has passed.

        Returns False if the worker must keep running, because no other decode worker is ready.
        """
        controller, options = self._controller, self._options
        began_s = up_s = time.monotonic()
        num_quiet_polls = 0
        while num_quiet_polls < _QUIET_POLLS and not worker.leaving:
            await asyncio.sleep(_POLL_S)
            await self._wait_for_new_workers()
            if worker in controller.registry.pairing.decodes:  # No other decode worker is ready.
                return False
            now_s = time.monotonic()
            up_s = now_s if worker.is_up else up_s
            is_awaited = now_s - up_s < options.failover_timeout_s and self._is_awaited(worker)
            if controller.is_retired(worker) and not is_awaited:
                num_quiet_polls += 1
            elif now_s - began_s > options.stream_timeout_s:
                self._log(f"{worker.id} still has requests after {options.stream_timeout_s:g} s")
                break
            else:
                num_quiet_polls = 0
        return True

    def _is_awaited(self, worker: WorkerHandle) -> bool:
        """Whether the worker is down, and its streams can continue on no other worker."""
        if worker.is_up or worker.role != "decode" or not worker.has_joined:
            return False
        model = served_model(worker.state)
        return not any(
            served_model(w.state) == model for w in self._controller.registry.pairing.decodes
        )

    async def _wait_for_new_workers(self) -> None:
        """Wait until every new worker is up, so that no old worker stops while new ones crash."""
        deadline_s = time.monotonic() + _RECOVERY_TIMEOUT_S
        while down := [worker for worker in self.started if not (worker.is_up or worker.leaving)]:
            if time.monotonic() > deadline_s:
                raise ConfigError(
                    f"{down[0].id} went down, and has not come back in {_RECOVERY_TIMEOUT_S} s: "
                    f"{down[0].last_error}"
                )
            await asyncio.sleep(_POLL_S)
