"""The router's record of one worker: its connection, health, running jobs, load and KV index.

A *job* is one choice of an API request, and its *claim* is the load that the router counts against
the worker for it. The KV index says which pages the worker has cached, and the worker's KV events
keep it current. An *incarnation* is a random id that changes each time the worker starts.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.common.errors import HandedBackError, UnavailableError
from kvrelay.common.worker_state import WorkerState
from kvrelay.router.routing.kv_index import KVIndex
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.prompt import SERVER_ID_FORMAT, PageHashing
from kvrelay.router.workers.base import NoAnswerError, Worker, WorkerRejectedError
from kvrelay.router.workers.cache_followers.base import CacheFollower
from kvrelay.router.workers.cache_followers.server_events import ServerCacheFollower
from kvrelay.router.workers.cache_followers.worker_events import WorkerCacheFollower
from kvrelay.router.workers.http.url import ServerUrl
from kvrelay.router.workers.job import Job, JobHandoff
from kvrelay.router.workers.running_job import JobFailedError, Liveness, RunningJob

logger = logging.getLogger(__name__)

# A server's blocks may be single tokens. Hashing prompts that finely would only slow the router.
_MIN_SERVER_PAGE_SIZE = 16


@dataclass(frozen=True)
class HandleContext:
    """The settings and callbacks that a registry gives to all its handles."""

    open_connection: Callable[[str, str], Worker]  # Takes the worker's id and address.
    open_server: Callable[["WorkerHandle", ServerUrl], Worker]
    hang_timeout_s: float
    # Returns why this router must not use a worker that reports this state, or None if it may.
    find_rejection: Callable[["WorkerHandle", WorkerState], str | None]
    on_change: Callable[[], None]  # Called when a worker's status, role or incarnation changes.
    secret: str | None = field(default=None, repr=False)  # For the KV event sockets.
    follows_kv_events: bool = True


class WorkerHandle:
    """One worker as this router knows it. The handle outlives restarts and changes of address.

    `status` is "starting" until the worker first answers, then "ready" or "draining". It is
    "unreachable" while the worker is silent, stuck or rejected. The cluster's controller sets
    "dead" when the worker's process has ended.
    """

    def __init__(self, worker_id: str, role: str, context: HandleContext) -> None:
        self.id = worker_id
        self.role = role  # As given to the router, and from then on as the worker reports it.
        # The roles that the worker is known to have had. See `WorkerRegistry._find_rejection`.
        self.known_roles = {role}
        self.address: str | None = None
        self.server_url: ServerUrl | None = None  # Set if the worker is another engine's server.
        self.node: str | None = None  # The id of its Ray node, under `kvrelay serve`.
        self.status = "starting"
        self.status_since_s = time.monotonic()
        self.state = WorkerState()  # From the last poll that was accepted.
        self.load = WorkerLoad(worker_id, role)
        self.num_restarts = 0
        self.last_error: str | None = None
        # How the worker's settings conflict with another worker's.
        self.mismatch: str | None = None
        self.rejection: str | None = None  # Why this router will not use the worker.
        self.leaving = False  # The worker is being removed from this router.
        self.removed = asyncio.Event()
        self._context = context
        self.cache_follower = self._new_worker_follower()
        self._connection: Worker | None = None
        self._open_jobs: dict[RunningJob, str] = {}  # Each open job, with its request id.
        self._polls: set[asyncio.Task[None]] = set()
        self._last_answer_s = 0.0
        self._state_asked_s = 0.0  # When the poll was sent that `state` comes from.
        self._liveness = Liveness()

    @property
    def is_up(self) -> bool:
        return self.status in ("ready", "draining")

    @property
    def has_joined(self) -> bool:
        """Whether the worker has ever answered a poll without being rejected."""
        return bool(self.state.role)

    @property
    def connection(self) -> Worker:
        """For calls other than jobs and polls. Raises `UnavailableError` while disconnected."""
        if self._connection is None:
            raise UnavailableError(f"{self.id} is {self.status}")
        return self._connection

    def connect(self, address: str | ServerUrl) -> None:
        """Open the connection. Call this on a new handle, or after `disconnect`."""
        self.address = str(address)
        if isinstance(address, ServerUrl):
            self.server_url = address
            self._connection = self._context.open_server(self, address)
        else:
            self._connection = self._context.open_connection(self.id, address)
        self.set_status("starting", self.last_error)

    async def disconnect(self, why: str) -> None:
        """Fail the running jobs and close the connection.

        The jobs' error message is the worker's id followed by `why`, such as "was removed".
        """
        connection, self._connection = self._connection, None
        # The router is dropping a healthy worker, so no job may be suspected of killing it.
        if self.leaving and self.is_up:
            for job in self._open_jobs:
                job.abort(HandedBackError(f"{self.id} {why}"))
        self._abort_jobs(why)
        self._reset_kv_index()
        for poll in self._polls:
            poll.cancel()
        if connection:
            await connection.close()

    def refresh(self) -> asyncio.Task[None]:
        """Start a poll. Wait for it with `asyncio.wait`, because `disconnect` may cancel it."""
        poll = asyncio.create_task(self._poll())
        self._polls.add(poll)
        poll.add_done_callback(self._polls.discard)
        return poll

    def set_status(self, status: str, error: str | None, *, hung: bool = False) -> None:
        """Change the status, and fail the running jobs if the worker is no longer up.

        The failed jobs treat the worker as dead, unless `hung` says that it is silent or stuck.
        """
        previous, self.status, self.last_error = self.status, status, error
        if not self.is_up:
            self._abort_jobs(f"is {status}: {error}", hung=hung)
        if status != previous:
            self.status_since_s = time.monotonic()
            level = logging.WARNING if error and status != "starting" else logging.INFO
            logger.log(level, "%s is %s%s", self.id, status, f": {error}" if error else "")
            self._context.on_change()

    def run(self, job: Job, claim: LoadClaim, handoff: JobHandoff | None) -> RunningJob:
        """Send a job to the worker. The caller must close the result, which releases `claim`."""
        if self._connection is None or not self.is_up:
            error = UnavailableError(f"{self.id} is {self.status}")
            raise JobFailedError(self.id, error, lost_worker=False)
        was_connected = self._connection.is_connected
        stream = self._connection.run(
            job,
            incarnation=self.state.incarnation,
            role=self.role,
            load_tokens=claim.tokens,
            handoff=handoff,
        )
        on_close = partial(self._close_job, claim, self.cache_follower.note_job(job, claim))
        running = RunningJob(self.id, stream, was_connected, on_close, self._liveness)
        self._open_jobs[running] = job.request_id
        return running

    async def flush_cache(self) -> None:
        await self.connection.flush_cache()
        self.cache_follower.note_flush()

    def count_jobs(self, request_prefix: str) -> int:
        """The number of this router's open jobs whose request ids start with the prefix."""
        return sum(each.startswith(request_prefix) for each in self._open_jobs.values())

    async def _poll(self) -> None:
        if self._connection is None:
            return
        asked_s = time.monotonic()
        try:
            state = await self._connection.get_state(self._context.hang_timeout_s)
        except WorkerRejectedError as error:
            self.rejection = str(error)
            self.set_status("unreachable", self.rejection)
            return
        except NoAnswerError as error:
            self._note_no_answer(error, asked_s)
            return
        self._last_answer_s = time.monotonic()
        if state.role != self.role and asked_s < self._state_asked_s:
            return  # A later poll has overtaken this one, which may be from before a role switch.
        self.rejection = self._context.find_rejection(self, state)
        if self.rejection:
            self.set_status("unreachable", self.rejection)
        else:
            self._apply_state(state, asked_s)

    def _note_no_answer(self, error: NoAnswerError, asked_s: float) -> None:
        """Mark the worker as down, unless something else explains the failed poll."""
        timeout_s = self._context.hang_timeout_s
        answered_another_poll = self._last_answer_s >= asked_s
        # A poll that ends over a second after its timeout means that this process was not running.
        router_was_stalled = time.monotonic() - asked_s > timeout_s + 1
        # A poll waits behind every job of a burst. A worker that keeps accepting jobs is just busy.
        is_busy = error.timed_out and self._liveness.accepted_job_s > asked_s + timeout_s / 2
        if answered_another_poll or router_was_stalled or is_busy:
            return
        cause = f"silent for {timeout_s:g} s" if error.timed_out else str(error)
        if error.setup_hint and not self.has_joined:
            cause = f"{cause} ({error.setup_hint})"
        status = "starting" if self.status == "starting" else "unreachable"
        self.set_status(status, f"no answer from {self.address}: {cause}", hung=error.timed_out)

    def _apply_state(self, state: WorkerState, asked_s: float) -> None:
        has_restarted = self.state.incarnation not in ("", state.incarnation)
        is_new_run = has_restarted or not self.has_joined
        self.state, self._state_asked_s = state, asked_s
        self.known_roles |= {state.role, state.started_as or state.role}
        if has_switched := state.role != self.role:
            logger.info("%s is now a %s worker", self.id, state.role)
            self.role = self.load.role = state.role
            self.load.turnover = None  # Turnovers are compared only within a role.
        if has_restarted:
            self.num_restarts += 1
            self._liveness = Liveness()
            self._abort_jobs("has restarted")
            self._reset_kv_index()
        self._update_load(state)
        if self.server_url and is_new_run:
            self.cache_follower = ServerCacheFollower(self.load, self.server_url, state.engine)
        self.state = self.cache_follower.follow(state)
        if state.overdue_s > self._context.hang_timeout_s:
            stuck = f"its step has been stuck for {state.overdue_s:.0f} s"
            self.set_status("unreachable", stuck, hung=True)
        else:
            self._liveness.healthy_s = max(self._liveness.healthy_s, asked_s)
            self.set_status("draining" if state.draining or self.leaving else "ready", None)
        if has_restarted or has_switched:
            self._context.on_change()

    def _update_load(self, state: WorkerState) -> None:
        id_format = state.kv_events.format if state.kv_events else ""
        self.load.hashing = PageHashing(state.page_size, id_format or "default")
        if self.server_url:
            page_size = max(state.page_size, _MIN_SERVER_PAGE_SIZE)
            self.load.hashing = PageHashing(page_size, SERVER_ID_FORMAT)
        host_pages = state.other_pages.get("host", state.pages)
        self.load.capacity_tokens = max(state.pages.total, host_pages.total) * state.page_size
        self.load.other_tokens = state.other_load_tokens
        self.load.pacing = state.pacing

    def _new_worker_follower(self) -> CacheFollower:
        context = self._context
        return WorkerCacheFollower(
            self.load.index,
            self._get_cache_snapshot,
            context.secret,
            is_enabled=context.follows_kv_events,
        )

    async def _get_cache_snapshot(self) -> NumberedBatch:
        return await self.connection.get_cache_snapshot(self.state.incarnation)

    def _reset_kv_index(self) -> None:
        self.cache_follower.close()
        self.load.index = KVIndex()
        self.cache_follower = self._new_worker_follower()

    def _abort_jobs(self, why: str, *, hung: bool = False) -> None:
        for job in self._open_jobs:
            job.abort(UnavailableError(f"{self.id} {why}"), worker_died=not hung)

    def _close_job(
        self, claim: LoadClaim, tell_follower: Callable[[RunningJob], None], job: RunningJob
    ) -> None:
        del self._open_jobs[job]
        claim.release()
        tell_follower(job)
