"""The contract between the engine and whatever runs the model."""

from typing import Protocol

from kvrelay.engine.scheduler.outputs import ModelRunnerOutput, SchedulerOutput


class ModelRunner(Protocol):
    """Computes steps in the order in which they are launched.

    Several steps may be in flight: one for each pipeline stage, or two in the *overlapped loop*
    (--overlap-schedule), which launches a step before the previous one has completed.
    `RequestStates` does the bookkeeping that every runner needs.
    """

    def launch(self, scheduled: SchedulerOutput) -> None:
        """Starts a step, which writes its tokens' KV into their pages.

        In the overlapped loop, a request's input may be the token that the step before is still
        sampling. The runner must then feed that token in without the scheduler's help.
        """

    def collect(self) -> ModelRunnerOutput | None:
        """Waits for the oldest step's output. None while a later pipeline stage is running it."""

    def release(self, slots: list[int]) -> None:
        """Forgets the finished requests in `slots`, when there is no next step to name them."""


class DeviceRunner(ModelRunner, Protocol):
    """A `ModelRunner` whose launched steps may write to pages after `launch` has returned."""

    def synchronize(self) -> None:
        """Waits until no launched step can still read or write a page."""
