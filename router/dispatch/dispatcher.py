"""Takes a job through its workers, and through other ones if they fail it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager

from kvrelay.common.errors import (
    HandedBackError,
    InvalidRequestError,
    KVTransferError,
    NeedsPrefillError,
    OverloadedError,
    UnavailableError,
)
from kvrelay.proto.worker_pb2 import Job, Update
from kvrelay.router.dispatch.attempt import Placement, Route, attempt
from kvrelay.router.dispatch.failover import FailoverState, GaveUpError
from kvrelay.router.dispatch.worker_selector import RoutingHints, WorkerSelector
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.routing.prompt import PageHashing
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.router.workers.running_job import JobFailedError

logger = logging.getLogger(__name__)

Events = AsyncGenerator[Placement | Update]


class Dispatcher:
    def __init__(
        self, registry: WorkerRegistry, routing: WorkerSelector, max_requests: int
    ) -> None:
        self.num_requests = 0
        self.totals = Counter(failovers=0, given_up=0, prefill_fallbacks=0)
        self._registry = registry
        self._routing = routing
        self._max_requests = max_requests
        self._trial = asyncio.Lock()

    @contextmanager
    def counted(self, num_choices: int = 1) -> Iterator[None]:
        """Bounds the requests that the router holds, in whatever stage. Each choice is one."""
        if num_choices > self._max_requests:
            raise InvalidRequestError(
                f"{num_choices} choices can never fit in the router, whose "
                f"--max-concurrent-requests is {self._max_requests}. Lower n, or split the batch.",
                "n",
            )
        if self.num_requests + num_choices > self._max_requests:
            raise OverloadedError(
                f"{self.num_requests} requests are in the router (--max-concurrent-requests)"
            )
        self.num_requests += num_choices
        try:
            yield
        finally:
            self.num_requests -= num_choices

    def pagings(self) -> set[PageHashing]:
        return {worker.view.paging for worker in self._registry.workers}

    async def run(
        self, job: Job, journey: RequestTrace, hints: RoutingHints, *, is_accepted: bool = False
    ) -> Events:
        """Yields the first placement that the workers accept, then each token once.

        Closing the generator cancels the job. It appends the tokens to `job.output_ids`.
        If its request `is_accepted` already, it has no placement, and waits for a full worker.
        """
        failover = FailoverState(time.monotonic)
        failover.accepted = is_accepted
        try:
            while not failover.finished:
                async with aclosing(self._try(job, failover, journey, hints)) as events:
                    async for event in events:
                        yield event
        except GaveUpError as error:
            self.totals["given_up"] += 1
            logger.warning("request %s: %s", job.request_id, error)
            raise

    async def _try(
        self, job: Job, failover: FailoverState, journey: RequestTrace, hints: RoutingHints
    ) -> Events:
        async with AsyncExitStack() as trial:
            if failover.is_suspect:
                await trial.enter_async_context(self._trial)
            route, handing_off = await self._routing.route(job, failover, hints), False
            if not (route.prefill or job.generation.HasField("prompt_logprobs")):
                self.totals["prefill_fallbacks"] += self._registry.expects_prefill
            has_token, job.accepted = False, failover.accepted
            try:
                async with aclosing(attempt(job, route, journey)) as events:
                    async for event in events:
                        if isinstance(event, Placement):
                            handing_off = bool(event.prefill)
                            if failover.accepted:
                                continue
                            failover.accepted = True
                        else:
                            if not has_token:
                                has_token = True
                                job.generation.ClearField("prompt_logprobs")
                                if handing_off:
                                    self._registry.pairs.note_handoff(route.pair, succeeded=True)
                                await trial.aclose()
                            job.output_ids.extend(event.token_ids)
                            failover.note_update(event)
                        yield event
            except JobFailedError as failure:
                journey.enter("failover", failure.worker_id)
                await self._recover(job, failover, route, failure)

    async def _recover(
        self, job: Job, failover: FailoverState, route: Route, failure: JobFailedError
    ) -> None:
        """Raises if there is to be no other attempt."""
        scores_prompt = job.generation.HasField("prompt_logprobs")
        if scores_prompt and isinstance(failure.error, NeedsPrefillError):
            failure.error = InvalidRequestError(f"only decode scores a prompt: {failure}", "echo")
        if type(failure.error) in (UnavailableError, HandedBackError):
            # First ask whether the worker is really lost. That decides the blame, and keeps other
            # requests from trying a dead worker, even if this one is given up.
            [worker] = [pick.worker for pick in route.picks if pick.worker.id == failure.worker_id]
            if worker.status == "ready":
                await self._registry.refresh([worker])
        failover.note_failure(failure, route.pair[0], route.cached_tokens)
        if isinstance(failure.error, KVTransferError | UnavailableError):
            self.totals["failovers"] += 1
            logger.warning("trying request %s again: %s", job.request_id, failure)
        if isinstance(failure.error, KVTransferError) and not failure.error.cancelled:
            self._registry.pairs.note_handoff(route.pair, succeeded=False)
