"""The limits on a connection, against a real server on loopback."""

import asyncio
import contextlib

import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from kvrelay.common.config.settings import LOOPBACK
from kvrelay.common.net import http
from kvrelay.common.net.addresses import listen

TIMEOUT_S = 0.2
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = b"POST /read HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"


async def app(scope, receive, send):
    while scope["path"] == "/read" and (await receive()).get("more_body"):
        pass
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * TIMEOUT_S)
    await PlainTextResponse("done")(scope, receive, send)


def replies_to(first, repeated=b""):
    """Sends `first`, then `repeated` again and again. Returns all that came until the close."""

    async def talk(address):
        reader, writer = await asyncio.open_connection(*address)
        received = b""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(first)
            while not reader.at_eof():
                with contextlib.suppress(TimeoutError):
                    received += await asyncio.wait_for(reader.read(1 << 16), TIMEOUT_S / 10)
                    continue
                writer.write(repeated)
        return received

    async def main():
        config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_keep_alive=75)
        server = http.EmbeddedHttpServer(config)
        with listen(LOOPBACK) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            try:
                return await asyncio.wait_for(talk(listener.getsockname()), 10)
            finally:
                server.should_exit = server.force_exit = True
                await serving

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("first", "repeated", "num_replies"),
    [
        pytest.param(b"", b"", 0, id="silence"),
        pytest.param(GET, b"a: b\r\n", 0, id="endless headers"),
        pytest.param(GET + b"\r\n" + GET, b"a: b\r\n", 1, id="of a second request"),
        pytest.param(GET + b"\r\n", b"\r\n", 1, id="blank lines"),
        pytest.param(GET + b"Content-Length: 99999\r\n\r\n", b"x", 1, id="an unwanted body"),
    ],
)
def test_a_connection_that_brings_no_request_is_closed(monkeypatch, first, repeated, num_replies):
    monkeypatch.setattr(http, "HEADERS_TIMEOUT_S", TIMEOUT_S)
    assert replies_to(first, repeated).count(b"200 OK") == num_replies


def test_a_reply_may_take_longer_than_headers_may(monkeypatch):
    monkeypatch.setattr(http, "HEADERS_TIMEOUT_S", TIMEOUT_S)
    request = GET.replace(b"/", b"/slow", 1) + b"Connection: close\r\n\r\n"
    assert replies_to(request).endswith(b"done")


@pytest.mark.parametrize(
    ("first", "repeated"),
    [
        pytest.param(GET + b"a: " + b"b" * http.MAX_HEADER_BYTES + b"\r\n\r\n", b"", id="whole"),
        pytest.param(GET + b"a: ", b"b" * 30_000, id="endless"),
        pytest.param(CHUNKED + b"0\r\na: ", b"b" * 30_000, id="trailers"),
        pytest.param((GET + b"\r\n") * 100, b"", id="pipelined"),
    ],
)
def test_headers_and_pipelined_requests_past_their_limits_get_a_400(first, repeated):
    assert replies_to(first, repeated).startswith(b"HTTP/1.1 400")


def test_a_body_does_not_count_as_headers():
    chunks = (b"8000\r\n" + b"x" * 0x8000 + b"\r\n") * 40 + b"0\r\n\r\n"
    assert replies_to(CHUNKED + chunks + GET + b"Connection: close\r\n\r\n").count(b"done") == 2
