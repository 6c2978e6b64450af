"""Runs a job to its end, with a new attempt on other workers whenever one fails.

A *job* is one choice of an API request. An *attempt* is one try at a job, on one decode worker and
at most one prefill worker, which sends the prompt's KV to the decode worker in a *handoff*.
"""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, aclosing

from kvrelay.common.errors import (
    HandedBackError,
    InvalidRequestError,
    KVTransferError,
    NeedsPrefillError,
    ServerFaultError,
    UnavailableError,
)
from kvrelay.router.dispatch.attempt import JobEvents, run_attempt
from kvrelay.router.dispatch.failover import FailoverState, GaveUpError
from kvrelay.router.dispatch.route import AttemptRoute, JobPlacement, RoutingHints
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.counters import DispatchCounters
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.routing.prompt import PageHashing
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.router.workers.running_job import JobFailedError

logger = logging.getLogger(__name__)


class Dispatcher:
    """Runs all of a router's jobs."""

    def __init__(self, registry: WorkerRegistry, selector: WorkerSelector) -> None:
        self.counters = DispatchCounters()
        self._registry = registry
        self._selector = selector
        # Jobs that are suspected of killing workers take turns: see `DEATHS_BEFORE_ISOLATION`.
        self._isolation = asyncio.Lock()

    def page_hashings(self) -> set[PageHashing]:
        """The distinct page sizes and id formats with which the workers hash a prompt's pages."""
        return {worker.load.hashing for worker in self._registry.workers}

    async def run(
        self, job: Job, trace: RequestTrace, hints: RoutingHints, *, accepted_before: bool = False
    ) -> JobEvents:
        """Yield the workers that first accept the job (its placement), then each token once.

        Tokens are also appended to `job.output_ids`. Closing the generator cancels the job.
        `accepted_before` says that workers have accepted another job of the same request. This job
        then yields no placement, and waits for a full worker instead of being refused.
        """
        failover = FailoverState(time.monotonic)
        failover.accepted_before = accepted_before
        try:
            while not failover.finished:
                async with aclosing(self._attempt_once(job, failover, trace, hints)) as events:
                    async for event in events:
                        yield event
        except GaveUpError as error:
            self.counters.given_up += 1
            logger.warning("request %s: %s", job.request_id, error)
            raise

    async def _attempt_once(
        self, job: Job, failover: FailoverState, trace: RequestTrace, hints: RoutingHints
    ) -> JobEvents:
        """Route the job and make one attempt. A failure that allows a retry is not raised."""
        async with AsyncExitStack() as isolation:
            if failover.is_suspect:
                await isolation.enter_async_context(self._isolation)
            route = await self._selector.route(job, failover, hints)
            if (
                not (route.prefill or route.decode.worker.server_url)
                and job.prompt_logprobs is None
            ):
                self.counters.prefill_fallbacks += self._registry.expects_prefill
            job.accepted_before = failover.accepted_before
            has_token = uses_handoff = False
            try:
                async with aclosing(run_attempt(job, route, trace)) as events:
                    async for event in events:
                        if isinstance(event, JobPlacement):
                            uses_handoff = bool(event.prefill)
                            if failover.accepted_before:
                                continue
                            failover.accepted_before = True
                        else:
                            if not has_token:
                                has_token = True
                                job.prompt_logprobs = None  # A retry must not compute them again.
                                if uses_handoff:
                                    self._registry.pairing.note_handoff(route.pair, succeeded=True)
                                await isolation.aclose()  # Let the next suspected job run.
                            job.output_ids.extend(event.token_ids)
                            failover.note_update(event)
                        yield event
            except JobFailedError as failure:
                trace.enter("failover", failure.worker_id)
                await self._recover(job, failover, route, failure)

    async def _recover(
        self, job: Job, failover: FailoverState, route: AttemptRoute, failure: JobFailedError
    ) -> None:
        """Record a failed attempt. Raises if the job must not be tried again."""
        if job.prompt_logprobs is not None and isinstance(failure.error, NeedsPrefillError):
            failure.error = InvalidRequestError(f"only decode scores a prompt: {failure}", "echo")
        if type(failure.error) in (UnavailableError, HandedBackError, ServerFaultError):
            # Poll the worker first, to learn whether it is really down. The answer decides whether
            # the job is suspected of killing the worker, and keeps other requests off a dead
            # worker even if this request is given up.
            [worker] = [pick.worker for pick in route.picks if pick.worker.id == failure.worker_id]
            if worker.status == "ready":
                await self._registry.refresh([worker])
        failover.note_failure(failure, route.pair[0], route.cached_tokens)
        if isinstance(failure.error, KVTransferError | UnavailableError):
            self.counters.failovers += 1
            logger.warning("trying request %s again: %s", job.request_id, failure)
        if isinstance(failure.error, KVTransferError) and not failure.error.cancelled:
            self._registry.pairing.note_handoff(route.pair, succeeded=False)
