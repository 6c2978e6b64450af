"""Errors as HTTP statuses and as OpenAI's error bodies."""

from typing import Any

from fastapi.responses import JSONResponse

from kvrelay.common.errors import InvalidRequestError, KvrelayError, NotFoundError, OverloadedError
from kvrelay.router.dispatch.failover import WorkerKillerError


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


def error_body(error: KvrelayError) -> dict[str, Any]:
    status = http_status(error)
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
    status = http_status(error)
    retry = {"retry-after": "1"} if status in (429, 503) else {}
    if isinstance(error, WorkerKillerError):
        retry = {"x-should-retry": "false"}  # Otherwise OpenAI's clients retry a 503 twice.
    return JSONResponse(error_body(error), status, {**(headers or {}), **retry})
