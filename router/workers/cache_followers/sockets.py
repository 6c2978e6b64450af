"""Reads numbered batches of KV events from ZMQ, in the framing of kvrelay, vLLM and SGLang."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import zmq
import zmq.asyncio

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.cache.event_publisher import END_OF_REPLAY
from kvrelay.common.security.zmq_curve import secure_zmq_socket

_REPLAY_TIMEOUT_S = 1.0
_MAX_BATCH_BYTES = 64 << 20


async def listen(
    address: str, secret: str | None, on_batch: Callable[[int, bytes], None]
) -> NoReturn:
    """Pass on the number and the payload of each batch that is published, for ever."""
    with _connect(zmq.SUB, address, secret) as socket:
        socket.subscribe(b"")
        while True:
            if batch := _parse_frames(await socket.recv_multipart()):
                on_batch(*batch)
            await asyncio.sleep(0)  # While batches are queued, `recv` never yields to the loop.


async def request_replay(address: str, secret: str | None, sequence: int) -> list[NumberedBatch]:
    """Ask for the batches from `sequence` on, and return those that arrive before a timeout."""
    batches = []
    # Each replay has its own socket, so that a late reply is not taken for the next replay's.
    with _connect(zmq.DEALER, address, secret) as socket, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_REPLAY_TIMEOUT_S):
            await socket.send_multipart([b"", sequence.to_bytes(8)])
            while batch := _parse_frames(await socket.recv_multipart()):
                batches.append(batch)
                await asyncio.sleep(0)
    return batches


def _parse_frames(frames: list[bytes]) -> NumberedBatch | None:
    """A message's sequence number and payload. None if it is malformed or ends a replay."""
    if len(frames) < 3 or len(frames[-2]) != 8 or frames[-2] == END_OF_REPLAY:
        return None
    return int.from_bytes(frames[-2]), frames[-1]


@contextlib.contextmanager
def _connect(kind: int, address: str, secret: str | None) -> Iterator[zmq.asyncio.Socket]:
    with zmq.asyncio.Context.instance().socket(kind) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_BATCH_BYTES)
        socket.setsockopt(zmq.RECONNECT_IVL_MAX, 1000)
        socket.setsockopt(zmq.IPV6, address.startswith("["))
        secure_zmq_socket(socket, secret, is_server=False)
        socket.connect(f"tcp://{address}")
        yield socket
