"""Sends one request's answer, streamed or whole."""

import asyncio
from collections import defaultdict
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.router.api.replies import ReplyFormatter, error_body, error_response, event, status_of
from kvrelay.router.dispatch.attempt import Placement
from kvrelay.router.dispatch.choice_runner import ChoiceRunner
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.observability.telemetry import CLIENT_LEFT, Telemetry
from kvrelay.router.output.choice_output import Delta, DeltaAccumulator

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}


class CompletionResponse(Response):
    """Runs the jobs while it sends, so that a client that leaves cancels them at any stage."""

    def __init__(
        self,
        choices: ChoiceRunner,
        reply: ReplyFormatter,
        closing: asyncio.Event,
        journey: RequestTrace,
        telemetry: Telemetry,
    ) -> None:
        super().__init__()
        self._choices = choices
        self._reply = reply
        self._closing = closing
        self._journey = journey
        self._telemetry = telemetry
        self._extra_headers = {"x-request-id": journey.request_id}
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = self._reply.style.streams
        answering = asyncio.create_task(self._stream(send) if streams else self._collect())
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        tasks: list[asyncio.Future[Any]] = [answering, leaving]
        tasks.append(asyncio.create_task(self._closing.wait()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if answering not in done:
            await asyncio.gather(answering, return_exceptions=True)  # It must send no more.
            if leaving in done:
                self._record(CLIENT_LEFT)
                return
        try:
            if answering not in done:
                raise UnavailableError("the router is shutting down")
            rest = answering.result()
            self._record(200)
        except KvrelayError as error:
            self._record(status_of(error))
            if not self._streaming:
                await error_response(error, self._extra_headers)(scope, receive, send)
                return
            rest = [event(error_body(error))]
        if self._streaming:
            rest = [b"".join([*rest, b"data: [DONE]\n\n"])]
        else:
            length = str(sum(map(len, rest)))
            await self._start(send, {"content-type": "application/json", "content-length": length})
        for number, piece in enumerate(rest, 1):
            await send(
                {"type": "http.response.body", "body": piece, "more_body": number < len(rest)}
            )

    async def _start(self, send: Send, content_headers: dict[str, str]) -> None:
        headers = {**content_headers, **self._extra_headers}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    def _record(self, status: int) -> None:
        usage = self._choices.usage
        made = usage.completion_tokens
        tokens = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens, "output": made}
        self._telemetry.finish(self._journey, status, tokens if made or status == 200 else {})

    async def _name_workers(self, placement: Placement) -> None:
        self._extra_headers["x-kvrelay-decode-worker"] = placement.decode
        if placement.prefill:
            self._extra_headers["x-kvrelay-prefill-worker"] = placement.prefill
        if placement.warning:
            self._extra_headers["x-kvrelay-warning"] = placement.warning

    async def _collect(self) -> list[bytes]:
        """Returns the whole body."""
        running: dict[int, DeltaAccumulator] = defaultdict(DeltaAccumulator)
        finished: dict[int, bytes] = {}

        async def keep(index: int, delta: Delta) -> None:
            running[index].add(delta)
            if delta.finish_reason:
                finished[index] = self._reply.whole_choice(index, running.pop(index).whole())

        await self._choices.run(self._name_workers, keep)
        return self._reply.whole([finished[index] for index in sorted(finished)])

    async def _stream(self, send: Send) -> list[bytes]:
        """Returns what is left to send."""
        chunk = self._reply.chunk

        async def begin(placement: Placement) -> None:
            await self._name_workers(placement)
            await self._start(send, _STREAM_HEADERS)
            self._streaming = True

        async def deliver(index: int, delta: Delta) -> None:
            body = chunk(index, delta)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await self._choices.run(begin, deliver)
        return [self._reply.usage_chunk()] if self._reply.style.usage_at_end else []
