"""Measures the work that a cluster is asked to do, from its workers' polled states.

Work is counted in *workers*: 1.0 is one second of compute in each second. A *stream* is a request
that is generating, and a *step* computes one token of each stream.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.worker_state import WorkerState

_AVERAGING_S = 25.0  # The time constant of the moving averages.
_MIN_MEASURED_S = 5.0


@dataclass(frozen=True)
class Demand:
    """A cluster's recent load, in terms that do not depend on how many workers it has."""

    prompts: float  # The work of computing prompts, on workers of either role.
    streams: float  # The work that streams add to steps, beyond a step's fixed cost.
    # The work of the steps' fixed cost (`step_s`), if the streams were packed onto as few decode
    # workers as their pages and slots allow.
    full_steps: float
    running: float  # Requests that hold pages on decode workers.
    waiting: float  # Requests that wait for a worker of either role.
    step_s: float  # A step's fixed cost.
    itl_target_s: float


class _Work(NamedTuple):
    """One worker's part of the first five fields of `Demand`."""

    prompts: float = 0.0
    streams: float = 0.0
    full_steps: float = 0.0
    running: float = 0.0
    waiting: float = 0.0


class DemandMeter:
    """Keeps a moving average of the `Demand`. Call `record` about once a second."""

    def __init__(self, max_running_requests: int = EngineSettings.max_running_requests) -> None:
        self.demand: Demand | None = None  # None until a few seconds have been measured.
        self._max_running = max_running_requests
        self._previous: Mapping[str, WorkerState] = {}
        self._previous_s = 0.0
        self._measured_s = 0.0
        self._average = _Work()

    def record(self, now_s: float, states: Mapping[str, WorkerState]) -> None:
        """`states` has the latest state of each worker that answers its polls, by worker id."""
        elapsed_s = now_s - self._previous_s
        # Skip a worker that has restarted or switched its role since the previous poll.
        pairs = [
            (before, after)
            for worker_id, after in states.items()
            if (before := self._previous.get(worker_id))
            and (before.incarnation, before.role) == (after.incarnation, after.role)
        ]
        self._previous, self._previous_s = dict(states), now_s
        if not pairs or elapsed_s <= 0:
            return
        context_tokens = _mean_context_tokens([after for _, after in pairs])
        works = [self._work_of(*pair, elapsed_s, context_tokens) for pair in pairs]
        self._measured_s += elapsed_s
        # At first this is the plain mean of what has been measured, so no guess biases it.
        weight = max(1 - math.exp(-elapsed_s / _AVERAGING_S), elapsed_s / self._measured_s)
        totals = map(sum, zip(*works, strict=True))
        self._average = _Work(
            *[old + weight * (new - old) for old, new in zip(self._average, totals, strict=True)]
        )
        if self._measured_s >= _MIN_MEASURED_S:
            decodes = [state.pacing for state in states.values() if state.role == "decode"]
            pacings = decodes or [state.pacing for state in states.values()]
            self.demand = Demand(
                *self._average,
                step_s=fmean(pacing.costs.step_s for pacing in pacings),
                itl_target_s=fmean(pacing.itl_target_s for pacing in pacings),
            )

    def _work_of(
        self, before: WorkerState, after: WorkerState, elapsed_s: float, context_tokens: int
    ) -> _Work:
        busy = max(after.totals.busy_s - before.totals.busy_s, 0) / elapsed_s
        costs, streams_s = after.pacing.costs, after.pacing.streams_s
        # A request that waits for a prefill worker is counted on its decode worker, so not here.
        if after.role == "prefill":
            return _Work(prompts=busy)
        num_tokens = max(after.totals.prefill_tokens - before.totals.prefill_tokens, 0)
        # No worker reports its prompts' lengths, so assume the running requests' mean context.
        prompts = num_tokens * costs.prefill_s(context_tokens, context_tokens + 1) / elapsed_s
        steps_per_s = max(busy - prompts, 0) / streams_s if streams_s else 0.0
        fullness = max(
            after.pages.held / max(after.pages.total, 1), after.running / self._max_running
        )
        return _Work(
            prompts,
            steps_per_s * max(streams_s - costs.step_s, 0),
            steps_per_s * costs.step_s * fullness,
            after.running,
            after.waiting,
        )


def _mean_context_tokens(states: list[WorkerState]) -> int:
    """The mean length of the requests that hold pages."""
    held_tokens = sum(state.pages.held * state.page_size for state in states)
    return held_tokens // max(sum(state.running for state in states), 1)
