"""Errors as HTTP statuses, and as the error bodies of OpenAI's and Anthropic's APIs."""

from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvrelay.common.errors import InvalidRequestError, KvrelayError, NotFoundError, OverloadedError
from kvrelay.router.dispatch.failover import WorkerKillerError
from kvrelay.router.teams.admission import TeamLimitError

_ANTHROPIC_PREFIX = "/v1/messages/"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}


class HttpError(InvalidRequestError):
    """A bad request that has its own status, and perhaps one of OpenAI's error codes."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def http_status(error: KvrelayError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, InvalidRequestError):
        return 404 if isinstance(error, NotFoundError) else 400
    return 429 if isinstance(error, OverloadedError) else 503


def team_limit_of(error: KvrelayError) -> str:
    """The team's own limit that caused `error`, or "" if the error has another cause."""
    return error.limit if isinstance(error, TeamLimitError) else ""


def error_body(error: KvrelayError) -> dict[str, Any]:
    status = http_status(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "rate_limit_exceeded" if isinstance(error, TeamLimitError) else None
    return {
        "error": {
            "message": str(error),
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.param if isinstance(error, InvalidRequestError) else None,
            "code": error.code if isinstance(error, InvalidRequestError) else code,
        }
    }


def anthropic_error_body(error: KvrelayError, request_id: str | None) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, InvalidRequestError) and error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # At these words, agents shorten their history.
    kind = _ANTHROPIC_TYPES.get(http_status(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id}


class _ErrorResponse(Response):
    """An error, in the format of the API whose route the request named."""

    def __init__(self, error: KvrelayError, headers: dict[str, str]) -> None:
        super().__init__()
        self._error = error
        self._extra_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, headers = self._error, self._extra_headers
        if f"{scope['path']}/".startswith(_ANTHROPIC_PREFIX):
            body = anthropic_error_body(error, headers.get("x-request-id"))
        else:
            body = error_body(error)
        await JSONResponse(body, http_status(error), headers)(scope, receive, send)


def error_response(error: KvrelayError, headers: dict[str, str] | None = None) -> Response:
    status = http_status(error)
    retry = {"retry-after": "1"} if status in (429, 503) else {}
    if isinstance(error, TeamLimitError):
        retry = {"retry-after": str(error.retry_after_s)}
    elif isinstance(error, WorkerKillerError):
        retry = {"x-should-retry": "false"}  # Otherwise OpenAI's clients retry a 503 twice.
    return _ErrorResponse(error, {**(headers or {}), **retry})
