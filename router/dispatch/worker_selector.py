"""Picks the workers of an attempt, and waits if there are none."""

from collections.abc import Collection
from dataclasses import dataclass, field
from random import Random

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.errors import KvrelayError, OverloadedError, UnavailableError
from kvrelay.proto.worker_pb2 import Job
from kvrelay.router.dispatch.attempt import ClaimedWorker, Route
from kvrelay.router.dispatch.failover import FailoverState, GaveUpError
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.policies import POLICIES
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.model_pin import ModelPin, ServedModel, difference
from kvrelay.router.workers.registry import WorkerRegistry

_ASK_AGAIN_S = 0.25


@dataclass(frozen=True)
class RoutingHints:
    """What is known of a job before it is routed."""

    prompt: HashedPrompt  # As it is until the job has output.
    preferred: Collection[str] = ()  # Workers that the client has asked for.
    warm: Collection[str] = ()  # Workers that have just run the same prompt.
    pin: ModelPin = field(default_factory=ModelPin)  # The jobs of one request share theirs.


class WorkerSelector:
    def __init__(self, registry: WorkerRegistry, settings: RouterSettings) -> None:
        self._registry = registry
        self._policy = POLICIES[settings.policy]
        self._timeout_s = settings.failover_timeout_s
        self._rng = Random()

    async def route(self, job: Job, failover: FailoverState, hints: RoutingHints) -> Route:
        """The workers are claimed as they are picked, so the very next request sees the load."""
        pairs, pin = self._registry.pairs, hints.pin
        pin.release_if_unstarted(job)
        while not (
            decodes := [w for w in pairs.decodes_for(pin.model) if w.id not in failover.refusals]
        ):
            await self._wait_for_decode(failover, pin.model)
        prompt, scores_prompt = hints.prompt, job.generation.HasField("prompt_logprobs")
        if job.output_ids:
            prompt = HashedPrompt.of([*job.prompt_ids, *job.output_ids], job.cache_salt)
        elif scores_prompt:  # Decode has to compute all of it, whatever is cached.
            prompt = HashedPrompt(prompt.num_tokens, lambda paging: ())

        def pick(workers: list[WorkerHandle]) -> ClaimedWorker:
            workers = [w for w in workers if w.id not in failover.failed_on] or workers
            # Only a worker that takes faults can be asked for by name, as a drill does.
            named = [w for w in workers if w.id in hints.preferred and w.state.alarm_port]
            warm = [w for w in workers if w.id in hints.warm and prompt.hashes(w.view.paging)]
            worker = self.choose(named or warm or workers, prompt)
            return ClaimedWorker(
                worker, LoadClaim(worker.view, prompt, [each.view for each in workers])
            )

        decode = pick(decodes)
        pin.bind(job, decode.worker)
        feeders = pairs.feeders(decode.worker, or_resting=failover.needs_prefill)
        feeders = feeders if failover.may_hand_off and not scores_prompt else []
        if willing := [worker for worker in feeders if worker.id not in failover.refusals]:
            return Route(prompt, decode, pick(willing))
        if feeders and not failover.accepted:
            decode.claim.withdraw()
            raise _most_hopeful([failover.refusals[worker.id] for worker in feeders])
        return Route(prompt, decode, None)

    def choose(self, workers: list[WorkerHandle], prompt: HashedPrompt) -> WorkerHandle:
        """Claims nothing."""
        by_view = {worker.view: worker for worker in workers}
        return by_view[self._policy(list(by_view), prompt, self._rng)]

    async def _wait_for_decode(self, failover: FailoverState, model: ServedModel | None) -> None:
        """Raises if waiting cannot help, or has lasted until the deadline."""
        registry = self._registry
        try:
            if not (decodes := registry.pairs.decodes_for(model)):
                registry.check_serving()
                assert model is not None
                differs = difference("this request", model, registry.pairs.decodes[0])
                raise UnavailableError(f"no ready decode worker has the same model: {differs}")
        except UnavailableError as error:
            cause: KvrelayError = error
            hopeful = failover.accepted or (registry.has_served and not registry.pairs.mismatch)
        else:
            cause = _most_hopeful([failover.refusals[w.id] for w in decodes])
            hopeful = failover.accepted  # Room may come, or a larger worker may return.
        if not hopeful:
            raise cause
        if isinstance(cause, OverloadedError):
            failover.stalled_since_s = None  # Waiting for a healthy worker is no outage.
        if (left_s := self._timeout_s - failover.note_stall()) <= 0:
            raise GaveUpError(f"gave up after {self._timeout_s:g} s (--failover-timeout): {cause}")
        await registry.wait_for_change(min(left_s, _ASK_AGAIN_S))
        failover.refusals.clear()


def _most_hopeful(refusals: list[KvrelayError]) -> KvrelayError:
    """A request that one worker could run once it has room is not an invalid one."""
    return next((error for error in refusals if isinstance(error, OverloadedError)), refusals[0])
