"""The inputs and the results of picking workers for a job, which is one choice of a request.

An *attempt* is one try at a job. A *claim* is the load that the router counts against a worker for
the attempt.
"""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.model_pin import ModelPin


@dataclass(frozen=True)
class RoutingHints:
    """What is known about a job before it is routed."""

    # Used until the job has output. After that, a retry hashes prompt and output together.
    prompt: HashedPrompt
    preferred: Collection[str] = ()  # Ids of the workers that the client has asked for.
    warm: Collection[str] = ()  # Ids of the workers that have just run the same prompt.
    # Keeps all the jobs of one request on workers that serve the same model.
    pin: ModelPin = field(default_factory=ModelPin)


@dataclass(frozen=True)
class ClaimedWorker:
    """A worker that was picked for an attempt, and the load that the attempt puts on it."""

    worker: WorkerHandle
    claim: LoadClaim


@dataclass(frozen=True)
class AttemptRoute:
    """The workers that were picked for one attempt.

    `prefill` goes unused if the decode worker decides to compute the prompt itself.
    """

    prompt: HashedPrompt
    decode: ClaimedWorker
    prefill: ClaimedWorker | None
    prefers_local: bool = False  # The router asks the decode worker to compute the prompt itself.

    @property
    def picks(self) -> list[ClaimedWorker]:
        """The prefill worker, if there is one, and the decode worker."""
        return [pick for pick in (self.prefill, self.decode) if pick]

    @property
    def pair(self) -> tuple[str, str]:
        """The ids of the prefill and the decode worker. Without prefill, decode's id twice."""
        return self.picks[0].worker.id, self.decode.worker.id

    @property
    def cached_tokens(self) -> int:
        """The most prompt tokens that either worker had cached when it was picked."""
        return self.prompt.num_tokens - min(pick.claim.missing_tokens for pick in self.picks)


@dataclass(frozen=True)
class JobPlacement:
    """The ids of the workers that have accepted a job, for the response's headers."""

    decode: str
    prefill: str | None  # None if the decode worker computes the prompt itself.
    warning: str  # The decode worker's warning to its clients, or empty.


OnAccepted = Callable[[JobPlacement], Awaitable[None]]
