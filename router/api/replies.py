"""The shapes of OpenAI's replies, errors included."""

import time
from dataclasses import dataclass
from typing import Any

from fastapi.responses import JSONResponse
from msgspec.json import encode

from kvrelay.common.errors import InvalidRequestError, KvrelayError, NotFoundError, OverloadedError
from kvrelay.router.dispatch.failover import WorkerKillerError
from kvrelay.router.output.choice_output import Delta
from kvrelay.router.output.tool_parser import ToolCallDelta
from kvrelay.router.request.parsed import ReplyOptions

Json = dict[str, Any]

_MAX_JOINED_BYTES = 1 << 20


class HttpError(InvalidRequestError):
    """A bad request that has a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def error_body(error: KvrelayError) -> Json:
    status = status_of(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {
            "message": str(error),
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.param if isinstance(error, InvalidRequestError) else None,
            "code": error.code if isinstance(error, HttpError) else None,
        }
    }


def error_response(error: KvrelayError, headers: dict[str, str] | None = None) -> JSONResponse:
    status = status_of(error)
    retry = {"retry-after": "1"} if status in (429, 503) else {}
    if isinstance(error, WorkerKillerError):
        retry = {"x-should-retry": "false"}  # OpenAI's clients would send it twice more.
    return JSONResponse(error_body(error), status, {**(headers or {}), **retry})


def status_of(error: KvrelayError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, InvalidRequestError):
        return 404 if isinstance(error, NotFoundError) else 400
    return 429 if isinstance(error, OverloadedError) else 503


@dataclass
class Usage:
    """Of all of a request's choices so far. A prompt counts once, however many it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0

    def describe(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % encode(content)


class ReplyFormatter:
    """Formats one request's answer, whole or in chunks."""

    def __init__(self, request_id: str, model: str, style: ReplyOptions, usage: Usage) -> None:
        self.style = style
        self._usage = usage
        self._has_role: set[int] = set()
        kind = "chat.completion" if style.is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if style.is_chat else 'cmpl'}-{request_id}",
            "object": f"{kind}.chunk" if style.is_chat and style.streams else kind,
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = b'data: %b,"choices":[' % encode(self._head)[:-1]
        self._chunk_tail = b'],"usage":null}\n\n' if style.usage_at_end else b"]}\n\n"

    def whole_choice(self, index: int, delta: Delta) -> bytes:
        return encode(self._choice(index, delta))

    def whole(self, choices: list[bytes]) -> list[bytes]:
        """The body, in pieces if it is large. Joining those would double it and stall the loop."""
        pieces = [b'%b,"choices":[' % encode(self._head)[:-1]]
        for choice in choices:
            pieces += choice, b","
        pieces[-1] = b'],"usage":%b}' % encode(self._usage.describe())
        return pieces if sum(map(len, pieces)) > _MAX_JOINED_BYTES else [b"".join(pieces)]

    def chunk(self, index: int, delta: Delta) -> bytes:
        tail = self._chunk_tail
        if self.style.usage_throughout:
            tail = b'],"usage":%b}\n\n' % encode(self._usage.describe())
        return self._chunk_head + encode(self._choice(index, delta)) + tail

    def usage_chunk(self) -> bytes:
        return event({**self._head, "choices": [], "usage": self._usage.describe()})

    def _choice(self, index: int, delta: Delta) -> Json:
        style = self.style
        logprobs = style.logprobs.join(delta.logprobs) if style.logprobs else None
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if style.is_chat:
            choice["delta" if style.streams else "message"] = self._message(index, delta)
        else:
            choice["text"] = delta.text
        if style.with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _message(self, index: int, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if index not in self._has_role:
            self._has_role.add(index)
            message = {"role": "assistant", **message}
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = list(map(self._call, delta.calls))
        return message

    def _call(self, call: ToolCallDelta) -> Json:
        described: Json = {"index": call.index} if self.style.streams else {}
        if not call.id:
            return {**described, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**described, "id": call.id, "type": "function", "function": function}
