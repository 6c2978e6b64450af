"""The `Worker` protocol: all that a router asks of a worker, in plain types.

An implementation only translates calls to and from its wire format. Health, load, failover and
the KV index are built on top of it, in `WorkerHandle` and the dispatcher.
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


@dataclass(frozen=True)
class RequestHoldings:
    """What some requests still hold on a worker. Drills read it to find leaks."""

    calls: int
    requests: int
    rooms: int
    held_pages: int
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

    # The worker's batches of KV events before this number cover the job's pages so far.
    next_event: int

    async def read(self) -> JobUpdate:
        """Wait for the next update. Do not read past the job's last one.

        Raises a `KvrelayError`, whose class tells `FailoverState` what to do next. A plain
        `UnavailableError` means that the worker may be lost.
        """

    def cancel(self) -> None:
        """Cancel the job if it still runs. A pending or later `read` raises `CancelledError`."""


class Worker(Protocol):
    """A connection to one worker. Calls raise a `KvrelayError` unless they say otherwise."""

    @property
    def is_connected(self) -> bool:
        """Whether a job that is sent now would reach the worker without a new connection."""

    def run(
        self, job: Job, *, incarnation: str, load_tokens: int, handoff: JobHandoff | None
    ) -> JobStream:
        """Send the job as it is now. Errors come from the stream.

        The worker refuses the job if it has restarted since `incarnation`. It tells other routers
        of `load_tokens`, so that they can count this router's load.
        """

    async def get_state(self, timeout_s: float) -> WorkerState:
        """Raises `NoAnswerError`."""

    async def get_cache_snapshot(self, incarnation: str) -> NumberedBatch:
        """The cache's contents, as a batch of KV events that replaces all before its number."""

    async def get_holdings(self, request_prefix: str) -> RequestHoldings:
        """Count what the requests whose ids start with the prefix hold."""

    async def flush_cache(self) -> None:
        """Evict every cached page that no request holds."""

    async def drain(self, timeout_s: float | None, *, undo: bool) -> float:
        """Make the worker refuse new jobs, or take them again. Return the timeout that applies."""

    async def arm_fault(self, fault: FaultSpec) -> None:
        """Refused unless the worker runs with --enable-fault-injection."""

    async def clear_faults(self) -> None:
        """Disarm every fault, and wake the worker if a fault has paused it."""

    async def close(self) -> None:
        """Close the connection, which ends all calls in progress."""
