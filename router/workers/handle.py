"""The router's line to one worker, and what it last learned over it."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.common.errors import HandedBackError, UnavailableError
from kvrelay.common.net.addresses import split_address
from kvrelay.common.net.rpc import error_from_grpc, open_channel
from kvrelay.common.security.secret import wake_up_message
from kvrelay.proto.worker_pb2 import Job, SnapshotRequest, State, StateRequest
from kvrelay.proto.worker_pb2_grpc import WorkerStub
from kvrelay.router.routing.event_sequencer import KVEventSequencer
from kvrelay.router.routing.kv_index import KVIndex
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.prompt import PageHashing
from kvrelay.router.workers.event_subscriber import KVEventSubscriber
from kvrelay.router.workers.running_job import JobFailedError, Liveness, RunningJob

logger = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 120  # Most calls wait for the step in progress.
_UNREACHED = re.compile("refused|unreachable|no route|timed? ?out", re.IGNORECASE)


@dataclass(frozen=True)
class HandleContext:
    """What a router's clients share."""

    router_id: str
    hang_timeout_s: float
    objection: Callable[["WorkerHandle", State], str | None]  # To a worker that answers like this.
    changed: Callable[[], None]  # A worker has come, gone or restarted.
    secret: str | None = field(default=None, repr=False)
    follows_events: bool = True


