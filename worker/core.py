"""A role as other threads may use it: they submit and cancel calls, and read its state."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from importlib.metadata import version

from kvrelay.common.errors import KvrelayError, OverloadedError, UnavailableError
from kvrelay.engine.engine import Engine
from kvrelay.engine.scheduler import Scheduler
from kvrelay.proto.worker_pb2 import Pages, State, Totals
from kvrelay.transfer import fake
from kvrelay.transfer.handoffs import Handoffs
from kvrelay.transfer.quarantine import Quarantine
from kvrelay.transfer.room import REPEAT_INTERVAL_S
from kvrelay.worker.loop import Loop
from kvrelay.worker.role import Call, Role


def starvation(scheduler: Scheduler, quarantine: Quarantine) -> str | None:
    """Why the worker must restart to get its pages back, if it must."""
    if stranded := quarantine.num_stranded_pages():
        total = scheduler.cache.counts().total
        if 4 * stranded >= total or scheduler.pages_for_next() > total - stranded:
            return f"{stranded} of its {total} pages are quarantined, and no fence can free them"
    return None


class Core:
    def __init__(
        self, name: str, role: Role, engine: Engine, handoffs: Handoffs, loop: Loop, max_queued: int
    ) -> None:
        self._role = role
        self._engine = engine
        self._handoffs = handoffs
        self._loop = loop
        self._max_queued = max_queued
        self._identity = State(
            role=name,
            version=version("kvrelay"),
            pids=[os.getpid()],
            peer=handoffs.me,
            kernels=engine.info.kernels,
            device=engine.info.device,
            warning=fake.WARNING if handoffs.is_fake else "",
        )
        self.faults = handoffs.context.mail.faults
        self.restart_needed: Future[str] = Future()  # Says why.
        self._after_step: list[Callable[[], object]] = []
        self._take_snapshot()

    def state(self) -> State:
        """As of the last step or command, so it never waits for a long step."""
        state = State(faults_fired=self.faults.fired())
        state.MergeFrom(self._identity)
        state.MergeFrom(self._snapshot)
        return state

    def submit(self, call: Call) -> None:
        if call.job.incarnation not in ("", self._handoffs.me.incarnation):
            raise UnavailableError("the worker has restarted")
        if not self._loop.call(partial(self._submit, call)):
            raise OverloadedError("the worker's command queue is full")

    def cancel(self, call: Call) -> None:
        self._loop.insist(partial(self._role.cancel, call))

    def flush_cache(self, done: Callable[[], object]) -> None:
        def flush() -> None:
            self._engine.scheduler.cache.flush()
            self.defer(done)

        self._loop.call(flush)

    def defer(self, action: Callable[[], object]) -> None:
        """On the loop's thread: runs `action` once `state` shows what led to it."""
        self._after_step.append(action)

    def step(self) -> float | None:
        if self._after_step:
            self._publish()
        busy = self._role.step()
        self._publish()
        reason = starvation(self._engine.scheduler, self._handoffs.quarantine)
        if reason and not self.restart_needed.done():
            self.restart_needed.set_result(reason)
        if busy:
            return 0
        return REPEAT_INTERVAL_S if self._handoffs.rooms or self._handoffs.quarantine else None

    def _submit(self, call: Call) -> None:
        try:
            if (waiting := self._num_waiting()) >= self._max_queued:
                raise OverloadedError(f"{waiting} requests are waiting (--max-queued-requests)")
            self._role.submit(call)
        except KvrelayError as error:
            call.report(error)

    def _publish(self) -> None:
        self._take_snapshot()
        actions, self._after_step = self._after_step, []
        for action in actions:
            action()

    def _num_waiting(self) -> int:
        return len(self._role) - len(self._engine.scheduler.started)

    def _take_snapshot(self) -> None:
        scheduler, handoffs = self._engine.scheduler, self._handoffs
        pages = scheduler.cache.counts()
        pages.check()
        self._snapshot = State(
            running=len(scheduler.started),
            waiting=self._num_waiting(),
            rooms=len(handoffs.rooms),
            pages=Pages(**asdict(pages)),
            totals=Totals(
                prefill_tokens=scheduler.totals.prefill_tokens,
                received_tokens=handoffs.received_tokens,
                failed_transfers=handoffs.failed_transfers,
                retractions=scheduler.totals.retractions,
                hit_tokens={"device": scheduler.totals.hit_tokens},
            ),
            last_error=handoffs.last_error,
        )
