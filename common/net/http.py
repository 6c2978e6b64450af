"""The uvicorn server and the bearer key check that the router and the workers share."""

import asyncio
import contextlib
import hmac
from collections.abc import Iterable, Iterator

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADERS_TIMEOUT_S = 10.0
MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED_REQUESTS = 16


class BoundedHttpProtocol(HttpToolsProtocol):
    """uvicorn's handler of one HTTP connection, with limits that uvicorn lacks.

    It limits the time that headers take to arrive, their size, and the number of pipelined
    requests.
    """

    _headers_timer: asyncio.TimerHandle | None = None
    _header_bytes = 0  # Bytes received since the last complete headers or piece of a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_headers_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_headers_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES >> 10} KiB.")
        # Any byte stops uvicorn's keep-alive timer, even a byte of a body that was already refused.
        # Start our own timer, so that such a connection cannot stay open for ever.
        elif self.cycle is None or self.cycle.response_complete:
            self._start_headers_timer()

    def on_headers_complete(self) -> None:
        """Check the limits. If this raises, uvicorn sends a 400 and closes the connection."""
        if (
            len(self.url) + sum(len(name + value) for name, value in self.headers)
            > MAX_HEADER_BYTES
        ):
            raise ValueError("the headers are too large")
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise ValueError("too many requests are pipelined")
        self._header_bytes = 0
        self._stop_headers_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def _start_headers_timer(self) -> None:
        if self._headers_timer is None:
            self._headers_timer = self.loop.call_later(HEADERS_TIMEOUT_S, self.transport.close)

    def _stop_headers_timer(self) -> None:
        if self._headers_timer:
            self._headers_timer.cancel()
            self._headers_timer = None


class EmbeddedHttpServer(uvicorn.Server):
    """A uvicorn server that uses `BoundedHttpProtocol` and leaves signals to the program."""

    def __init__(self, config: uvicorn.Config) -> None:
        config.http = BoundedHttpProtocol
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers. uvicorn's handlers re-raise the signal, skipping our clean-up."""
        yield


def has_bearer_key(authorization: bytes, keys: Iterable[str | None]) -> bool:
    """Whether an `Authorization` header holds one of `keys`. Compares in constant time."""
    scheme, _, given = authorization.partition(b" ")
    matches = [hmac.compare_digest(given, key.encode()) for key in keys if key]
    return scheme.lower() == b"bearer" and any(matches)
