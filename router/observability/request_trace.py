"""Where one request's time goes."""

import time
from collections.abc import Iterator
from typing import NamedTuple

STAGES = ("prefill_queue", "decode_queue", "prefill", "transfer", "decode", "failover")


class StageStart(NamedTuple):
    stage: str
    worker: str
    start_s: float  # `time.monotonic`'s. It lasts until the next begins.


class RequestTrace:
    def __init__(self, request_id: str = "", traceparent: str = "") -> None:
        self.request_id = request_id
        self.traceparent = traceparent
        self.start_s = time.monotonic()
        self._legs: list[StageStart] = []

    @property
    def workers(self) -> set[str]:
        """Those that it has been on."""
        return {leg.worker for leg in self._legs}

    def enter(self, stage: str, worker: str, *, after_s: float | None = None) -> None:
        """Now, or that long into the current stage. Workers report durations, not their clocks."""
        if not self._legs or self._legs[-1][:2] != (stage, worker):
            now_s = time.monotonic()
            start_s = now_s if after_s is None else min(self._legs[-1].start_s + after_s, now_s)
            self._legs.append(StageStart(stage, worker, start_s))

    def note_first_token(self, decode: str, queued_s: float) -> None:
        """`queued_s` is how long the request waited for pages on that worker."""
        if self._legs[-1].stage == "decode_queue":
            self.enter("prefill", decode, after_s=queued_s)
        self.enter("decode", decode)
        # To prefill, the wait for decode's pages was the end of its own queue.
        at = max(i for i, leg in enumerate(self._legs) if leg.stage.endswith("_queue"))
        if (queue := self._legs[at]).stage == "prefill_queue":
            start_s = max(self._legs[at + 1].start_s - queued_s, queue.start_s)
            self._legs.insert(at + 1, StageStart("decode_queue", decode, start_s))

    def legs(self, end_s: float) -> Iterator[tuple[StageStart, float]]:
        """Each with its end."""
        return zip(self._legs, [*(leg.start_s for leg in self._legs[1:]), end_s], strict=False)
