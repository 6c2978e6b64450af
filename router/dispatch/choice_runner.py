"""Runs the jobs of one API request concurrently, and turns their tokens into deltas of text.

A request has `n` *choices* for each prompt, and a *job* generates one choice on a worker. A *delta*
is the next piece of a choice's output.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import aclosing

from kvrelay.router.dispatch.attempt import JobEvents
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.dispatch.route import JobPlacement, OnAccepted, RoutingHints
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.output.delta import Delta, OnDelta, Usage
from kvrelay.router.request.parsed import Choice, ParsedRequest, PromptChoices
from kvrelay.router.teams.admission import Admission
from kvrelay.router.workers.model_pin import ModelPin

# The most jobs that one request starts in one iteration of the event loop. Routing a job and
# opening its gRPC call blocks the loop for about 0.4 ms, in which no client gets a token.
MAX_STARTS_PER_TURN = 16


class ChoiceRunner:
    """Runs every choice of one request, whichever API the request came through.

    A prompt's first choice starts alone. The others start at its first token, when the prompt's
    pages are in its decode worker's cache. So the prompt is computed, moved and stored once.
    """

    def __init__(
        self,
        request: ParsedRequest,
        admission: Admission,
        dispatcher: Dispatcher,
        telemetry: Telemetry,
        trace: RequestTrace,
        preferred_workers: Collection[str],
    ) -> None:
        """`trace` records the stages of the request's first choice only."""
        self.usage = Usage(sum(len(each.choices[0].job.prompt_ids) for each in request.prompts))
        self.team = request.team
        self._request = request
        self._admission = admission
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        self._trace = trace
        self._preferred_workers = preferred_workers
        self._pin = ModelPin()  # Keeps all the choices on workers that serve the same model.
        self._tasks = asyncio.TaskGroup()
        # The workers that accepted each prompt's first choice, by the choice's index.
        self._placements: dict[int, JobPlacement] = {}
        self._all_accepted = asyncio.Event()
        self._starts = asyncio.Semaphore(MAX_STARTS_PER_TURN)
        self._has_token = False
        self._failed = False
        self._charge_tokens: Callable[[int], None]  # To the team. `run` sets it.
        # Workers schedule the jobs with one group id as one request, for fairness. The id is
        # random, because clients choose the request's id and may reuse it.
        job_group = secrets.randbits(63) + 1
        for prompt in request.prompts:
            for choice in prompt.choices:
                choice.job.group = job_group
        trace.priority = request.prompts[0].choices[0].job.priority

    async def run(self, on_accepted: OnAccepted, on_delta: OnDelta) -> None:
        """Run until every choice has finished. A failure cancels the other choices and is raised.

        `on_accepted` is called once, when workers have accepted every prompt, before any delta.
        """
        admission, prompt_tokens = self._admission, self.usage.prompt_tokens
        with admission.reserve(self.team, self._request.num_choices):
            self._charge_tokens = admission.charge_prompts(self.team, prompt_tokens)
            try:
                async with self._tasks:
                    for prompt in self._request.prompts:
                        self._tasks.create_task(
                            self._run_first_choice(prompt, on_accepted, on_delta)
                        )
            except ExceptionGroup as failures:
                self._failed = True
                raise failures.exceptions[0] from None
            finally:
                if not self.counted_tokens():
                    self._charge_tokens(-prompt_tokens)

    def counted_tokens(self) -> dict[str, int]:
        """The tokens that count as the team's usage, however the request ended.

        None count if no worker accepted the request, or if it failed before any token could be
        delivered. No token is delivered until workers have accepted all of a request's prompts.
        """
        could_deliver = self._has_token and self._all_accepted.is_set()
        if not self._placements or (self._failed and not could_deliver):
            return {}
        usage, output = self.usage, self.usage.completion_tokens
        return {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens, "output": output}

    async def _wait_for_turn(self) -> None:
        """Spread the starts of a large request's jobs over many iterations of the event loop."""
        if self._request.num_choices > MAX_STARTS_PER_TURN:
            async with self._starts:
                await asyncio.sleep(0)

    async def _run_first_choice(
        self, prompt: PromptChoices, on_accepted: OnAccepted, on_delta: OnDelta
    ) -> None:
        """Run a prompt's first choice, and start the other choices at its first token."""
        await self._wait_for_turn()
        choice, *others = prompt.choices
        trace = RequestTrace() if choice.index else self._trace
        hints = RoutingHints(prompt.hashed, self._preferred_workers, pin=self._pin)
        async with aclosing(self._dispatcher.run(choice.job, trace, hints)) as events:
            placement = await anext(events)
            assert isinstance(placement, JobPlacement)
            self._placements[choice.index] = placement
            if len(self._placements) == len(self._request.prompts):
                await on_accepted(self._placements[0])
                self._all_accepted.set()
            first = await anext(events)
            assert not isinstance(first, JobPlacement)
            if not self._has_token:
                self._has_token = True
                self._trace.ttft_s = time.monotonic() - self._trace.start_s
                self._telemetry.first_token.labels(self.team.name).observe(self._trace.ttft_s)
            self.usage.cached_tokens += first.cached_tokens
            await self._all_accepted.wait()
            echo = None
            if prompt.echo:
                echo = await asyncio.to_thread(prompt.echo.delta, first.prompt_logprobs)
            hints = RoutingHints(prompt.hashed, self._preferred_workers, trace.workers, self._pin)
            for other in others:
                self._tasks.create_task(self._run_later_choice(other, hints, echo, on_delta))
            if echo:
                await on_delta(choice.index, echo)
            delta = choice.output.add(first)
            cached_tokens = first.cached_tokens
            del first  # Free the prompt's logprobs, which are large for a long prompt.
            await self._relay(choice, events, delta, on_delta, cached_tokens)

    async def _run_later_choice(
        self, choice: Choice, hints: RoutingHints, echo: Delta | None, on_delta: OnDelta
    ) -> None:
        await self._wait_for_turn()
        if echo:
            await on_delta(choice.index, echo)
        events = self._dispatcher.run(choice.job, RequestTrace(), hints, accepted_before=True)
        async with aclosing(events):
            first = await anext(events)
            assert not isinstance(first, JobPlacement)
            await self._relay(choice, events, choice.output.add(first), on_delta)

    async def _relay(
        self,
        choice: Choice,
        events: JobEvents,
        delta: Delta,
        on_delta: OnDelta,
        cached_tokens: int | None = None,
    ) -> None:
        """Deliver `delta`, then the rest of the choice.

        A token is read only once the previous token is delivered, so a slow client causes
        backpressure instead of a growing buffer here. For a prompt's first choice,
        `cached_tokens` is how many of the prompt's tokens the usage counts as cached so far.
        """
        index, to_delta, trace = choice.index, choice.output.add, self._trace
        observe_gap, last_s = self._telemetry.token_gap.observe, time.monotonic()
        while not delta.finish_reason:
            self._count(delta)
            await on_delta(index, delta)
            update = await anext(events)
            assert not isinstance(update, JobPlacement)
            if cached_tokens == 0 and update.finish_reason:  # vLLM tells only at the end.
                self.usage.cached_tokens += update.cached_tokens
            observe_gap(gap_s := (now_s := time.monotonic()) - last_s)
            trace.longest_gap_s = max(trace.longest_gap_s, gap_s)
            delta, last_s = to_delta(update), now_s
        await events.aclose()  # Cancel the job: a worker knows nothing of stop strings.
        self._count(delta)
        await on_delta(index, delta)

    def _count(self, delta: Delta) -> None:
        self.usage.completion_tokens += len(delta.token_ids)
        self.usage.reasoning_tokens += delta.num_reasoning_tokens
        self._charge_tokens(len(delta.token_ids))
