"""Picks the workers for an attempt, and waits while no decode worker can take the job.

A *job* is one choice of an API request, and an *attempt* is one try at it. To *claim* a worker is
to count the job in the worker's load. A request's *pin* records the model of its first decode
worker, and keeps the request on workers with that model.
"""

import time
from random import Random

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.errors import KvrelayError, OverloadedError, UnavailableError
from kvrelay.router.dispatch.failover import FailoverState, GaveUpError
from kvrelay.router.dispatch.route import AttemptRoute, ClaimedWorker, RoutingHints
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.policies import POLICIES
from kvrelay.router.routing.prefill_choice import prefers_local_prefill
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.model_pin import ServedModel, describe_difference, served_model
from kvrelay.router.workers.registry import WorkerRegistry

_RETRY_REFUSED_AFTER_S = 0.25


class WorkerSelector:
    """Narrows the workers to those that may take a job, then lets the routing policy choose."""

    def __init__(self, registry: WorkerRegistry, settings: RouterSettings) -> None:
        self._registry = registry
        self._policy = POLICIES[settings.policy]
        self._failover_timeout_s = settings.failover_timeout_s
        self._rng = Random()

    async def route(self, job: Job, failover: FailoverState, hints: RoutingHints) -> AttemptRoute:
        """Pick a decode worker, and a prefill worker if one can serve it.

        Each worker is claimed as it is picked, so the very next request sees the load.
        """
        pairing, pin = self._registry.pairing, hints.pin
        pin.release_if_unstarted(job)
        while not (
            decodes := [w for w in pairing.decodes_for(pin.model) if w.id not in failover.refusals]
        ):
            await self._wait_for_decode(failover, pin.model)
        prompt, needs_prompt_logprobs = hints.prompt, job.prompt_logprobs is not None
        if job.output_ids:
            prompt = HashedPrompt.of([*job.prompt_ids, *job.output_ids], job.cache_salt)
        elif needs_prompt_logprobs:  # Decode must compute the whole prompt, whatever is cached.
            prompt = HashedPrompt(prompt.num_tokens, lambda hashing: ())

        def pick(workers: list[WorkerHandle]) -> tuple[WorkerHandle, list[WorkerLoad]]:
            """One of `workers`, and the loads of the candidates that it was picked from."""
            workers = [w for w in workers if w.id not in failover.failed_on] or workers
            # Asking for a worker by name is for tests, so it needs --enable-fault-injection.
            named = [w for w in workers if w.id in hints.preferred and w.state.accepts_faults]
            warm = [w for w in workers if w.id in hints.warm and prompt.hashes(w.load.hashing)]
            return self.choose(named or warm or workers, prompt), [w.load for w in workers]

        def claim(worker: WorkerHandle, candidates: list[WorkerLoad]) -> ClaimedWorker:
            return ClaimedWorker(worker, LoadClaim(worker.load, prompt, candidates))

        decode, decode_loads = pick(decodes)
        pin.bind(job, decode.state)
        prefills = []
        if failover.may_hand_off and not needs_prompt_logprobs:
            prefills = pairing.prefills_for(decode, must_pair=failover.needs_prefill)
        if not (willing := [worker for worker in prefills if worker.id not in failover.refusals]):
            if prefills and not failover.accepted_before:  # All have refused a new request.
                raise _refusal_to_report([failover.refusals[worker.id] for worker in prefills])
            return AttemptRoute(prompt, claim(decode, decode_loads), None)
        prefill, prefill_loads = pick(willing)
        is_local = (
            not failover.needs_prefill
            and not (prefill.id in hints.preferred and prefill.state.accepts_faults)
            and self.prefers_local(decode, prefill, prompt, job.priority)
        )
        claims = claim(decode, decode_loads), claim(prefill, prefill_loads)
        return AttemptRoute(prompt, *claims, prefers_local=is_local)

    def prefers_local(
        self, decode: WorkerHandle, prefill: WorkerHandle, prompt: HashedPrompt, priority: int = 0
    ) -> bool:
        """Whether to ask `decode` to compute a prompt that `prefill` could compute."""
        # A HiSparse worker's device pool is sized for streams, and has little room for prompts.
        return not decode.state.hisparse and prefers_local_prefill(
            decode.load, prefill.load, prompt, priority, time.monotonic()
        )

    def choose(self, workers: list[WorkerHandle], prompt: HashedPrompt) -> WorkerHandle:
        """The policy's choice among workers of one role. This claims no load."""
        by_load = {worker.load: worker for worker in workers}
        return by_load[self._policy(list(by_load), prompt, self._rng)]

    async def _wait_for_decode(self, failover: FailoverState, model: ServedModel | None) -> None:
        """Wait a moment for a decode worker. Raises if waiting cannot help or has timed out."""
        registry = self._registry
        if decodes := registry.pairing.decodes_for(model):  # All of them have refused the job.
            cause = _refusal_to_report([failover.refusals[worker.id] for worker in decodes])
            # A queue may shrink, or a larger worker may return.
            should_wait = failover.accepted_before
        else:
            cause = self._why_no_decode(model)
            is_outage = registry.has_served and not registry.pairing.mismatch
            should_wait = failover.accepted_before or is_outage
        if not should_wait:
            raise cause
        if isinstance(cause, OverloadedError):
            failover.stalled_since_s = None  # Waiting for a busy, healthy worker has no timeout.
        timeout_s = self._failover_timeout_s
        if (left_s := timeout_s - failover.note_stall()) <= 0:
            raise GaveUpError(f"gave up after {timeout_s:g} s (--failover-timeout): {cause}")
        await registry.wait_for_change(min(left_s, _RETRY_REFUSED_AFTER_S))
        failover.refusals.clear()

    def _why_no_decode(self, model: ServedModel | None) -> UnavailableError:
        try:
            self._registry.check_serving()
        except UnavailableError as error:
            return error
        assert model is not None  # Some decode worker is ready, so the request's pin excludes it.
        other = self._registry.pairing.decodes[0]
        difference = describe_difference("this request", model, other.id, served_model(other.state))
        return UnavailableError(f"no ready decode worker has the same model: {difference}")


def _refusal_to_report(refusals: list[KvrelayError]) -> KvrelayError:
    """Pick the refusal to show the client.

    Prefer an `OverloadedError`: if some worker could run the request later, the request is valid.
    """
    return next((error for error in refusals if isinstance(error, OverloadedError)), refusals[0])
