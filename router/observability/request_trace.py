"""The timeline of one request: which stage it was in, on which worker, from when."""

import time
from collections.abc import Iterator
from typing import NamedTuple

STAGES = ("prefill_queue", "decode_queue", "prefill", "transfer", "decode", "failover")


class StageStart(NamedTuple):
    """The moment at which a request entered a stage. A stage lasts until the next one starts."""

    stage: str
    worker: str
    start_s: float  # On the clock of `time.monotonic`.


class RequestTrace:
    """One request's stages. The dispatcher records them, and `Telemetry` reads them at the end."""

    def __init__(self, request_id: str = "", traceparent: str = "") -> None:
        """`traceparent` is the client's W3C trace context header, if it sent one."""
        self.request_id = request_id
        self.traceparent = traceparent
        self.start_s = time.monotonic()
        # `ChoiceRunner` sets the next three fields, and `RecentRequests` reads them.
        self.priority = 0
        self.ttft_s: float | None = None  # Until the first token of any choice.
        self.longest_gap_s = 0.0  # Between two tokens of any one choice.
        self._starts: list[StageStart] = []

    @property
    def workers(self) -> set[str]:
        """The ids of the workers that the request has been on."""
        return {start.worker for start in self._starts}

    def enter(self, stage: str, worker: str, *, after_s: float | None = None) -> None:
        """Start a stage, unless the request is in it already.

        The stage starts now, or `after_s` into the current stage. Workers report durations rather
        than timestamps, because their clocks differ from the router's.
        """
        if not self._starts or self._starts[-1][:2] != (stage, worker):
            now_s = time.monotonic()
            start_s = now_s if after_s is None else min(self._starts[-1].start_s + after_s, now_s)
            self._starts.append(StageStart(stage, worker, start_s))

    def note_first_token(self, decode_id: str, queued_s: float) -> None:
        """Enter the decode stage. `queued_s` is the wait for the decode worker's pages."""
        if self._starts[-1].stage == "decode_queue":  # The decode worker computed the prompt.
            self.enter("prefill", decode_id, after_s=queued_s)
        self.enter("decode", decode_id)
        # A prefill worker cannot start until the decode worker has pages, and reports that wait as
        # its own queue time. Move the last `queued_s` of `prefill_queue` to `decode_queue`.
        at = max(i for i, start in enumerate(self._starts) if start.stage.endswith("_queue"))
        if (queue := self._starts[at]).stage == "prefill_queue":
            start_s = max(self._starts[at + 1].start_s - queued_s, queue.start_s)
            self._starts.insert(at + 1, StageStart("decode_queue", decode_id, start_s))

    def intervals(self, end_s: float) -> Iterator[tuple[StageStart, float]]:
        """Each stage's start, with the time at which the stage ended. The last ends at `end_s`."""
        ends_s = [*(start.start_s for start in self._starts[1:]), end_s]
        return zip(self._starts, ends_s, strict=False)
