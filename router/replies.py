"""The shapes of OpenAI's replies, errors included."""

import time
from typing import Any

from fastapi.responses import JSONResponse

from kvrelay.common.errors import InvalidRequestError, KvrelayError, NotFoundError, OverloadedError
from kvrelay.router.failover import WorkerKillerError
from kvrelay.router.generation import Delta, Output
from kvrelay.router.schemas import ChatBody, CompletionBody

Json = dict[str, Any]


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


class Reply:
    """Formats one request's answer, whole or in chunks."""

    def __init__(self, request_id: str, model: str, body: CompletionBody | ChatBody) -> None:
        self._chat = isinstance(body, ChatBody)
        self._with_token_ids = body.return_token_ids
        self._role_sent = False
        kind = "chat.completion" if self._chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}",
            "object": f"{kind}.chunk" if self._chat and body.stream else kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, deltas: list[Delta], output: Output) -> Json:
        joined = Delta(
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.token_ids],
            deltas[-1].finish_reason,
        )
        return {**self.usage_chunk(output), "choices": [self._choice(joined, "message")]}

    def chunk(self, delta: Delta) -> Json:
        return {**self._head, "choices": [self._choice(delta, "delta")]}

    def usage_chunk(self, output: Output) -> Json:
        usage = {
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": output.completion_tokens,
            "total_tokens": output.prompt_tokens + output.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": output.cached_tokens},
        }
        return {**self._head, "choices": [], "usage": usage}

    def _choice(self, delta: Delta, chat_key: str) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._chat:
            role = {} if self._role_sent else {"role": "assistant"}
            choice[chat_key], self._role_sent = {**role, "content": delta.text}, True
        else:
            choice["text"] = delta.text
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice
