"""Learns a worker's `StepCosts` from the times of the steps that it runs.

Steps of about the same size form a *bucket*, and the costs are fitted to the buckets' averages.
Thousands of decode steps therefore do not outweigh a few steps with prompts. The machine's speed
can change faster than the averages do, as when another worker starts to use the same cores. So all
costs are multiplied by one factor, the *slowdown*, which tracks the last few steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrelay.common.step_costs import StepCosts

_MAX_BUCKETS = 96
# A step of a new size changes the slowdown only once there are more buckets than this. Until then,
# a wrong prediction more likely means a poor fit than a slower machine.
_MIN_BUCKETS_TO_PREDICT = 8
# A bucket keeps the quickest of its first steps, since those may fill caches or compile kernels.
_FIRST_STEPS = 3
_BUCKET_RATE = 0.03  # The weight of a new step in its bucket's averages.
_SLOWDOWN_RATE = 0.3  # The weight of a new step in the slowdown.
_MAX_TIME_RATIO = 2.0  # A step counts as at most this many times slower or faster than expected.
_STEPS_PER_FIT = 32
# A ridge penalty keeps the fit stable while the recorded steps cannot tell two of the costs apart.
_RIDGE = 1e-4
# The costs that grow with the context stay 0 until a step has had a context of this many tokens.
# A short step cannot tell them from the other costs, and a wrong guess grows with the context.
_MIN_CONTEXT_TOKENS = 256
_MIN_STEP_S = 1e-6  # So that no step is predicted to take no time.


class StepSize(NamedTuple):
    """What a step computes. The fields are in the order of the costs after `StepCosts.step_s`."""

    num_streams: float
    context_tokens: float  # Summed over the streams.
    prefill_tokens: float = 0  # Prompt tokens, and the draft tokens of speculative decoding.
    num_pairs: float = 0  # Attention pairs: one of `prefill_tokens` with an earlier token.

    def time_s(self, costs: StepCosts) -> float:
        streams_s = costs.decode_step_s(self.num_streams, self.context_tokens)
        chunks_s = costs.prefill_token_s * self.prefill_tokens + costs.attention_s * self.num_pairs
        return streams_s + chunks_s


@dataclass(slots=True)
class _Bucket:
    size: StepSize  # The size of the bucket's latest step.
    time_s: float = math.inf  # The average time for that size, at a slowdown of 1.
    num_steps: int = 1


class CostEstimator:
    """Fits `StepCosts` to a worker's steps. The `Pacer` calls `record` after each step."""

    def __init__(self, costs: StepCosts | None = None) -> None:
        """`costs` apply until a step is recorded. The simulator passes them and records no step."""
        self._fit = costs or StepCosts()
        self._slowdown = 1.0
        self._buckets: dict[tuple[int, ...], _Bucket] = {}  # The least recently used comes first.
        self._steps_since_fit = 0

    @property
    def costs(self) -> StepCosts:
        return self._fit.times(self._slowdown)

    def record(self, size: StepSize, time_s: float) -> None:
        if time_s <= 0:
            return
        key = tuple([int(amount).bit_length() for amount in size])
        expected_s = size.time_s(self._fit)
        if bucket := self._buckets.pop(key, None):
            # Sizes in one bucket differ up to twofold, so scale its time to this step's size.
            bucket.time_s *= expected_s / bucket.size.time_s(self._fit)
            bucket.size, bucket.num_steps = size, bucket.num_steps + 1
        else:
            bucket = _Bucket(size)
            if len(self._buckets) == _MAX_BUCKETS:
                del self._buckets[next(iter(self._buckets))]
        self._buckets[key] = bucket
        if is_new := bucket.num_steps <= _FIRST_STEPS:
            can_predict = self._fit.has_prefill or not size.prefill_tokens
            if can_predict and len(self._buckets) > _MIN_BUCKETS_TO_PREDICT:
                self._slowdown *= self._time_ratio(time_s, expected_s) ** _SLOWDOWN_RATE
            bucket.time_s = min(bucket.time_s, time_s / self._slowdown)
        else:
            ratio = self._time_ratio(time_s, bucket.time_s)
            bucket.time_s *= ratio**_BUCKET_RATE
            self._slowdown *= ratio**_SLOWDOWN_RATE
        self._steps_since_fit += 1
        if is_new or self._steps_since_fit >= _STEPS_PER_FIT:
            self._refit()

    def _refit(self) -> None:
        """Multiplies the buckets' times by the slowdown, resets the slowdown, and fits the costs.

        Without the reset, the slowdown and the buckets' times could drift in opposite directions.
        """
        for bucket in self._buckets.values():
            bucket.time_s *= self._slowdown
        self._fit = _fit_costs(list(self._buckets.values()))
        self._slowdown, self._steps_since_fit = 1.0, 0

    def _time_ratio(self, time_s: float, expected_s: float) -> float:
        """How many times slower a step was than `expected_s` at the current slowdown."""
        return min(max(time_s / self._slowdown / expected_s, 1 / _MAX_TIME_RATIO), _MAX_TIME_RATIO)


def _fit_costs(buckets: list[_Bucket]) -> StepCosts:
    """Fits non-negative costs to the buckets, by least squares on the relative error.

    While the solution has a negative cost, the most negative one is set to 0 and the fit repeats.
    """
    weights = np.array([min(bucket.num_steps, _FIRST_STEPS) / _FIRST_STEPS for bucket in buckets])
    terms = np.array([(1, *bucket.size) for bucket in buckets], dtype=float)
    terms *= (weights / [bucket.time_s for bucket in buckets])[:, None]
    norms = np.linalg.norm(terms, axis=0)
    sizes = [bucket.size for bucket in buckets]
    has_long_streams = any(s.context_tokens > _MIN_CONTEXT_TOKENS * s.num_streams for s in sizes)
    has_long_chunks = any(s.num_pairs > _MIN_CONTEXT_TOKENS * s.prefill_tokens for s in sizes)
    is_used = (norms > 0) & np.array([True, True, has_long_streams, True, has_long_chunks])
    costs = np.zeros(len(norms))
    while True:
        scaled = terms[:, is_used] / norms[is_used]
        gram = scaled.T @ scaled + _RIDGE * np.eye(scaled.shape[1])
        solution = np.linalg.solve(gram, scaled.T @ weights)
        if solution.min() >= 0:
            costs[is_used] = solution / norms[is_used]
            costs[0] = max(costs[0], _MIN_STEP_S)
            return StepCosts(*costs.tolist())
        is_used[np.flatnonzero(is_used)[solution.argmin()]] = False  # Fix that cost at 0.
