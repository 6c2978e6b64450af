"""Serves one completion or chat request, from its first byte to its last."""

import asyncio
import json
import re
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.common.model_config import ModelSource
from kvrelay.proto.worker_pb2 import Update
from kvrelay.router.attempt import Placement
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.generation import Delta, JobMaker, Output
from kvrelay.router.journey import Journey
from kvrelay.router.replies import HttpError, Json, Reply, error_body, error_response, status_of
from kvrelay.router.schemas import ChatBody, CompletionBody
from kvrelay.router.telemetry import CLIENT_LEFT, Telemetry
from kvrelay.router.tokenizer import Tokenizer

MAX_BODY_BYTES = 16 << 20
_BODY_TIMEOUT_S = 60
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Completions:
    def __init__(
        self, name: str, source: ModelSource, dispatcher: Dispatcher, telemetry: Telemetry
    ) -> None:
        self.name = name
        self.closing = asyncio.Event()  # Ends the requests in hand with an error.
        self._tokenizer = Tokenizer(source.folder)
        self.jobs = JobMaker(source, self._tokenizer)
        self._dispatcher = dispatcher
        self._telemetry = telemetry

    def check_model(self, name: str) -> None:
        if name != self.name:
            message = f"the model {name!r} does not exist. This cluster serves {self.name!r}."
            raise HttpError(404, message, "model_not_found")

    async def handle(self, request: Request, kind: type[CompletionBody | ChatBody]) -> Response:
        given = request.headers.get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        headers = {"x-request-id": request_id}
        journey = Journey(request_id, request.headers.get("traceparent", ""))
        try:
            with self._dispatcher.counted():
                body = kind.parse(await read_body(request))
                self.check_model(body.model or self.name)
                job = await self.jobs.make(request_id, body)
        except KvrelayError as error:
            self._telemetry.finish(journey, status_of(error), {})
            return error_response(error, headers)
        output, reply = Output(self._tokenizer, job, body), Reply(request_id, self.name, body)
        preferred = request.headers.get("x-kvrelay-prefer", "").split(",")
        events = self._dispatcher.run(job, journey, preferred)
        return Answer(events, output, reply, body, headers, self.closing, journey, self._telemetry)


async def read_body(request: Request) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise HttpError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "the body did not arrive whole and in time") from None
    return bytes(data)


class Answer(Response):
    """Runs the job while it sends, so that a client that leaves cancels it at any stage."""

    def __init__(
        self,
        events: AsyncGenerator[Placement | Update],
        output: Output,
        reply: Reply,
        body: CompletionBody | ChatBody,
        headers: dict[str, str],
        closing: asyncio.Event,
        journey: Journey,
        telemetry: Telemetry,
    ) -> None:
        super().__init__()
        self._events = events
        self._output = output
        self._reply = reply
        self._request = body
        self._extra_headers = headers
        self._closing = closing
        self._journey = journey
        self._telemetry = telemetry
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(send))
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        tasks: list[asyncio.Future[Any]] = [answering, leaving]
        tasks.append(asyncio.create_task(self._closing.wait()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if leaving in done and answering not in done:
            self._record(CLIENT_LEFT)
            return
        try:
            if answering not in done:
                raise UnavailableError("the router is shutting down")
            response = answering.result()
            self._record(200)
        except KvrelayError as error:
            self._record(status_of(error))
            response = error_response(error, self._extra_headers)
            if self._streaming:
                await _send_event(send, error_body(error))
        if self._streaming:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        elif response:
            await response(scope, receive, send)

    def _record(self, status: int) -> None:
        output = self._output
        tokens = {"prompt": output.prompt_tokens, "cached": output.cached_tokens}
        made = output.completion_tokens
        self._telemetry.finish(self._journey, status, {**tokens, "output": made} if made else {})

    async def _answer(self, send: Send) -> Response | None:
        """Streams the answer, or returns it whole."""
        headers = self._extra_headers
        async with aclosing(self._events):
            placement = await anext(self._events)
            assert isinstance(placement, Placement)
            headers["x-kvrelay-decode-worker"] = placement.decode
            if placement.prefill:
                headers["x-kvrelay-prefill-worker"] = placement.prefill
            if placement.warning:
                headers["x-kvrelay-warning"] = placement.warning
            if self._request.stream:
                await self._stream(send)
                return None
            deltas = [delta async for delta in self._deltas()]
        return JSONResponse(self._reply.whole(deltas, self._output), headers=headers)

    async def _deltas(self) -> AsyncIterator[Delta]:
        waits, last_s = self._telemetry.first_token, self._journey.start_s
        async for update in self._events:
            assert isinstance(update, Update)
            waits.observe((now_s := time.monotonic()) - last_s)
            waits, last_s = self._telemetry.token_gap, now_s
            delta = self._output.add(update)
            if delta.finish_reason:
                await self._events.aclose()  # After a stop string the worker would go on.
            yield delta

    async def _stream(self, send: Send) -> None:
        headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
        raw = [(k.encode(), v.encode()) for k, v in {**headers, **self._extra_headers}.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        self._streaming = True
        async for delta in self._deltas():
            await _send_event(send, self._reply.chunk(delta))
        if (options := self._request.stream_options) and options.include_usage:
            await _send_event(send, self._reply.usage_chunk(self._output))


async def _send_event(send: Send, event: Json) -> None:
    data = b"data: %s\n\n" % json.dumps(event, separators=(",", ":")).encode()
    await send({"type": "http.response.body", "body": data, "more_body": True})
