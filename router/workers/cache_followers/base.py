"""The `CacheFollower` protocol. A `WorkerHandle` has one follower for each run of its worker.

A KV event announces a change to the worker's prefix cache, and the *index* is the router's copy of
what that cache holds. A *claim* counts a job's load, and its prompt's pages, against a worker.
"""

from collections.abc import Callable
from typing import Protocol

from kvrelay.common.worker_state import WorkerState
from kvrelay.router.routing.event_sequencer import KVEventSequencer
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.running_job import RunningJob


class CacheFollower(Protocol):
    """Writes one index, from a worker's KV events or from what the router has sent the worker."""

    sequencer: KVEventSequencer

    @property
    def source(self) -> str:
        """What the index is built from: "events", or "prompts" that this router has sent."""

    def follow(self, state: WorkerState) -> WorkerState:
        """Take the worker's state after a poll, and return it.

        For another engine's server, add the number of cached pages and its KV events' addresses.
        """

    def note_job(self, job: Job, claim: LoadClaim) -> Callable[[RunningJob], None]:
        """Record that a job is being sent. Call the result when the job is closed.

        While a job runs, routing assumes that the worker has the prompt's pages. The returned
        function ends that assumption, once the KV events about those pages have had time to arrive.
        """

    def note_flush(self) -> None:
        """Record that the worker has flushed its cache."""

    def close(self) -> None: ...