class WorkerHandle:
    def __init__(self, worker_id: str, role: str, fleet: HandleContext) -> None:
        self.id = worker_id
        self.role = role
        self.status = "starting"
        self.status_since_s = time.monotonic()
        self.state = State()
        self.view = WorkerLoad(worker_id, role)
        self.replica = KVEventSequencer(self.view.index)
        self.restarts = 0
        self.last_error: str | None = None
        self.mismatch: str | None = None  # With another worker.
        self.objection: str | None = None
        self.address: str | None = None
        self.node: str | None = None  # Its Ray node.
        self.leaving = False  # It is being removed from this router.
        self.removed = asyncio.Event()
        self._fleet = fleet
        self._channel: grpc.aio.Channel | None = None
        self._follower: KVEventSubscriber | None = None
        self._jobs: dict[RunningJob, str] = {}  # Each with its request's id.
        self._polls: set[asyncio.Task[None]] = set()
        self._heard_s = 0.0
        self._liveness = Liveness()

    @property
    def is_up(self) -> bool:
        return self.status in ("ready", "draining")

    def connect(self, address: str) -> None:
        """The first time, and after `disconnect`."""
        self.address = address
        self._channel = open_channel(address, self._fleet.secret)
        self._stub = WorkerStub(self._channel)
        self.set_status("starting", self.last_error)

    async def disconnect(self, why: str) -> None:
        channel, self._channel = self._channel, None
        if self.leaving and self.is_up:  # The router chose this, so no request is to blame.
            for job in self._jobs:
                job.abort(HandedBackError(f"{self.id} {why}"))
        self._abort_jobs(why)
        self._forget_cache()
        for poll in self._polls:
            poll.cancel()
        if channel:
            await channel.close(None)

    def refresh(self) -> asyncio.Task[None]:
        """Asks for the state. Use `asyncio.wait` on the result, which `disconnect` may cancel."""
        poll = asyncio.create_task(self._poll())
        self._polls.add(poll)
        poll.add_done_callback(self._polls.discard)
        return poll

    def set_status(self, status: str, error: str | None, *, hung: bool = False) -> None:
        """A worker that is not up has died, unless it has `hung`: is silent or stuck."""
        previous, self.status, self.last_error = self.status, status, error
        if not self.is_up:
            self._abort_jobs(f"is {status}: {error}", hung=hung)
        if status != previous:
            self.status_since_s = time.monotonic()
            level = logging.WARNING if error and status != "starting" else logging.INFO
            logger.log(level, "%s is %s%s", self.id, status, f": {error}" if error else "")
            self._fleet.changed()

    def run(self, job: Job, claim: LoadClaim) -> RunningJob:
        """The result owns the claim, and must be closed."""
        job.incarnation = self.state.peer.incarnation
        job.router, job.load_tokens = self._fleet.router_id, claim.tokens
        if self._channel is None or not self.is_up:
            error = UnavailableError(f"{self.id} is {self.status}")
            raise JobFailedError(self.id, error, lost_worker=False)
        connected = self._channel.get_state() == grpc.ChannelConnectivity.READY
        closed = partial(self._close_job, claim, self.replica if self._follower else None)
        running = RunningJob(self.id, self._stub.Run(job), connected, closed, self._liveness)
        self._jobs[running] = job.request_id
        return running

    def count_jobs(self, request_prefix: str) -> int:
        return sum(request_id.startswith(request_prefix) for request_id in self._jobs.values())

    async def call(self, method: str, request: Any, timeout_s: float = _CALL_TIMEOUT_S) -> Any:
        """Any other call of the worker's service."""
        if self._channel is None:
            raise UnavailableError(f"{self.id} is {self.status}")
        try:
            return await getattr(self._stub, method)(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as failure:
            raise error_from_grpc(failure, self.id) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"{self.id} has gone") from None

    async def end_pause(self) -> None:
        """Wakes a worker that an injected fault has stopped."""
        if self.address and self.state.alarm_port:
            with contextlib.suppress(OSError):
                host = split_address(self.address)[0]
                _, alarm = await asyncio.wait_for(
                    asyncio.open_connection(host, self.state.alarm_port), 1
                )
                alarm.write(wake_up_message(self._fleet.secret))
                alarm.close()

    async def _poll(self) -> None:
        if self._channel is None:
            return
        asked_s, timeout_s = time.monotonic(), self._fleet.hang_timeout_s
        try:
            request = StateRequest(router=self._fleet.router_id)
            state = await self._stub.GetState(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as failure:
            we_were_held_up = time.monotonic() - asked_s > timeout_s + 1
            silent = failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            # The poll waits behind every job of a burst. A worker that accepts those is not silent.
            is_busy = silent and self._liveness.accepted_job_s > asked_s + timeout_s / 2
            if self._heard_s < asked_s and not (we_were_held_up or is_busy):
                cause = f"silent for {timeout_s:g} s" if silent else failure.details()
                if not (silent or self.state.role or _UNREACHED.search(cause or "")):
                    cause = f"{cause} (has it the router's --cluster-secret?)"
                status = "starting" if self.status == "starting" else "unreachable"
                self.set_status(status, f"no answer from {self.address}: {cause}", hung=silent)
            return
        self._heard_s = time.monotonic()
        self.objection = self._fleet.objection(self, state)
        if self.objection:
            self.set_status("unreachable", self.objection)
        else:
            self._accept(state, asked_s)

    def _accept(self, state: State, asked_s: float) -> None:
        restarted = self.state.peer.incarnation not in ("", state.peer.incarnation)
        state.peer.id = self.id
        self.state = state
        if restarted:
            self.restarts += 1
            self._liveness = Liveness()
            self._abort_jobs("has restarted")
            self._forget_cache()
        page_size = state.peer.spec.page_size
        self.view.paging = PageHashing(page_size, state.events.format or "default")
        host = state.other_pages.get("host", state.pages)
        self.view.capacity_tokens = max(state.pages.total, host.total) * page_size
        self.view.other_tokens = state.other_load_tokens
        if state.HasField("events") and self._fleet.follows_events:
            self.replica.note_published(state.next_event)
            self._follower = self._follower or KVEventSubscriber(
                self.replica, state.events, self._snapshot, self._fleet.secret
            )
            self._follower.check()
        if state.overdue_s > self._fleet.hang_timeout_s:
            stuck = f"its step has been stuck for {state.overdue_s:.0f} s"
            self.set_status("unreachable", stuck, hung=True)
        else:
            self._liveness.healthy_s = max(self._liveness.healthy_s, asked_s)
            self.set_status("draining" if state.draining or self.leaving else "ready", None)
        if restarted:
            self._fleet.changed()

    async def _snapshot(self) -> NumberedBatch:
        request = SnapshotRequest(incarnation=self.state.peer.incarnation)
        snapshot = await self.call("GetSnapshot", request)
        return snapshot.next_event, snapshot.payload

    def _forget_cache(self) -> None:
        if self._follower:
            self._follower.close()
        self._follower = None
        self.view.index = KVIndex()
        self.replica = KVEventSequencer(self.view.index)

    def _abort_jobs(self, why: str, *, hung: bool = False) -> None:
        for job in self._jobs:
            job.abort(UnavailableError(f"{self.id} {why}"), worker_died=not hung)

    def _close_job(
        self, claim: LoadClaim, replica: KVEventSequencer | None, job: RunningJob
    ) -> None:
        del self._jobs[job]
        claim.release()
        if replica is self.replica and self._follower:
            # A job's updates can overtake the events that tell of its pages.
            self.replica.when_reached(job.next_event, claim.forget_pages)
            self._follower.check()
        else:
            claim.forget_pages()
