"""Times a scheduler's steps, so that the `Pacer` can learn what steps cost."""

from collections import deque
from collections.abc import Callable

from kvrelay.common.step_costs import num_pairs
from kvrelay.engine.scheduler.batch import Batch
from kvrelay.engine.scheduler.policy.cost_estimator import StepSize
from kvrelay.engine.scheduler.policy.pacer import Pacer


class StepTimer:
    """Measures each step from the end of the step before it, as a stream would see it.

    The measured time includes the worker's other work between two steps, and counts nothing twice
    under --overlap-schedule. The first step after an idle period is measured from its own launch.
    With pipeline parallelism some stages may be idle, so a step's time is instead the time from its
    launch to its completion, divided by the number of stages.
    """

    def __init__(self, pacer: Pacer, clock: Callable[[], float]) -> None:
        self._pacer = pacer
        self._clock = clock
        self._launches_s = deque[float]()  # Launch times of the steps in flight, oldest first.
        self._last_end_s: float | None = None  # None if the worker was idle after its last step.

    def note_launch(self) -> None:
        self._launches_s.append(self._clock())

    def note_no_step(self) -> None:
        """Records that there is nothing to launch. With no step in flight, the worker is idle."""
        if not self._launches_s:
            self._last_end_s = None

    def note_completion(self, batch: Batch) -> None:
        launch_s, end_s = self._launches_s.popleft(), self._clock()
        num_stages = self._pacer.num_stages
        start_s = launch_s if self._last_end_s is None or num_stages > 1 else self._last_end_s
        self._last_end_s = end_s
        self._pacer.record(_size_of(batch), (end_s - start_s) / num_stages)


def _size_of(batch: Batch) -> StepSize:
    num_streams = context_tokens = prefill_tokens = 0
    pairs = 0.0
    for scheduled in batch:
        start, stop = scheduled.start, scheduled.stop
        if scheduled.samples:  # A stream. Its tokens after the first are draft tokens.
            num_streams, context_tokens, start = num_streams + 1, context_tokens + start, start + 1
        if start < stop:
            prefill_tokens, pairs = prefill_tokens + stop - start, pairs + num_pairs(start, stop)
    return StepSize(num_streams, context_tokens, prefill_tokens, pairs)
