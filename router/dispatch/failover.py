"""The rules of failover: what a job's failures so far mean for its next attempt. No I/O.

A *job* is one choice of an API request, and an *attempt* is one try at it. A *handoff* transfers
the prompt's KV from a prefill worker to a decode worker. A worker is *lost* if it seems to die or
hang while it has the job.
"""

from collections.abc import Callable

from kvrelay.common.errors import (
    GrammarError,
    InvalidRequestError,
    KvrelayError,
    KVTransferError,
    NeedsPrefillError,
    OverloadedError,
    ServerFaultError,
    UnavailableError,
)
from kvrelay.router.workers.job import TokenUpdate
from kvrelay.router.workers.running_job import JobFailedError

MAX_FAILED_HANDOFFS = 2  # After this many, the decode worker computes the prompt itself.
# A job that has lost this many workers is suspected of killing them. Suspected jobs run one at a
# time, each until its next token, so that innocent jobs do not share the blame for another death.
DEATHS_BEFORE_ISOLATION = 2
MAX_DEATHS = 4  # A job that has lost this many workers is given up.
FORGIVE_DEATHS_AFTER_S = 15.0  # A job that streams for this long did not cause earlier deaths.
_MAX_FAILURES_IN_A_ROW = 32
_MAX_SERVER_FAULTS = 4  # An internal error of another engine's server usually comes again.


class GaveUpError(UnavailableError):
    """A job has used up its attempts or its time."""


class WorkerKillerError(GaveUpError):
    """A job seems to kill the workers that run it, so the client should not retry either."""


class FailoverState:
    """One job's record of failures. The dispatcher writes it, and the worker selector reads it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        # Whether workers have accepted the job's request before. If so, the job waits and retries
        # when workers refuse it, instead of failing.
        self.accepted_before = False
        self.finished = False
        # The decode worker cannot compute the prompt itself, so a handoff is tried even between
        # workers whose handoffs keep failing.
        self.needs_prefill = False
        # Why each worker refused the job, by worker id. These workers are not picked.
        self.refusals: dict[str, KvrelayError] = {}
        self.failed_on: set[str] = set()  # Ids of workers to pick only if there are no others.
        self.stalled_since_s: float | None = None  # When the current wait for a worker began.
        self._clock = clock
        # For each lost worker: its id, and a function that says whether it has recovered since.
        self._losses: list[tuple[str, Callable[[], bool]]] = []
        self._failures_in_a_row = 0
        self._failed_handoffs = 0
        self._server_faults = 0
        self._cached_tokens_at_first_failure: int | None = None
        self._streaming_since_s: float | None = None  # None until this attempt's first token.

    @property
    def may_hand_off(self) -> bool:
        return self.needs_prefill or self._failed_handoffs < MAX_FAILED_HANDOFFS

    @property
    def is_suspect(self) -> bool:
        return len(self._dead_workers) >= DEATHS_BEFORE_ISOLATION

    @property
    def _dead_workers(self) -> list[str]:
        """The lost workers that have not recovered. Recovery shows that a worker never died."""
        return [worker_id for worker_id, recovered in self._losses if not recovered()]

    def note_update(self, update: TokenUpdate) -> None:
        """Record that the job has made progress.

        This also lowers `update.cached_tokens`, so that KV which a failed attempt computed is not
        reported to the client as a cache hit.
        """
        if self._cached_tokens_at_first_failure is not None:
            update.cached_tokens = min(update.cached_tokens, self._cached_tokens_at_first_failure)
        self.finished = bool(update.finish_reason)
        now_s = self._clock()
        if self._streaming_since_s is None:
            self._streaming_since_s, self.stalled_since_s = now_s, None
            self._failures_in_a_row = self._failed_handoffs = 0
            self.refusals, self.failed_on = {}, set()
        elif self._losses and now_s - self._streaming_since_s >= FORGIVE_DEATHS_AFTER_S:
            self._losses = []

    def note_stall(self) -> float:
        """Record that no worker can take the job now. Return how long it has been waiting."""
        if self.stalled_since_s is None:
            self.stalled_since_s = self._clock()
        return self._clock() - self.stalled_since_s

    def note_failure(self, failure: JobFailedError, prefill_id: str, cached_tokens: int) -> None:
        """Record a failed attempt. Raises if the job must not be tried again.

        `cached_tokens` is how much of the prompt was cached before the attempt.
        """
        error, ran_isolated = failure.error, self.is_suspect and self._streaming_since_s is None
        self._streaming_since_s = None
        if isinstance(error, GrammarError):
            raise error
        if isinstance(error, NeedsPrefillError) and not self.needs_prefill:
            self.needs_prefill = True
            return
        if isinstance(error, InvalidRequestError | OverloadedError | NeedsPrefillError):
            self.refusals[failure.worker_id] = error
            return
        if self._cached_tokens_at_first_failure is None:
            self._cached_tokens_at_first_failure = cached_tokens
        self.stalled_since_s = self._clock()  # Restart the clock of --failover-timeout.
        if isinstance(error, KVTransferError):
            # A cancelled handoff, as when decode takes its pages back, is not prefill's fault.
            if not error.cancelled:
                self._failed_handoffs += 1
                self.failed_on.add(prefill_id)
        elif isinstance(error, UnavailableError):
            self.failed_on.add(failure.worker_id)
        else:
            raise error
        if failure.lost_worker and not failure.worker_recovered():
            self._losses.append((failure.worker_id, failure.worker_recovered))
            if ran_isolated or len(self._dead_workers) >= MAX_DEATHS:
                raise WorkerKillerError(
                    "gave up on this request, which seems to kill workers: "
                    f"{', '.join(self._dead_workers)} each died or hung while running it. "
                    f"The last error: {error}"
                )
        self._server_faults += isinstance(error, ServerFaultError)
        if self._server_faults >= _MAX_SERVER_FAULTS:
            raise GaveUpError(f"gave up after {self._server_faults} server errors: {error}")
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise GaveUpError(f"gave up after {self._failures_in_a_row} attempts: {error}")
