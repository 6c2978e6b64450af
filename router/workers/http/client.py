"""The HTTP connections to one server, with every failure turned into a `KvrelayError`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from kvrelay.common.errors import (
    ContextLengthError,
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
    ServerFaultError,
    UnavailableError,
)
from kvrelay.common.net.addresses import join_address
from kvrelay.router.workers.http.url import ServerUrl

Json = dict[str, Any]
Reply = TypeVar("Reply")

_CALL_TIMEOUT_S = 30  # For every call but a job's stream.
_CONNECT_TIMEOUT_S = 10
_KEEP_ALIVE_S = 3  # All three engines close an idle connection after 5 s, so close it before them.
_MAX_REPLY_BYTES = 16 << 20
_MAX_EVENT_BYTES = 256 << 20  # One event holds all the logprobs of an echoed prompt.
_MAX_MESSAGE_CHARS = 500


class KeyRefusedError(UnavailableError):
    """The server wants an API key, or another than the router has."""


class NoRouteError(UnavailableError):
    """The server lacks a route, or was started without the flag that enables the route."""


class BadReplyError(ServerFaultError):
    """The server's reply is not in its engine's format."""


class ServerClient:
    """Calls one server. It sends only the router's own key, never a header of the router's clients.

    It follows no redirect and uses no proxy, so prompts go only where the operator has said.
    """

    def __init__(self, worker_id: str, url: ServerUrl, read_key: Callable[[], str]) -> None:
        self.worker_id = worker_id
        self._read_key = read_key
        self._tls_name = url.dns_name if url.scheme == "https" and url.dns_name else None
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if url.dns_name:
            headers["host"] = join_address(url.dns_name, url.port)
        self._session = aiohttp.ClientSession(
            str(url),
            # The router's --max-concurrent-requests bounds the number of connections.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        )
        self._key_header: dict[str, str] = {}

    def reload_key(self) -> None:
        key = self._read_key()
        self._key_header = {"authorization": f"Bearer {key}"} if key else {}

    async def call(self, path: str, body: Json | None = None) -> bytes:
        """GET `path`, or POST `body` to it, and return the reply's body."""
        with self._translating_errors():
            timeout = aiohttp.ClientTimeout(_CALL_TIMEOUT_S)
            async with await self._send(path, body, timeout) as response:
                return await _read_body(response)

    async def call_json(self, kind: type[Reply], path: str, body: Json | None = None) -> Reply:
        return self.decode(kind, await self.call(path, body))

    async def open_stream(self, path: str, body: Json) -> aiohttp.ClientResponse:
        """POST `body`, and return the response for `read_event`. The caller must close it."""
        with self._translating_errors():
            return await self._send(path, body, self._session.timeout)

    async def read_event(self, response: aiohttp.ClientResponse) -> bytes | None:
        """The JSON of the next server-sent event, or None at the stream's end."""
        with self._translating_errors():
            while line := await response.content.readline(max_line_length=_MAX_EVENT_BYTES):
                if line.startswith(b"data: {") and line.endswith(b"\n"):
                    return line[6:]
        return None

    def decode(self, kind: type[Reply], data: bytes) -> Reply:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BadReplyError(f"{self.worker_id} sent an unexpected reply: {error}") from None

    def error_from(self, status: object, error: object) -> KvrelayError:
        """The error for an HTTP status, and for the "error" of a reply or of a stream's event."""
        fields = error if isinstance(error, dict) else {"message": error}
        message = f"{self.worker_id}: {fields.get('message')!s:.{_MAX_MESSAGE_CHARS}}"
        if status in (400, 413, 422):
            kind = (
                ContextLengthError if ContextLengthError.WORDS in message else InvalidRequestError
            )
            return kind(message, param if isinstance(param := fields.get("param"), str) else None)
        if status in (401, 403):  # The server's own message could quote the key.
            return KeyRefusedError(f"{self.worker_id} refuses the router's API key")
        if status in (404, 405, 501):
            return NoRouteError(message)
        if status in (429, 503):
            return OverloadedError(message)
        # A proxy in front of a dead server answers 502 or 504.
        return UnavailableError(message) if status in (502, 504) else ServerFaultError(message)

    async def close(self) -> None:
        await self._session.close()

    async def _send(
        self, path: str, body: Json | None, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise UnavailableError(f"{self.worker_id} has gone")
        response = await self._session.request(
            "GET" if body is None else "POST",
            path,
            data=None if body is None else msgspec.json.encode(body),
            headers=self._key_header,
            allow_redirects=False,
            server_hostname=self._tls_name,
            timeout=timeout,
        )
        if response.status == 200:
            return response
        async with response:
            reply = await _read_body(response)
        error: object = f"{path} answered {response.status} {response.reason}"
        with contextlib.suppress(ValueError, AttributeError):
            fields = msgspec.json.decode(reply)
            error = fields.get("error") or (fields if fields.get("message") else error)
        raise self.error_from(response.status, error)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            cause = f"{error!s:.{_MAX_MESSAGE_CHARS}}" or type(error).__name__
            raise UnavailableError(f"the connection to {self.worker_id} failed: {cause}") from None


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for part in response.content.iter_any():
        body += part
        if len(body) > _MAX_REPLY_BYTES:
            raise aiohttp.ClientPayloadError(f"the reply is over {_MAX_REPLY_BYTES >> 20} MiB")
    return bytes(body)
