"""The streams of a simulated decode worker. A *stream* is a request that is generating."""

import heapq
from bisect import bisect_left
from typing import NamedTuple

from kvrelay.drills.simulator.worker.requests import SimulatedJob


class _Stream(NamedTuple):
    last_step: int  # The numbers of the steps that give the stream's last and first tokens.
    first_step: int
    order: int  # Breaks ties.
    job: SimulatedJob


class StreamBatch:
    """Advances all streams by many steps at once, in a time that does not depend on their number.

    The batch writes a stream's number of tokens and its longest gap into the request when the
    stream leaves.
    """

    def __init__(self) -> None:
        self.context_tokens = 0  # The tokens of KV that the next step reads.
        self.generated_tokens = 0  # The part of `context_tokens` that this worker has generated.
        self.starting: list[SimulatedJob] = []  # The streams that await their first token.
        self._streams: list[_Stream] = []  # A heap.
        self._num_steps = self._num_added = 0
        self._last_step_end_s = 0.0
        # A monotonic stack of the steps that were longer than every later step: their numbers and
        # times. A stream's longest gap is the first entry after the stream's first step.
        self._peak_steps: list[int] = []
        self._peak_times_s: list[float] = []

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def steps_to_next_event(self) -> int:
        """The number of steps until some stream gets its first or its last token."""
        return 1 if self.starting else self._streams[0].last_step - self._num_steps

    def add(self, job: SimulatedJob) -> None:
        num_tokens = max(job.request.recorded.output_tokens - job.request.num_outputs, 1)
        self._num_added += 1
        stream = _Stream(self._num_steps + num_tokens, self._num_steps + 1, self._num_added, job)
        heapq.heappush(self._streams, stream)
        self.starting.append(job)
        self.context_tokens += job.prompt_tokens

    def advance(self, num_steps: int, longest_step_s: float, now_s: float) -> list[SimulatedJob]:
        """Record steps that have ended at `now_s`. Returns the streams that they have finished."""
        self._num_steps += num_steps
        self._last_step_end_s = now_s
        self.context_tokens += num_steps * len(self._streams)
        self.generated_tokens += num_steps * len(self._streams)
        while self._peak_times_s and self._peak_times_s[-1] <= longest_step_s:
            del self._peak_steps[-1], self._peak_times_s[-1]
        self._peak_steps.append(self._num_steps)
        self._peak_times_s.append(longest_step_s)
        for job in self.starting:
            request = job.request
            if job.has_output:  # The stream has come from another worker.
                request.longest_gap_s = max(request.longest_gap_s, now_s - request.last_token_s)
            else:
                request.first_token_s = now_s
        self.starting = []
        finished = []
        while self._streams and self._streams[0].last_step <= self._num_steps:
            finished.append(self._pop())
        return finished

    def remove_all(self) -> list[SimulatedJob]:
        self.starting = []
        return [self._pop() for _ in range(len(self))]

    def _pop(self) -> SimulatedJob:
        stream = heapq.heappop(self._streams)
        request, num_tokens = stream.job.request, self._num_steps + 1 - stream.first_step
        self.context_tokens -= stream.job.prompt_tokens + num_tokens
        self.generated_tokens -= num_tokens
        request.num_outputs += num_tokens
        if num_tokens:
            request.last_token_s = self._last_step_end_s
        if num_tokens > 1:
            peak = bisect_left(self._peak_steps, stream.first_step + 1)
            request.longest_gap_s = max(request.longest_gap_s, self._peak_times_s[peak])
        return stream.job
