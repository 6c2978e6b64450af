"""The contract between the engine and whatever runs the model."""

from typing import Protocol

from kvrelay.engine.scheduler.outputs import ModelRunnerOutput, SchedulerOutput


class ModelRunner(Protocol):
    """Computes steps in the order in which they are launched.

    Several steps may be in flight: two in the overlapped loop, or one for each pipeline stage.
    `RequestStates` does the bookkeeping that every runner needs.
    """

    def launch(self, scheduled: SchedulerOutput) -> None:
        """Starts a step, which writes its tokens' KV into their pages.

        In the overlapped loop, a request's input may be the token that the step before is still
        sampling. The runner must then pass that token on itself.
        """

    def collect(self) -> ModelRunnerOutput | None:
        """Waits for the oldest step, or returns None while a later pipeline stage still has it."""

    def release(self, slots: list[int]) -> None:
        """Forgets the finished requests in `slots`, when there is no next step to name them."""
