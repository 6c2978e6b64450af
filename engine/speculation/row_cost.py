"""Measures what one more draft token costs, from the times of the steps that a worker runs.

A *row* is one token that a step computes. A *sample* is one measurement of the cost, and a *probe*
is a step that drafts more or less than usual, so that a sample can be taken.
"""

import math
from collections import defaultdict, deque
from statistics import median
from typing import NamedTuple

_FIRST_GUESS = 0.15  # The row cost that is assumed until there are `_MIN_SAMPLES`.
_LEAST_COST = 0.03  # A row is never free, even if the clock's noise hides its cost.
_MIN_SAMPLES, _MAX_SAMPLES = 3, 9
# After this many steps without a sample, the next step is a probe. The first number applies until
# there are `_MIN_SAMPLES`.
_FIRST_PROBE_STEPS, _PROBE_STEPS = 2, 64


class TimedStep(NamedTuple):
    """The size and the duration of a step that computed no prompt tokens."""

    num_streams: int
    num_draft_tokens: int
    seconds: float  # The drafter's time included.


class RowCost:
    """The *row cost*: by what fraction a step gets longer if each stream has one more draft token.

    The cost is near 0 while a step is bound by reading the weights, and 1 once it is bound by
    compute. Each sample compares two adjacent steps with the same number of streams, so that a
    change of context lengths or of the machine's load is not taken for the cost of drafts.
    """

    def __init__(self) -> None:
        # Both are by batch size, in powers of two.
        self._samples = defaultdict[int, deque[float]](lambda: deque(maxlen=_MAX_SAMPLES))
        self._steps_since_sample = defaultdict[int, int](int)
        self._last = TimedStep(0, 0, 0.0)

    def for_next_step(self, num_streams: int) -> float:
        """The row cost with which to plan the next step.

        For a probe the cost is false on purpose: infinite after a step with drafts, so that the
        probe has none, and low after a step without.
        """
        size = num_streams.bit_length()
        samples = self._samples[size]
        is_known = len(samples) >= _MIN_SAMPLES
        cost = max(median(samples), _LEAST_COST) if is_known else _FIRST_GUESS
        if self._steps_since_sample[size] < (_PROBE_STEPS if is_known else _FIRST_PROBE_STEPS):
            return cost
        self._steps_since_sample[size] = 0
        return math.inf if self._last.num_draft_tokens else min(cost, _FIRST_GUESS)

    def record(self, step: TimedStep) -> None:
        """Takes a sample if this step and the previous one can be compared.

        The two need the same number of streams, and one needs at least twice the other's draft
        tokens.
        """
        last, self._last = self._last, step
        size = step.num_streams.bit_length()
        few, many = sorted((last, step))
        if last.num_streams != step.num_streams or not (
            many.num_draft_tokens >= max(2 * few.num_draft_tokens, 1)
        ):
            self._steps_since_sample[size] += 1
            return
        # Solves seconds = base * (1 + cost * num_draft_tokens / num_streams) for the two steps.
        divisor = few.seconds * many.num_draft_tokens - many.seconds * few.num_draft_tokens
        extra_s = (many.seconds - few.seconds) * step.num_streams
        self._samples[size].append(extra_s / divisor if divisor > 0 else 1.0)
        self._steps_since_sample[size] = 0
