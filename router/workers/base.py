"""The `Worker` protocol: all that a router asks of a worker, in plain types.

An implementation only translates calls to and from its wire format. Health, load, failover and
the KV index are built on top of it, in `WorkerHandle` and the dispatcher.

A *job* is one choice of an API request. A *handoff* transfers a job's KV from a prefill worker to a
decode worker. An *incarnation* is a random id that changes each time a worker starts. *KV events*
announce the changes to a worker's prefix cache, in numbered batches.
"""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.common.worker_state import WorkerState
from kvrelay.router.workers.job import Job, JobHandoff, JobUpdate


class NoAnswerError(Exception):
    """A worker did not answer a poll of its state."""

    def __init__(self, cause: str, *, timed_out: bool = False, setup_hint: str = "") -> None:
        """`setup_hint` names a likely mistake. It is shown if the worker has never answered."""
        super().__init__(cause)
        self.timed_out = timed_out
        self.setup_hint = setup_hint


class WorkerRejectedError(NoAnswerError):
    """A worker answered a poll, but the router must not use it, as for another protocol version."""


@dataclass(frozen=True)
class RequestHoldings:
    """What some requests still hold on a worker. Fault tests read it to find leaks."""

    calls: int  # Open gRPC calls that run jobs.
    requests: int  # Requests in the scheduler, running or waiting.
    rooms: int  # Handoffs in progress.
    held_pages: int
    # Pages that are not reusable yet, because a failed handoff could still write to them.
    quarantined_pages: int


@dataclass(frozen=True)
class FaultSpec:
    """A fault for a worker to inject. docs/failover.md lists the points and the actions."""

    point: str
    action: str
    times: int
    skip: int
    delay_s: float
    spare_pages: int
    rank: int
    request_prefix: str
    lifetime_s: float


class JobStream(Protocol):
    """The updates of one job on one worker."""

    # Every KV event about the job's pages so far is in a batch with a number lower than this.
    next_event: int

    async def read(self) -> JobUpdate:
        """Wait for the next update. Do not read past the job's last one.

        Raises a `KvrelayError`, whose class tells `FailoverState` what to do next. An
        `UnavailableError` that is of no subclass means that the worker may have died or hung.
        """

    def cancel(self) -> None:
        """Cancel the job if it still runs. A pending or later `read` raises `CancelledError`."""


class Worker(Protocol):
    """A connection to one worker. Calls raise a `KvrelayError` unless they say otherwise."""

    @property
    def is_connected(self) -> bool:
        """Whether a job that is sent now would reach the worker without a new connection."""

    def run(
        self, job: Job, *, incarnation: str, role: str, load_tokens: int, handoff: JobHandoff | None
    ) -> JobStream:
        """Send the job, with the tokens that it has produced so far. Errors come from the stream.

        The worker refuses the job if `incarnation` or `role` is not its current one. `load_tokens`
        is this router's estimate of the job's load on the worker, in tokens. The worker reports the
        sum to other routers, so that their routing takes this router's jobs into account.
        """

    async def get_state(self, timeout_s: float) -> WorkerState:
        """Poll the worker's state. Raises `NoAnswerError`."""

    async def get_cache_snapshot(self, incarnation: str) -> NumberedBatch:
        """The cache's contents, as one batch of KV events that replaces all earlier batches."""

    async def get_holdings(self, request_prefix: str) -> RequestHoldings:
        """Count what the requests whose ids start with the prefix hold."""

    async def flush_cache(self) -> None:
        """Evict every cached page that no request holds."""

    async def drain(self, timeout_s: float | None, *, undo: bool) -> float:
        """Make the worker refuse new jobs, or with `undo` take them again.

        Jobs that still run after `timeout_s` are handed back to their routers. Return `timeout_s`,
        or the worker's --drain-timeout if `timeout_s` is None.
        """

    async def switch_role(self, role: str, *, incarnation: str, vocabulary_digest: str) -> None:
        """Make the worker hand its jobs back to their routers, and take `role`.

        Raises `InvalidRequestError` if the worker refuses, and so keeps its role and its jobs. It
        refuses to become a decode worker if it has another vocabulary than `vocabulary_digest`.
        """

    async def arm_fault(self, fault: FaultSpec) -> None:
        """Schedule a fault. The worker refuses unless it runs with --enable-fault-injection."""

    async def clear_faults(self) -> None:
        """Disarm every fault, and wake the worker if a fault has paused it."""

    async def close(self) -> None:
        """Close the connection, which ends all calls in progress."""
