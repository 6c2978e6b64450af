import contextlib
import socket
import ssl
import threading

import pytest

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import LOOPBACK, WorkerSettings
from kvrelay.common.net.addresses import listen
from kvrelay.engine.memory.pool import HostPool
from kvrelay.transfer import BackendContext
from kvrelay.transfer.backends.tcp import TcpBackend
from kvrelay.transfer.backends.tcp_sockets import tls_context, wrap
from kvrelay.transfer.backends.tcp_streams import (
    HEADER,
    MAGIC,
    PageConnection,
    PageListener,
    ReceiveTarget,
)
from tests.support.programs import wait_for

SECRET = "the cluster's own secret"
LARGE = KVCacheSpec("full", 30, 3, 64, 16, "float16")  # A page is many TLS records.
WHOLE = [(0, LARGE.page_bytes)]


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def tls(request):
    return request.param


@pytest.fixture
def listener(tls):
    listener = PageListener(LOOPBACK, 8, 30, lambda: None, SECRET, tls=tls)
    yield listener
    listener.close()


@pytest.fixture
def sender(listener, tls):
    bare = socket.create_connection((LOOPBACK, listener.port), 30)
    connection = wrap(bare, SECRET, tls=tls, is_server=False)
    with connection.socket:
        connection.handshake(30)
        yield connection.socket


def expect(listener, room):
    pool = HostPool(KVCacheSpec("full", 1, 1, 2, 1, "float16"), 1)
    listener.open(room, target := ReceiveTarget(0, pool, [0], [(0, 8)]))
    return pool.export([0])[0], target


def test_the_rest_of_a_frame_does_not_land_after_the_fence(listener, sender):
    (aborted, _), (later, target) = expect(listener, 1), expect(listener, 2)
    sender.sendall(HEADER.pack(MAGIC, 1, 0, 1, 8) + b"half")
    wait_for(lambda: aborted[:4] == b"half", "half a page")
    listener.fence(1)
    sender.sendall(b"late" + HEADER.pack(MAGIC, 2, 0, 1, 8) + b"the next")
    wait_for(lambda: target.next_page == 1, "the next room")
    assert (aborted, later) == (b"half\0\0\0\0", b"the next")


def test_frames_for_unknown_rooms_and_pages_that_have_landed_are_dropped(listener, sender):
    (page, _), (_, last) = expect(listener, 1), expect(listener, 2)
    for room, data in ((9, b"nobody's"), (1, b"original"), (1, b"repeated"), (2, b"the last")):
        sender.sendall(HEADER.pack(MAGIC, room, 0, 1, 8) + data)
    wait_for(lambda: last.next_page == 1, "the last frame")
    assert page == b"original"


def test_a_frame_that_is_cut_short_is_reported(listener, sender):
    _, target = expect(listener, 1)
    sender.sendall(HEADER.pack(MAGIC, 1, 0, 1, 8) + b"half")
    sender.close()
    assert "closed" in str(wait_for(lambda: target.error, "the error"))
    assert target.next_page == 0


def test_a_stranger_is_disconnected(sender):
    sender.sendall(b"GET / HTTP/1.1\r\n\r\n".ljust(HEADER.size))
    assert sender.recv(1) == b""


def relay(listening, port, seen):
    """Passes one connection on to `port`, and keeps what the sender wrote."""

    def pump(source, target, kept):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                kept += data
                target.sendall(data)

    with listening.accept()[0] as near, socket.create_connection((LOOPBACK, port)) as far:
        threading.Thread(target=pump, args=[far, near, bytearray()], daemon=True).start()
        pump(near, far, seen)


@pytest.mark.parametrize(
    ("host", "trusted_network", "in_clear"),
    [("0.0.0.0", False, False), ("0.0.0.0", True, True), (LOOPBACK, False, True)],
)
def test_kv_leaves_loopback_in_clear_only_on_a_trusted_network(
    monkeypatch, host, trusted_network, in_clear
):
    monkeypatch.setattr("kvrelay.transfer.backends.tcp_streams.listen", lambda _: listen(LOOPBACK))
    source, destination, seen = HostPool(LARGE, 4), HostPool(LARGE, 4), bytearray()
    source.raw.random_(256)
    settings = WorkerSettings(trusted_network=trusted_network)
    context = BackendContext("decode", destination, host, LOOPBACK, settings, lambda: None, SECRET)
    with contextlib.closing(TcpBackend(context)) as backend, listen(LOOPBACK) as tap:
        listener = backend._listener
        listener.open(1, target := ReceiveTarget(0, destination, [3, 0], WHOLE))
        threading.Thread(target=relay, args=[tap, listener.port, seen], daemon=True).start()
        endpoint = f"{listener.endpoint(LOOPBACK).rpartition(':')[0]}:{tap.getsockname()[1]}"
        with contextlib.closing(PageConnection(endpoint, 30, SECRET)) as connection:
            connection.write(1, 0, source, [1, 2], WHOLE)
            wait_for(lambda: target.next_page == 2, "the pages")
    assert destination.export([3, 0]) == source.export([1, 2])
    assert len(seen) > 2 * LARGE.page_bytes
    assert (bytes(source.export([1])[0][:32]) in seen) == in_clear


def test_a_sender_gives_no_kv_to_a_listener_with_another_secret(listener):
    connection = PageConnection(listener.endpoint(LOOPBACK), 30, "another cluster's secret")
    with pytest.raises(PermissionError, match="another --cluster-secret"):
        connection.write(1, 0, HostPool(LARGE, 1), [0], [(0, 8)])


@pytest.mark.parametrize("tls", [True])
@pytest.mark.parametrize("has_certificate", [False, True])
def test_a_tls_caller_without_the_secret_lands_nothing(listener, has_certificate):
    page, _ = expect(listener, 1)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if has_certificate:
        context = tls_context.__wrapped__("another cluster's secret", is_server=False)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

    def write_a_page():
        with context.wrap_socket(socket.create_connection((LOOPBACK, listener.port), 5)) as caller:
            caller.sendall(HEADER.pack(MAGIC, 1, 0, 1, 8) + b"intruder")
            if not caller.recv(1):
                raise ConnectionError

    with pytest.raises((ssl.SSLError, ConnectionError)):
        write_a_page()
    assert page == bytes(8)


def test_a_write_to_a_stalled_receiver_ends_at_its_deadline(tls):
    pool, stalled = HostPool(LARGE, 1), threading.Event()
    listener = PageListener(LOOPBACK, LARGE.page_bytes, 30, stalled.wait, SECRET, tls=tls)
    with contextlib.closing(listener):
        listener.open(1, ReceiveTarget(0, pool, [0], WHOLE))
        connection = PageConnection(listener.endpoint(LOOPBACK), 1, SECRET)
        connection.write(1, 0, pool, [0], WHOLE)  # The reader then blocks in its `wake`.
        with pytest.raises(TimeoutError, match="no byte for 1 s"):
            connection.write(2, 0, pool, [0] * 1000, WHOLE)
        stalled.set()
