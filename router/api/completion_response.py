"""The HTTP response to a request for generated text, streamed or whole.

A *job* generates one choice of the request on a worker. A *delta* is the next piece of a choice's
output.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.router.api.errors import error_response, http_status, team_limit_of
from kvrelay.router.api.replies import ReplyFormat
from kvrelay.router.dispatch.choice_runner import ChoiceRunner
from kvrelay.router.dispatch.route import JobPlacement
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.observability.telemetry import CLIENT_LEFT, Telemetry
from kvrelay.router.output.delta import Delta, DeltaAccumulator

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}


class CompletionResponse(Response):
    """A response that runs the request's jobs while it is being sent.

    The response watches the connection, so a client that disconnects cancels the jobs at any stage.
    The HTTP status is sent only once workers have accepted the jobs, so a refusal gets its own
    status even in a streamed request.
    """

    def __init__(
        self,
        runner: ChoiceRunner,
        formatter: ReplyFormat,
        shutting_down: asyncio.Event,
        trace: RequestTrace,
        telemetry: Telemetry,
        rename_field: Callable[[KvrelayError], None],
    ) -> None:
        """`rename_field` makes a worker's refusal name the field as the client's API does."""
        super().__init__()
        self._runner = runner
        self._formatter = formatter
        self._shutting_down = shutting_down
        self._trace = trace
        self._telemetry = telemetry
        self._rename_field = rename_field
        self._extra_headers = {"x-request-id": trace.request_id}
        self._stream_has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = self._formatter.streams
        generating = asyncio.create_task(self._stream(send) if streams else self._collect())
        # The body has been read, so the only message left to receive is the client's disconnect.
        disconnect = asyncio.ensure_future(receive())
        tasks: list[asyncio.Future[Any]] = [generating, disconnect]
        tasks.append(asyncio.create_task(self._shutting_down.wait()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if generating not in done:
            # Wait for the cancellation, so that no chunk is sent after the error below.
            await asyncio.gather(generating, return_exceptions=True)
            if disconnect in done:
                self._record(CLIENT_LEFT)
                return
        try:
            if generating not in done:
                raise UnavailableError("the router is shutting down")
            unsent = generating.result()
            self._record(200)
        except KvrelayError as error:
            self._rename_field(error)
            self._record(http_status(error), team_limit_of(error))
            if not self._stream_has_begun:
                await error_response(error, self._extra_headers)(scope, receive, send)
                return
            unsent = [self._formatter.stream_error(error)]
        await self._finish(send, unsent)

    async def _collect(self) -> list[bytes]:
        """Run the jobs, and return the whole body."""
        unfinished: dict[int, DeltaAccumulator] = defaultdict(DeltaAccumulator)
        finished: dict[int, bytes] = {}

        async def accumulate(index: int, delta: Delta) -> None:
            unfinished[index].add(delta)
            if delta.finish_reason:
                finished[index] = self._formatter.whole_choice(index, unfinished.pop(index).whole())

        await self._runner.run(self._add_worker_headers, accumulate)
        return self._formatter.whole([finished[index] for index in sorted(finished)])

    async def _stream(self, send: Send) -> list[bytes]:
        """Run the jobs and send their chunks. Return the events that are left to send."""
        chunk = self._formatter.chunk

        async def begin(placement: JobPlacement) -> None:
            await self._add_worker_headers(placement)
            await self._send_headers(send, _STREAM_HEADERS)
            self._stream_has_begun = True

        async def send_chunk(index: int, delta: Delta) -> None:
            body = chunk(index, delta)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await self._runner.run(begin, send_chunk)
        return [self._formatter.stream_end()]

    async def _finish(self, send: Send, pieces: list[bytes]) -> None:
        """Send the end of a stream, or all of a reply that is not streamed."""
        if not self._stream_has_begun:
            length = str(sum(map(len, pieces)))
            headers = {"content-type": "application/json", "content-length": length}
            await self._send_headers(send, headers)
        for number, piece in enumerate(pieces, 1):
            await send(
                {"type": "http.response.body", "body": piece, "more_body": number < len(pieces)}
            )

    async def _send_headers(self, send: Send, content_headers: dict[str, str]) -> None:
        headers = {**content_headers, **self._extra_headers}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _add_worker_headers(self, placement: JobPlacement) -> None:
        self._extra_headers["x-kvrelay-decode-worker"] = placement.decode
        if placement.prefill:
            self._extra_headers["x-kvrelay-prefill-worker"] = placement.prefill
        if placement.warning:
            self._extra_headers["x-kvrelay-warning"] = placement.warning

    def _record(self, status: int, team_limit: str = "") -> None:
        team, tokens = self._runner.team.name, self._runner.counted_tokens()
        self._telemetry.record_request(self._trace, team, status, tokens, team_limit)
