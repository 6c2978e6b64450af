"""The workloads of the goodput, prediction and batch benchmarks, scaled to a machine's speed.

Nothing here does I/O.
"""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist, mean

from kvrelay.drills.load.goodput import Targets

# The median tokens in and out of each kind of request. A workload has equal numbers of its kinds.
_LONG_PROMPT, _LONG_OUTPUT = (512, 24), (48, 96)
WORKLOADS = {
    "prompts": [_LONG_PROMPT],
    "outputs": [_LONG_OUTPUT],
    "mixed": [_LONG_PROMPT, _LONG_OUTPUT],
}
_SIGMA = 0.5  # Of the lengths' logarithms: nine lengths in ten lie within 2.3x of the median.
_MAX_OVER_MEDIAN = 3
MAX_CONTEXT_TOKENS = _MAX_OVER_MEDIAN * max(map(sum, (_LONG_PROMPT, _LONG_OUTPUT)))

PROBE_PROMPT_TOKENS = 512
PROBE_STREAMS = 16
_TTFT_TARGET_IN_PROMPTS = 5
_ITL_TARGET_IN_STEPS = 10


@dataclass(frozen=True)
class Arrival:
    """One request of a trial: when it is sent, in seconds after the start, and its lengths."""

    time_s: float
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class MachineSpeed:
    """Three times of one colocated kvrelay worker that has all the cores and no other load."""

    prompt_s: float  # The TTFT of a prompt of `PROBE_PROMPT_TOKENS`.
    step_s: float  # A decode step of one stream.
    batch_step_s: float  # A decode step of `PROBE_STREAMS` streams.

    @property
    def targets(self) -> Targets:
        return Targets(
            round(_TTFT_TARGET_IN_PROMPTS * self.prompt_s, 2),
            round(_ITL_TARGET_IN_STEPS * self.step_s, 3),
        )

    def capacity(self, workload: str) -> float:
        """The requests per second whose tokens, at the probed speeds, would fill all the time."""
        input_s, output_s = self.prompt_s / PROBE_PROMPT_TOKENS, self.batch_step_s / PROBE_STREAMS
        return 1 / mean(
            mean(_lengths(inputs, 100)) * input_s + mean(_lengths(outputs, 100)) * output_s
            for inputs, outputs in WORKLOADS[workload]
        )


def arrivals(workload: str, rate: float, window_s: float, seed: int) -> list[Arrival]:
    """The requests of one trial: Poisson arrivals at `rate`, with log-normal lengths.

    Every seed has the same number of requests and the same lengths, so that every seed offers the
    same work. The seed decides the times, the order, and which output goes with which prompt.
    """
    rng, kinds = random.Random(f"{workload} {seed}"), WORKLOADS[workload]
    per_kind = max(round(rate * window_s / len(kinds)), 1)
    shapes: list[tuple[int, int]] = []
    for inputs, outputs in kinds:
        shuffled_outputs = rng.sample(_lengths(outputs, per_kind), per_kind)
        shapes += zip(_lengths(inputs, per_kind), shuffled_outputs, strict=True)
    rng.shuffle(shapes)
    # Given their number, the arrivals of a Poisson process are uniform over the window.
    times_s = sorted(rng.uniform(0, window_s) for _ in shapes)
    return [Arrival(time_s, *shape) for time_s, shape in zip(times_s, shapes, strict=True)]


def _lengths(median: int, count: int) -> list[int]:
    """`count` evenly spaced quantiles of a log-normal distribution."""
    factors = (math.exp(NormalDist(0, _SIGMA).inv_cdf((n + 0.5) / count)) for n in range(count))
    return [round(median * min(factor, _MAX_OVER_MEDIAN)) for factor in factors]
