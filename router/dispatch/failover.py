"""What a request's failures so far mean for its next attempt. No I/O."""

from collections.abc import Callable

from kvrelay.common.errors import (
    GrammarError,
    InvalidRequestError,
    KvrelayError,
    KVTransferError,
    NeedsPrefillError,
    OverloadedError,
    UnavailableError,
)
from kvrelay.proto.worker_pb2 import Update
from kvrelay.router.workers.running_job import JobFailedError

MAX_FAILED_HANDOFFS = 2  # Then decode does the prefill itself.
# After this many of its workers have died, a request goes on trial: alone among such requests
# until its next token. So one that kills workers does not take those that ran beside it along.
DEATHS_BEFORE_TRIAL = 2
MAX_DEATHS = 4
HONEST_RUN_S = 15.0  # A request that has made tokens for this long did not cause earlier deaths.
_MAX_FAILURES_IN_A_ROW = 32


class GaveUpError(UnavailableError):
    """Every attempt that a request may have has failed."""


class WorkerKillerError(GaveUpError):
    """Sending the request again would cost more workers."""


class FailoverState:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.accepted = False  # Workers have taken it once, so no refusal may end it lightly.
        self.finished = False
        self.needs_prefill = False  # Decode cannot do that itself, so even a failing pair is tried.
        self.refusals: dict[str, KvrelayError] = {}  # By worker. These are out of the running.
        self.failed_on: set[str] = set()  # These are taken only if there are no others.
        self.stalled_since_s: float | None = None  # The first setback since its last token.
        self._clock = clock
        # Each worker that was lost with the request in hand, and whether it has recovered since.
        self._losses: list[tuple[str, Callable[[], bool]]] = []
        self._failures_in_a_row = 0
        self._failed_handoffs = 0
        self._most_cached_tokens: int | None = None
        self._running_since_s: float | None = None

    @property
    def may_hand_off(self) -> bool:
        return self.needs_prefill or self._failed_handoffs < MAX_FAILED_HANDOFFS

    @property
    def is_suspect(self) -> bool:
        return len(self._deaths) >= DEATHS_BEFORE_TRIAL

    @property
    def _deaths(self) -> list[str]:
        """A worker that has recovered was paused or cut off, and the request did not kill it."""
        return [worker_id for worker_id, recovered in self._losses if not recovered()]

    def note_update(self, update: Update) -> None:
        """Also takes out of its `cached_tokens` what a failed attempt had computed."""
        if self._most_cached_tokens is not None:
            update.cached_tokens = min(update.cached_tokens, self._most_cached_tokens)
        self.finished = bool(update.finish_reason)
        now_s = self._clock()
        if self._running_since_s is None:
            self._running_since_s, self.stalled_since_s = now_s, None
            self._failures_in_a_row = self._failed_handoffs = 0
            self.refusals, self.failed_on = {}, set()
        elif self._losses and now_s - self._running_since_s >= HONEST_RUN_S:
            self._losses = []

    def note_stall(self) -> float:
        """Returns how long the request has gone without progress."""
        if self.stalled_since_s is None:
            self.stalled_since_s = self._clock()
        return self._clock() - self.stalled_since_s

    def note_failure(self, failure: JobFailedError, prefill_id: str, cached_tokens: int) -> None:
        """Raises if there is to be no other attempt."""
        error, on_trial = failure.error, self.is_suspect and self._running_since_s is None
        self._running_since_s = None
        if isinstance(error, GrammarError):
            raise error
        if isinstance(error, NeedsPrefillError) and not self.needs_prefill:
            self.needs_prefill = True
            return
        if isinstance(error, InvalidRequestError | OverloadedError | NeedsPrefillError):
            self.refusals[failure.worker_id] = error
            return
        if self._most_cached_tokens is None:
            self._most_cached_tokens = cached_tokens
        self.stalled_since_s = self._clock()  # However long the attempt was queued.
        if isinstance(error, KVTransferError):
            if not error.cancelled:  # As when decode needs the pages: no fault of prefill's.
                self._failed_handoffs += 1
                self.failed_on.add(prefill_id)
        elif isinstance(error, UnavailableError):
            self.failed_on.add(failure.worker_id)
        else:
            raise error
        if failure.lost_worker and not failure.worker_recovered():
            self._losses.append((failure.worker_id, failure.worker_recovered))
            if on_trial or len(self._deaths) >= MAX_DEATHS:
                raise WorkerKillerError(
                    "gave up on this request, which seems to kill workers: "
                    f"{', '.join(self._deaths)} each died or hung while running it. "
                    f"The last error: {error}"
                )
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise GaveUpError(f"gave up after {self._failures_in_a_row} attempts: {error}")
