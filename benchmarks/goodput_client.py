"""Sends the trials of benchmarks/workloads.py to a server, and probes the server's speed."""

import asyncio
import gc
import random
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.light_client import RecordedStream, open_stream
from benchmarks.workloads import PROBE_PROMPT_TOKENS, PROBE_STREAMS, Arrival, MachineSpeed
from kvrelay.drills.load.goodput import Targets

_POLL_S = 0.1
_PROBE_REPEATS = 5
_NO_TARGETS = Targets(300, 300)  # So long that only a server that hangs misses them.


@dataclass(frozen=True)
class Outcome:
    """What the client saw of one request. An unfinished request's times are lower bounds."""

    ttft_s: float
    longest_gap_s: float
    finished: bool
    error: str = ""

    def is_good(self, targets: Targets) -> bool:
        return self.finished and targets.are_met(self.ttft_s, self.longest_gap_s)


@dataclass(frozen=True)
class _SentRequest:
    arrival: Arrival
    due_s: float  # A request is timed from when it was due, so a late send counts as waiting.
    stream: RecordedStream

    def latencies_s(self) -> tuple[float, float]:
        """The TTFT and the longest gap, counting the present wait of a stream that is open."""
        times_s = self.stream.event_times_s
        if not times_s or not self.stream.closed.is_set():
            times_s = [*times_s, time.perf_counter()]
        return times_s[0] - self.due_s, max((b - a for a, b in pairwise(times_s)), default=0.0)

    def is_decided(self, targets: Targets) -> bool:
        return self.stream.closed.is_set() or not targets.are_met(*self.latencies_s())

    def outcome(self) -> Outcome:
        if not self.stream.closed.is_set():
            return Outcome(*self.latencies_s(), finished=False)
        if failure := self.stream.failure():
            return Outcome(*self.latencies_s(), finished=False, error=failure)
        usage = self.stream.chunks()[-1][1]["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        done = usage["prompt_tokens"] - cached, usage["completion_tokens"]
        if done != (self.arrival.input_tokens, self.arrival.output_tokens):
            raise SystemExit(f"the server computed {done} tokens in and out for {self.arrival}")
        return Outcome(*self.latencies_s(), finished=True)


class GoodputClient:
    """A client of one server. Every prompt is new and random, so none is cached."""

    def __init__(self, url: str, words: list[int]) -> None:
        self.url, self._words = url, words

    def run_trial(self, arrivals: list[Arrival], targets: Targets) -> list[Outcome]:
        """Send every request at its time, and return the outcome of each.

        A request that has missed a target keeps running, because it is load for the others. Such
        requests are cancelled only when no request is left that could still be good.
        """
        return asyncio.run(self._send(arrivals, targets))[0]

    def complete(self, arrivals: list[Arrival]) -> list[list[float]]:
        """Run requests to their ends. Return the times of each one's events, since it was due."""
        outcomes, sent = asyncio.run(self._send(arrivals, _NO_TARGETS))
        for outcome in outcomes:
            if not outcome.finished:
                raise SystemExit(f"a request failed: {outcome.error or 'the server hangs'}")
        return [[time_s - each.due_s for time_s in each.stream.event_times_s] for each in sent]

    def warm_up(self) -> None:
        """Run prompts and streams of several sizes, alone and together."""
        self.complete([Arrival(0, PROBE_PROMPT_TOKENS, 8)])
        self.complete([Arrival(n / 10, 32 << n % 5, 32) for n in range(8)])

    def wait_until_idle(self) -> None:
        """Run a short request, which ends after the server has dropped the cancelled ones."""
        self.complete([Arrival(0, 48, 4)])

    def probe_speed(self) -> MachineSpeed:
        def prompt_s() -> float:
            return self.complete([Arrival(0, PROBE_PROMPT_TOKENS, 1)])[0][0]

        def step_s(num_streams: int) -> float:
            streams = self.complete([Arrival(0, 48, 64)] * num_streams)
            return median(b - a for times_s in streams for a, b in pairwise(times_s))

        repeats = [(prompt_s(), step_s(1), step_s(PROBE_STREAMS)) for _ in range(_PROBE_REPEATS)]
        return MachineSpeed(*map(median, zip(*repeats, strict=True)))

    async def _send(
        self, arrivals: list[Arrival], targets: Targets
    ) -> tuple[list[Outcome], list[_SentRequest]]:
        bodies = [self._body(arrival) for arrival in arrivals]
        sent: list[_SentRequest] = []
        gc.disable()  # A collection in this client would look like a gap in the server's output.
        try:
            start_s = time.perf_counter()
            for arrival, body in zip(arrivals, bodies, strict=True):
                due_s = start_s + arrival.time_s
                await asyncio.sleep(due_s - time.perf_counter())
                sent.append(_SentRequest(arrival, due_s, await open_stream(self.url, body)))
            undecided = sent
            while undecided := [each for each in undecided if not each.is_decided(targets)]:
                await asyncio.sleep(_POLL_S)
            return [each.outcome() for each in sent], sent
        finally:
            gc.enable()
            for each in sent:
                each.stream.cancel()
            for each in sent:
                await each.stream.closed.wait()

    def _body(self, arrival: Arrival) -> dict[str, object]:
        return {
            "prompt": random.choices(self._words, k=arrival.input_tokens),
            "max_tokens": arrival.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
        }
