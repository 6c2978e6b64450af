"""A role as other threads may use it: they submit and cancel calls, and read its state."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import psutil

from kvrelay.cache.event_publisher import KVEventPublisher
from kvrelay.common.errors import HandedBackError, KvrelayError, OverloadedError
from kvrelay.engine.engine import Engine
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.proto.worker_pb2 import HiSparse, Holdings, Pages, Snapshot, State, Totals
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.room import REPEAT_INTERVAL_S
from kvrelay.transfer.safety.quarantine import Quarantine
from kvrelay.worker.loop import WorkerLoop
from kvrelay.worker.ranks.group import RemoteRank
from kvrelay.worker.role import JobCall, Role

T = TypeVar("T")


def quarantine_restart_reason(scheduler: Scheduler, quarantine: Quarantine) -> str | None:
    """Why the worker must restart to get its pages back, if it must."""
    cache, stranded = scheduler.cache, quarantine.num_stranded_pages()
    most = {side.name: side.peak_pages for side in cache.aux_groups}
    for name, pages in cache.counts_by_group().items() if stranded else ():
        lost, total = min(stranded, pages.quarantined), pages.total
        needed = min(scheduler.pages_for_next(), most.get(name, total))
        if lost and (4 * lost >= total or needed > total - lost):
            return f"{lost} of its {total} pages are quarantined, and no fence can free them"
    return None


class WorkerCore:
    def __init__(
        self,
        identity: State,
        role: Role,
        engine: Engine,
        transfer_manager: KVTransferManager,
        publisher: KVEventPublisher | None,
        loop: WorkerLoop,
        followers: Sequence[RemoteRank],
    ) -> None:
        """`identity` is the part of the state that never changes."""
        self._identity = identity
        self._role = role
        self._engine = engine
        self._cache = engine.scheduler.cache
        self._tiers = engine.scheduler.tiers
        self._transfer_manager = transfer_manager
        self._publisher = publisher
        self._loop = loop
        self.followers = followers
        self._busy_s = 0.0
        self._process = psutil.Process()
        self.faults = transfer_manager.context.control.faults
        self.wake = loop.wake
        self.restart_needed: Future[str] = Future()  # Says why.
        self._calls_by_group: dict[
            Hashable, set[JobCall]
        ] = {}  # Until the router's call has ended.
        self._after_step: list[Callable[[], object]] = []
        self._publish()

    def state(self) -> State:
        """As of the last step or command, so it never waits for a long step."""
        others = [rank.health for rank in self.followers]
        swaps = [self._engine.swaps(), *(health.swaps for health in others)]
        mismatches = [health.checksum_mismatches for health in others]
        mismatches.append(self._transfer_manager.context.mismatches.chunks)
        state = State(
            faults_fired=sum(
                (Counter(h.faults_fired) for h in others), Counter(self.faults.fired())
            ),
            next_event=self.next_event,
            overdue_s=max(
                [self._engine.watchdog.overdue_s(), *(r.overdue_s for r in self.followers)]
            ),
            rss_bytes=self._process.memory_info().rss + sum(health.rss_bytes for health in others),
            totals=Totals(
                hisparse_hit_bytes=sum(each.hit_bytes for each in swaps),
                hisparse_swapped_bytes=sum(each.swapped_bytes for each in swaps),
                checksum_mismatches=sum(mismatches),
                storage_failures=sum(
                    (health.storage_failures for health in others), self._engine.storage_failures()
                ),
            ),
        )
        state.MergeFrom(self._identity)
        state.MergeFrom(self._figures)
        return state

    @property
    def next_event(self) -> int:
        return self._publisher.log.next_sequence if self._publisher else 0

    def check_incarnation(self, incarnation: str) -> None:
        if incarnation not in ("", self._transfer_manager.me.incarnation):
            raise HandedBackError("the worker has restarted")

    def submit(self, call: JobCall) -> None:
        self.check_incarnation(call.job.incarnation)
        self._command(partial(self._submit, call))

    def cancel(self, call: JobCall) -> None:
        self._loop.call_even_if_full(partial(self._cancel, call))

    def between_steps(self, task: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                self.defer(partial(result.set_result, task()))

        self._command(run)
        return result

    async def wait_for_writes(self, timeout_s: float) -> None:
        """Until the pages on their way to the lower tiers are there, or for so long."""
        deadline_s = time.monotonic() + timeout_s
        while self._tiers.lower and not self._loop.ended.done() and time.monotonic() < deadline_s:
            with contextlib.suppress(TimeoutError, OverloadedError):
                pending = self.between_steps(lambda: self._tiers.num_pending_writes)
                left_s = deadline_s - time.monotonic()
                if not await asyncio.wait_for(asyncio.wrap_future(pending), left_s):
                    return
            await asyncio.sleep(0.01)

    # The rest is for the loop's thread.

    def defer(self, action: Callable[[], object]) -> None:
        """Runs `action` once `state` and the event stream show what led to it."""
        self._after_step.append(action)

    def flush_cache(self) -> None:
        if self._publisher:
            self._publisher.forget(self._cache)
        self._tiers.flush()

    def snapshot(self) -> Snapshot:
        if not self._publisher:
            return Snapshot()
        self._publisher.publish(self._cache)
        sequence, payload = self._publisher.log.snapshot(self._tiers.contents())
        return Snapshot(next_event=sequence, payload=payload)

    def holdings(self, request_prefix: str) -> Holdings:
        scheduler, rooms = self._engine.scheduler, self._transfer_manager.rooms.values()
        requests = [*scheduler.started, *scheduler.waiting]
        requests = [request for request in requests if request.id.startswith(request_prefix)]
        return Holdings(
            requests=len(requests),
            held_pages=sum(
                r.table.num_held + scheduler.residency.num_pages_of(r) for r in requests
            ),
            quarantined_pages=self._transfer_manager.quarantine.num_pages_of(request_prefix),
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
        if reason := quarantine_restart_reason(
            self._engine.scheduler, self._transfer_manager.quarantine
        ):
            self.ask_for_restart(reason)
        if busy or self._tiers.has_writes_to_start:
            return 0
        if (
            self._transfer_manager.rooms
            or self._transfer_manager.quarantine
            or self._tiers.is_moving
        ):
            return REPEAT_INTERVAL_S
        return None

    def _command(self, command: Callable[[], None]) -> None:
        if not self._loop.call(command):
            raise OverloadedError("the worker's command queue is full")

    def _submit(self, call: JobCall) -> None:
        try:
            if not (call.job.accepted or _group_of(call) in self._calls_by_group):
                self._check_queue_has_room()
            self._role.submit(call)
        except KvrelayError as error:
            call.report(error)
        else:
            self._calls_by_group.setdefault(_group_of(call), set()).add(call)

    def _cancel(self, call: JobCall) -> None:
        self._role.cancel(call)
        if calls := self._calls_by_group.get(group := _group_of(call)):
            calls.discard(call)
            if not calls:
                del self._calls_by_group[group]

    def _check_queue_has_room(self) -> None:
        """A request waits while none of its jobs runs, and counts once however many it has."""
        limit = self._transfer_manager.context.settings.max_queued_requests
        if self._num_waiting() >= limit:
            running = {request.group for request in self._engine.scheduler.started}
            if (waiting := len(self._calls_by_group) - len(running)) >= limit:
                raise OverloadedError(f"{waiting} requests are waiting (--max-queued-requests)")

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
        scheduler, transfer_manager = self._engine.scheduler, self._transfer_manager
        pools, host = self._cache.counts_by_group(), self._tiers.host
        first = next(iter(pools))
        for name, counts in host.counts_by_group().items() if host else ():
            pools["host" if name == first else f"host_{name}"] = counts
        for counts in pools.values():
            counts.check()
        hits = dict(fetched := scheduler.totals.fetched_tokens)
        tier = "host" if scheduler.residency.uses_host else "device"
        hits[tier] = scheduler.totals.hit_tokens - fetched.total()
        self._figures = State(
            running=len(scheduler.started),
            waiting=self._num_waiting(),
            rooms=len(transfer_manager.rooms),
            pages=Pages(**vars(pools.pop(first))),
            other_pages={name: Pages(**vars(counts)) for name, counts in pools.items()},
            pending_writes=self._tiers.num_pending_writes,
            totals=Totals(
                prefill_tokens=scheduler.totals.prefill_tokens,
                received_tokens=transfer_manager.received_tokens,
                received_pages=transfer_manager.received_pages,
                failed_transfers=transfer_manager.failed_transfers,
                retractions=scheduler.totals.retractions,
                busy_s=self._busy_s,
                handed_back=scheduler.totals.handed_back,
                hit_tokens=hits,
                written_tokens=self._tiers.written_tokens,
                quarantined_pages=transfer_manager.quarantine.total_pages,
            ),
            last_error=transfer_manager.last_error,
            quarantine_s=transfer_manager.quarantine.oldest_s(),
            hisparse=_describe_hisparse(scheduler),
        )


def _group_of(call: JobCall) -> Hashable:
    return call.job.group or call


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
