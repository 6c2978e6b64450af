"""A role as other threads may use it: they submit and cancel calls, and read its state."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from typing import TypeVar

import psutil

from kvrelay.cache.publisher import Publisher
from kvrelay.common.errors import HandedBackError, KvrelayError, OverloadedError
from kvrelay.engine.engine import Engine
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.scheduler import Scheduler
from kvrelay.proto.worker_pb2 import HiSparse, Holdings, Pages, Snapshot, State, Totals
from kvrelay.transfer.consensus import Consensus
from kvrelay.transfer.quarantine import Quarantine
from kvrelay.transfer.room import REPEAT_INTERVAL_S
from kvrelay.worker.loop import Loop
from kvrelay.worker.role import Call, Role
from kvrelay.worker.team import RemoteRank

T = TypeVar("T")


def starvation(scheduler: Scheduler, quarantine: Quarantine) -> str | None:
    """Why the worker must restart to get its pages back, if it must."""
    if stranded := quarantine.num_stranded_pages():
        total = scheduler.cache.counts().total
        if 4 * stranded >= total or scheduler.pages_for_next() > total - stranded:
            return f"{stranded} of its {total} pages are quarantined, and no fence can free them"
    return None


class Core:
    def __init__(
        self,
        identity: State,
        role: Role,
        engine: Engine,
        consensus: Consensus,
        publisher: Publisher | None,
        loop: Loop,
        followers: Sequence[RemoteRank],
    ) -> None:
        """`identity` is the part of the state that never changes."""
        self._identity = identity
        self._role = role
        self._engine = engine
        self._cache = engine.scheduler.cache
        self._consensus = consensus
        self._publisher = publisher
        self._loop = loop
        self.followers = followers
        self._busy_s = 0.0
        self._process = psutil.Process()
        self.faults = consensus.context.mail.faults
        self.wake = loop.wake
        self.restart_needed: Future[str] = Future()  # Says why.
        self._after_step: list[Callable[[], object]] = []
        self._publish()

    def state(self) -> State:
        """As of the last step or command, so it never waits for a long step."""
        others = [rank.health for rank in self.followers]
        swaps = [self._engine.swaps(), *(health.swaps for health in others)]
        mismatches = [health.checksum_mismatches for health in others]
        mismatches.append(self._consensus.context.mismatches.chunks)
        state = State(
            faults_fired=sum(
                (Counter(h.faults_fired) for h in others), Counter(self.faults.fired())
            ),
            next_event=self.next_event,
            overdue_s=max([self._engine.pulse.overdue_s(), *(r.overdue_s for r in self.followers)]),
            rss_bytes=self._process.memory_info().rss + sum(health.rss_bytes for health in others),
            totals=Totals(
                hisparse_hit_bytes=sum(each.hit_bytes for each in swaps),
                hisparse_swapped_bytes=sum(each.swapped_bytes for each in swaps),
                checksum_mismatches=sum(mismatches),
            ),
        )
        state.MergeFrom(self._identity)
        state.MergeFrom(self._figures)
        return state

    @property
    def next_event(self) -> int:
        return self._publisher.log.next_sequence if self._publisher else 0

    def check_incarnation(self, incarnation: str) -> None:
        if incarnation not in ("", self._consensus.me.incarnation):
            raise HandedBackError("the worker has restarted")

    def submit(self, call: Call) -> None:
        self.check_incarnation(call.job.incarnation)
        self._command(partial(self._submit, call))

    def cancel(self, call: Call) -> None:
        self._loop.insist(partial(self._role.cancel, call))

    def between_steps(self, task: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                self.defer(partial(result.set_result, task()))

        self._command(run)
        return result

    # The rest is for the loop's thread.

    def defer(self, action: Callable[[], object]) -> None:
        """Runs `action` once `state` and the event stream show what led to it."""
        self._after_step.append(action)

    def flush_cache(self) -> None:
        self._cache.flush()

    def snapshot(self) -> Snapshot:
        if not self._publisher:
            return Snapshot()
        self._publisher.publish(self._cache)
        sequence, payload = self._publisher.log.snapshot(self._cache.contents())
        return Snapshot(next_event=sequence, payload=payload)

    def holdings(self, request_prefix: str) -> Holdings:
        scheduler, rooms = self._engine.scheduler, self._consensus.rooms.values()
        requests = [*scheduler.started, *scheduler.waiting]
        requests = [request for request in requests if request.id.startswith(request_prefix)]
        return Holdings(
            requests=len(requests),
            held_pages=sum(
                len(r.table.pages) + scheduler.residency.num_pages_of(r) for r in requests
            ),
            quarantined_pages=self._consensus.quarantine.num_pages_of(request_prefix),
            rooms=sum(room.request_id.startswith(request_prefix) for room in rooms),
        )

    def ask_for_restart(self, reason: str) -> None:
        if not self.restart_needed.done():
            self.restart_needed.set_result(reason)

    def step(self) -> float | None:
        if self._after_step:
            self._publish()
        started_s = time.monotonic()
        if busy := self._role.step():
            self._busy_s += time.monotonic() - started_s
        self._publish()
        if reason := starvation(self._engine.scheduler, self._consensus.quarantine):
            self.ask_for_restart(reason)
        if busy:
            return 0
        return REPEAT_INTERVAL_S if self._consensus.rooms or self._consensus.quarantine else None

    def _command(self, command: Callable[[], None]) -> None:
        if not self._loop.call(command):
            raise OverloadedError("the worker's command queue is full")

    def _submit(self, call: Call) -> None:
        try:
            waiting = self._num_waiting()
            if waiting >= self._consensus.context.settings.max_queued_requests:
                raise OverloadedError(f"{waiting} requests are waiting (--max-queued-requests)")
            self._role.submit(call)
        except KvrelayError as error:
            call.report(error)

    def _publish(self) -> None:
        if self._publisher:
            self._publisher.publish(self._cache)
        self._take_figures()
        actions, self._after_step = self._after_step, []
        for action in actions:
            action()

    def _num_waiting(self) -> int:
        return len(self._role) - len(self._engine.scheduler.started)

    def _take_figures(self) -> None:
        scheduler, consensus = self._engine.scheduler, self._consensus
        pages = self._cache.counts()
        pages.check()
        tier = "host" if scheduler.residency.uses_host else "device"
        self._figures = State(
            running=len(scheduler.started),
            waiting=self._num_waiting(),
            rooms=len(consensus.rooms),
            pages=Pages(**asdict(pages)),
            totals=Totals(
                prefill_tokens=scheduler.totals.prefill_tokens,
                received_tokens=consensus.received_tokens,
                failed_transfers=consensus.failed_transfers,
                retractions=scheduler.totals.retractions,
                busy_s=self._busy_s,
                handed_back=scheduler.totals.handed_back,
                hit_tokens={tier: scheduler.totals.hit_tokens},
                quarantined_pages=consensus.quarantine.total_pages,
            ),
            last_error=consensus.last_error,
            quarantine_s=consensus.quarantine.oldest_s(),
            hisparse=_describe_hisparse(scheduler),
        )


def _describe_hisparse(scheduler: Scheduler) -> HiSparse | None:
    if not isinstance(coordinator := scheduler.residency, HiSparseCoordinator):
        return None
    sparsity, allocator = coordinator.sparsity, coordinator.allocator
    return HiSparse(
        selector=sparsity.selector,
        top_k=sparsity.top_k,
        buffer_tokens=sparsity.buffer_size,
        device_pages=allocator.num_pages,
        held_device_pages=allocator.num_pages - allocator.num_free,
    )
