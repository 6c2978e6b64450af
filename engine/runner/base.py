"""What the engine needs from whatever runs its batches."""

from typing import Protocol

from kvrelay.engine.scheduler.batch import Batch


class ModelRunner(Protocol):
    def launch(self, batch: Batch) -> None:
        """Starts to write the batch's KV into its pages.

        In the overlapped loop one earlier batch may be uncollected. An entry may then start at the
        token which that batch is still sampling, and which its request does not hold yet.
        """

    def collect(self) -> list[int] | None:
        """A token for each sampling entry of the oldest batch, or None until its stages end."""
