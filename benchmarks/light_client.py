"""A streaming HTTP client that takes little CPU from the server under test.

It only records when bytes arrive, and parses them after the stream has ended.
"""

import asyncio
import json
import re
import time
from bisect import bisect_left
from itertools import accumulate
from typing import Any
from urllib.parse import urlsplit


class RecordedStream(asyncio.Protocol):
    """One streamed reply: its raw bytes, and the time at which each part arrived."""

    def __init__(self) -> None:
        self.progressed = asyncio.Event()  # Set by each server-sent event, and by the stream's end.
        self.closed = asyncio.Event()
        self.event_times_s: list[float] = []  # When each part with a server-sent event arrived.
        self._transport: asyncio.BaseTransport | None = None
        self._parts: list[bytes] = []
        self._times_s: list[float] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def cancel(self) -> None:
        """Close the connection, which makes the server drop the request."""
        assert self._transport
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._times_s.append(time.perf_counter())
        self._parts.append(data)
        if b"data: " in data:
            self.event_times_s.append(self._times_s[-1])
            self.progressed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.progressed.set()
        self.closed.set()

    def failure(self) -> str:
        """The end of a reply that is an error or was cut short. Empty for a whole reply."""
        reply = b"".join(self._parts)
        if b"data: [DONE]" in reply and b'data: {"error"' not in reply:
            return ""
        return reply[-500:].decode(errors="replace") or "no reply"

    def chunks(self) -> list[tuple[float, Any]]:
        """Each JSON chunk, with the time at which it was complete. Exits if the stream failed."""
        if failure := self.failure():
            raise SystemExit(f"a stream failed: {failure}")
        reply, ends = b"".join(self._parts), list(accumulate(map(len, self._parts)))
        return [
            (self._times_s[bisect_left(ends, event.end())], json.loads(event[1]))
            for event in re.finditer(rb"^data: (\{.*)\n", reply, re.MULTILINE)
        ]


async def open_stream(
    url: str, body: dict[str, Any], path: str = "/v1/completions"
) -> RecordedStream:
    """Send `body` as a streamed request, and return without awaiting the reply."""
    address, data = urlsplit(url), json.dumps({**body, "stream": True}).encode()
    assert address.hostname
    assert address.port
    transport, stream = await asyncio.get_running_loop().create_connection(
        RecordedStream, address.hostname, address.port
    )
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    transport.write(head.encode() + data)
    return stream
