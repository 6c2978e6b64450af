import socket

import pytest

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.settings import LOOPBACK
from kvrelay.engine.pool import HostPool
from kvrelay.transfer.tcp_streams import HEADER, MAGIC, Landing, PageListener
from tests.support.programs import wait_for


@pytest.fixture
def listener():
    listener = PageListener(LOOPBACK, 8, 30, lambda: None)
    yield listener
    listener.close()


@pytest.fixture
def sender(listener):
    with socket.create_connection((LOOPBACK, listener.port), 30) as connection:
        yield connection


def expect(listener, room):
    pool = HostPool(CacheGroup("full", 1, 1, 2, 1, "float16"), 1)
    listener.open(room, landing := Landing(0, pool, [0], [(0, 8)]))
    return pool.export([0])[0], landing


def test_the_rest_of_a_frame_does_not_land_after_the_fence(listener, sender):
    (aborted, _), (later, landing) = expect(listener, 1), expect(listener, 2)
    sender.sendall(HEADER.pack(MAGIC, 1, 0, 1, 8) + b"half")
    wait_for(lambda: aborted[:4] == b"half", "half a page")
    listener.fence(1)
    sender.sendall(b"late" + HEADER.pack(MAGIC, 2, 0, 1, 8) + b"the next")
    wait_for(lambda: landing.next_page == 1, "the next room")
    assert (aborted, later) == (b"half\0\0\0\0", b"the next")


def test_frames_for_unknown_rooms_and_pages_that_have_landed_are_dropped(listener, sender):
    (page, _), (_, last) = expect(listener, 1), expect(listener, 2)
    for room, data in ((9, b"nobody's"), (1, b"original"), (1, b"repeated"), (2, b"the last")):
        sender.sendall(HEADER.pack(MAGIC, room, 0, 1, 8) + data)
    wait_for(lambda: last.next_page == 1, "the last frame")
    assert page == b"original"


def test_a_frame_that_is_cut_short_is_reported(listener, sender):
    _, landing = expect(listener, 1)
    sender.sendall(HEADER.pack(MAGIC, 1, 0, 1, 8) + b"half")
    sender.close()
    assert "closed" in str(wait_for(lambda: landing.error, "the error"))
    assert landing.next_page == 0


def test_a_stranger_is_disconnected(sender):
    sender.sendall(b"GET / HTTP/1.1\r\n\r\n".ljust(HEADER.size))
    assert sender.recv(1) == b""
