"""Runs a role on the worker's loop thread, and lets other threads submit and cancel its jobs."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from kvrelay.cache.event_publisher import KVEventPublisher
from kvrelay.common.errors import HandedBackError, KvrelayError, OverloadedError
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.proto import worker_pb2 as pb
from kvrelay.transfer.room import RETRANSMIT_INTERVAL_S
from kvrelay.transfer.safety.quarantine import Quarantine
from kvrelay.worker.loop import WorkerLoop
from kvrelay.worker.queue_limit import QueueLimit
from kvrelay.worker.role import JobCall, Role, WorkerResources
from kvrelay.worker.state import StateReporter

T = TypeVar("T")

_SWITCHING = "the worker is switching its role"


def quarantine_restart_reason(scheduler: Scheduler, quarantine: Quarantine) -> str | None:
    """Why the worker must restart to get quarantined pages back, or None if it need not.

    Pages are *quarantined* (kept out of use) while a write from a failed KV transfer could still
    land in them. They are *stranded* if that write can be neither blocked nor ruled out, so that
    only a restart frees them. The worker tolerates stranded pages until they are a quarter of a
    pool, or leave too little of the pool for the next waiting request.
    """
    if not (num_stranded := quarantine.num_stranded_pages()):
        return None
    peak_pages = {group.name: group.peak_pages for group in scheduler.kv_cache.cache.aux_groups}
    for group, counts in scheduler.kv_cache.cache.counts_by_group().items():
        lost, total = min(num_stranded, counts.quarantined), counts.total
        needed = min(scheduler.num_pages_for_first_waiting(), peak_pages.get(group, total))
        if lost and (4 * lost >= total or needed > total - lost):
            return f"{lost} of its {total} pages are quarantined, and no fence can free them"
    return None


class WorkerCore:
    """The bridge between the gRPC service's event loop and the role on the loop's thread.

    The core steps the role, enforces `--max-queued-requests`, and after each step publishes the
    KV events and refreshes the worker's state.
    """

    def __init__(
        self,
        resources: WorkerResources,
        role: Role,
        reporter: StateReporter,
        publisher: KVEventPublisher | None,
        loop: WorkerLoop,
        vocabulary: str = "",
    ) -> None:
        """`vocabulary` is the value for `State.vocabulary` in this role."""
        self._transfer_manager = resources.transfer_manager
        self._set_role(role, vocabulary)
        self._calls: dict[JobCall, None] = {}  # The role's jobs, until `cancel`. Oldest first.
        # During a role switch: what to run once the old role's last step has completed.
        self._finish_switch: Callable[[], None] | None = None
        self._loading_until_s = 0.0
        self._reporter = reporter
        self._publisher = publisher
        self._loop = loop
        self._watchdog = resources.engine.watchdog
        self._scheduler = resources.engine.scheduler
        self._cache = self._scheduler.kv_cache.cache
        self._tiers = self._scheduler.kv_cache.tiers
        self._queue_limit = QueueLimit(resources.settings.max_queued_requests, self._scheduler)
        self.restart_needed: Future[str] = Future()  # Its result is the reason.
        self._busy_s = 0.0
        self._deferred: list[Callable[[], object]] = []
        self._publish()

    # These methods are for any thread.

    def state(self) -> pb.State:
        """The worker's state as of its last step. This never waits for a step in progress."""
        state = self._reporter.state()
        state.MergeFrom(self._role_state)
        state.next_event = self.next_event
        if time.monotonic() < self._loading_until_s:
            state.overdue_s = 0
        return state

    @property
    def role_name(self) -> str:
        return self._role.name

    @property
    def next_event(self) -> int:
        """The sequence number that the next batch of KV events will have."""
        return self._publisher.log.next_sequence if self._publisher else 0

    def check_incarnation(self, incarnation: str) -> None:
        """Raises if the caller addresses an earlier process that ran at this address.

        An *incarnation* is the random id that a worker takes at each start. "" matches any process.
        """
        if incarnation not in ("", self._transfer_manager.me.incarnation):
            raise HandedBackError("the worker has restarted")

    def submit(self, call: JobCall) -> None:
        """Queues the job for the role. If the role refuses it, the error goes to `call.report`."""
        self.check_incarnation(call.job.incarnation)
        self._queue_command(partial(self._submit, call))

    def cancel(self, call: JobCall) -> None:
        """Must be called once for each submitted job, also for one that has finished."""
        self._loop.enqueue_even_if_full(partial(self._cancel, call))

    def wake(self) -> None:
        """Makes an idle worker run a step."""
        self._loop.wake()

    def between_steps(self, task: Callable[[], T]) -> Future[T]:
        """Runs `task` on the loop's thread. The future is done once `state` shows the effects."""
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                self.defer(partial(result.set_result, task()))

        self._queue_command(run)
        return result

    def load_between_steps(self, load: Callable[[], None], max_s: float) -> Future[None]:
        """Runs `load` on the loop's thread, which does not count as hung for the next `max_s`.

        An exception goes to the future, and does not end the loop.
        """
        result: Future[None] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            self._loading_until_s = time.monotonic() + max_s
            try:
                load()
            except Exception as error:  # Running out of memory raises each library's own type.
                result.set_exception(error)
            else:
                result.set_result(None)
            self._watchdog.heartbeat()
            self._loading_until_s = 0.0

        self._queue_command(run)
        return result

    def switch_role(self, make_role: Callable[[], Role], vocabulary: str) -> Future[None]:
        """Hands every job back, and replaces the role. The future is done once `state` shows that.

        `make_role` runs on the loop's thread, when no job, transfer or step is left.
        """
        switched: Future[None] = Future()
        switched.set_running_or_notify_cancel()

        def start() -> None:
            for call in self._calls:
                call.report(HandedBackError(_SWITCHING))
                self._role.cancel(call)
            self._calls.clear()
            self._finish_switch = finish
            self._finish_switch_if_idle()

        def finish() -> None:
            self._set_role(make_role(), vocabulary)
            self.defer(partial(switched.set_result, None))

        self._queue_command(start)
        return switched

    async def wait_for_offloads(self, timeout_s: float) -> None:
        """Waits up to `timeout_s` for the copies of pages to lower cache tiers to finish."""
        deadline_s = time.monotonic() + timeout_s
        while self._tiers.lower and not self._loop.ended.done() and time.monotonic() < deadline_s:
            with contextlib.suppress(TimeoutError, OverloadedError):
                pending = self.between_steps(lambda: self._tiers.num_pending_writes)
                left_s = deadline_s - time.monotonic()
                if not await asyncio.wait_for(asyncio.wrap_future(pending), left_s):
                    return
            await asyncio.sleep(0.01)

    def _queue_command(self, command: Callable[[], None]) -> None:
        if not self._loop.enqueue(command):
            raise OverloadedError("the worker's command queue is full")

    # The methods from here on are only for the loop's thread.

    def step(self) -> float | None:
        """Steps the role once. Returns how long the loop may sleep; None means until woken."""
        if self._deferred:  # Replies to the commands that have just run need not wait for the step.
            self._publish()
        started_s = time.monotonic()
        if busy := self._role.step():
            self._busy_s += time.monotonic() - started_s
        self._finish_switch_if_idle()
        if self._transfer_manager.quarantine and self._role.name == "prefill":
            # The worker quarantined these pages while it was a decode worker.
            safe_pages = self._transfer_manager.pop_safe_pages()
            self._scheduler.kv_cache.end_quarantine(safe_pages)
            busy |= bool(safe_pages)  # A waiting request may fit now.
        self._publish()
        if reason := quarantine_restart_reason(self._scheduler, self._transfer_manager.quarantine):
            self.ask_for_restart(reason)
        if busy or self._tiers.has_writes_to_start:
            return 0
        if self._transfer_manager.needs_polling or self._tiers.is_moving:
            return RETRANSMIT_INTERVAL_S
        return None

    def defer(self, action: Callable[[], object]) -> None:
        """Runs `action` once `state` and the KV events show all that has happened so far.

        Replies go through here, so that a router never hears of a result before its effects.
        """
        self._deferred.append(action)

    def flush_cache(self) -> None:
        if self._publisher:
            self._publisher.forget(self._cache)
        self._tiers.flush()

    def snapshot(self) -> pb.CacheSnapshot:
        """The prefix cache's contents, as one batch of KV events."""
        if not self._publisher:
            return pb.CacheSnapshot()
        self._publisher.publish(self._cache)
        sequence, payload = self._publisher.log.snapshot(self._tiers.contents())
        return pb.CacheSnapshot(next_event=sequence, payload=payload)

    def holdings(self, request_prefix: str) -> pb.Holdings:
        return self._reporter.holdings(request_prefix)

    def ask_for_restart(self, reason: str) -> None:
        if not self.restart_needed.done():
            self.restart_needed.set_result(reason)

    def _submit(self, call: JobCall) -> None:
        try:
            if self._finish_switch:
                raise HandedBackError(_SWITCHING)
            if call.job.role not in ("", self._role.name):
                raise HandedBackError(f"the worker is now a {self._role.name} worker")
            self._queue_limit.check(call, self._num_waiting_jobs())
            self._role.submit(call)
        except KvrelayError as error:
            call.report(error)
        else:
            self._calls[call] = None
            self._queue_limit.add(call)

    def _cancel(self, call: JobCall) -> None:
        self._role.cancel(call)
        self._calls.pop(call, None)
        self._queue_limit.remove(call)

    def _set_role(self, role: Role, vocabulary: str) -> None:
        self._role = role
        # One message, so that another thread never reads one role with the other's backends.
        self._role_state = pb.State(
            role=role.name, peer=self._transfer_manager.me, vocabulary=vocabulary
        )

    def _finish_switch_if_idle(self) -> None:
        """A pipeline or the overlapped loop may still be running steps of the handed-back jobs."""
        if self._finish_switch and not self._scheduler.in_flight:
            finish, self._finish_switch = self._finish_switch, None
            finish()

    def _num_waiting_jobs(self) -> int:
        return len(self._role) - len(self._scheduler.started)

    def _publish(self) -> None:
        """Publishes the KV events and the state, and then runs the deferred actions."""
        if self._publisher:
            self._publisher.publish(self._cache)
        self._reporter.refresh(self._role.name, self._num_waiting_jobs(), self._busy_s)
        actions, self._deferred = self._deferred, []
        for action in actions:
            action()
