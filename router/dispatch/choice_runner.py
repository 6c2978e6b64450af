"""Runs the jobs of one request side by side."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing

from kvrelay.router.api.replies import Usage
from kvrelay.router.dispatch.attempt import Placement
from kvrelay.router.dispatch.dispatcher import Dispatcher, Events
from kvrelay.router.dispatch.worker_selector import RoutingHints
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.output.choice_output import Delta
from kvrelay.router.request.parsed import Choice, ParsedRequest, PromptChoices
from kvrelay.router.workers.model_pin import ModelPin

Deliver = Callable[[int, Delta], Awaitable[None]]
Begin = Callable[[Placement], Awaitable[None]]

# Routing a job and opening its gRPC call takes about 0.4 ms, in which no stream gets a token.
MAX_STARTS_PER_TURN = 16


class ChoiceRunner:
    """A prompt's first choice leads. The others start at its first token, when the prompt's
    pages are in its decode worker's cache: so those are computed, moved and held once.
    """

    def __init__(
        self,
        order: ParsedRequest,
        dispatcher: Dispatcher,
        telemetry: Telemetry,
        journey: RequestTrace,
        preferred: Collection[str],
    ) -> None:
        """`journey` follows the request's first choice."""
        self.usage = Usage(sum(len(group.choices[0].job.prompt_ids) for group in order.groups))
        self._order = order
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        self._journey = journey
        self._preferred = preferred
        self._pin = ModelPin()
        self._tasks = asyncio.TaskGroup()
        self._placements: dict[int, Placement] = {}
        self._begun = asyncio.Event()
        self._starts = asyncio.Semaphore(MAX_STARTS_PER_TURN)
        self._has_token = False
        # Not the request's id, which clients choose and may repeat.
        job_group = secrets.randbits(63) + 1
        for group in order.groups:
            for choice in group.choices:
                choice.job.group = job_group

    async def run(self, begin: Begin, deliver: Deliver) -> None:
        """`begin` is called once workers have accepted every prompt, and before any `deliver`.

        One choice's failure cancels the others, and is raised.
        """
        with self._dispatcher.counted(self._order.num_choices):
            try:
                async with self._tasks:
                    for group in self._order.groups:
                        self._tasks.create_task(self._lead(group, begin, deliver))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _wait_for_turn(self) -> None:
        """Spreads the starts of a large request's jobs over many turns of the event loop."""
        if self._order.num_choices > MAX_STARTS_PER_TURN:
            async with self._starts:
                await asyncio.sleep(0)

    async def _lead(self, group: PromptChoices, begin: Begin, deliver: Deliver) -> None:
        await self._wait_for_turn()
        choice, *followers = group.choices
        journey = RequestTrace() if choice.index else self._journey
        hints = RoutingHints(group.prompt, self._preferred, pin=self._pin)
        async with aclosing(self._dispatcher.run(choice.job, journey, hints)) as events:
            placement = await anext(events)
            assert isinstance(placement, Placement)
            self._placements[choice.index] = placement
            if len(self._placements) == len(self._order.groups):
                await begin(self._placements[0])
                self._begun.set()
            first = await anext(events)
            assert not isinstance(first, Placement)
            if not self._has_token:
                self._has_token = True
                self._telemetry.first_token.observe(time.monotonic() - self._journey.start_s)
            self.usage.cached_tokens += first.cached_tokens
            await self._begun.wait()
            echo = None
            if group.echo:
                echo = await asyncio.to_thread(group.echo.delta, first.prompt_scores)
            hints = RoutingHints(group.prompt, self._preferred, journey.workers, self._pin)
            for follower in followers:
                self._tasks.create_task(self._follow(follower, hints, echo, deliver))
            if echo:
                await deliver(choice.index, echo)
            delta = choice.output.add(first)
            del first  # A long prompt's scores are large.
            await self._relay(choice, events, delta, deliver)

    async def _follow(
        self, choice: Choice, hints: RoutingHints, echo: Delta | None, deliver: Deliver
    ) -> None:
        await self._wait_for_turn()
        if echo:
            await deliver(choice.index, echo)
        events = self._dispatcher.run(choice.job, RequestTrace(), hints, is_accepted=True)
        async with aclosing(events):
            first = await anext(events)
            assert not isinstance(first, Placement)
            await self._relay(choice, events, choice.output.add(first), deliver)

    async def _relay(self, choice: Choice, events: Events, delta: Delta, deliver: Deliver) -> None:
        """Reads no token before the last is delivered, so a slow reader queues nothing here."""
        index, add, usage = choice.index, choice.output.add, self.usage
        note_gap, last_s = self._telemetry.token_gap.observe, time.monotonic()
        while not delta.finish_reason:
            usage.completion_tokens += len(delta.token_ids)
            await deliver(index, delta)
            update = await anext(events)
            assert not isinstance(update, Placement)
            note_gap((now_s := time.monotonic()) - last_s)
            delta, last_s = add(update), now_s
        await events.aclose()  # After a stop string the worker would go on.
        usage.completion_tokens += len(delta.token_ids)
        await deliver(index, delta)
