"""Feeds a replica from a worker's sockets."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

import zmq
import zmq.asyncio

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.cache.event_publisher import END_OF_REPLAY
from kvrelay.common.errors import KvrelayError
from kvrelay.common.security.zmq_curve import secure_zmq_socket
from kvrelay.proto.worker_pb2 import EventStream
from kvrelay.router.routing.event_sequencer import KVEventSequencer

logger = logging.getLogger(__name__)

_GRACE_S = 0.05  # For a batch that is still on its way.
_REPLAY_TIMEOUT_S = 1.0
_REST_AFTER_SNAPSHOT_S = 0.5  # A snapshot costs the worker a walk of its tree.
_MAX_BATCH_BYTES = 64 << 20


class KVEventSubscriber:
    def __init__(
        self,
        replica: KVEventSequencer,
        stream: EventStream,
        snapshot: Callable[[], Awaitable[NumberedBatch]],
        secret: str | None = None,
    ) -> None:
        self._replica = replica
        self._stream = stream
        self._live_secret = None if stream.is_open else secret
        self._replay_secret = None if stream.replay_is_open else secret
        self._snapshot = snapshot
        self._behind = asyncio.Event()
        self._tasks = [asyncio.create_task(job) for job in (self._listen(), self._mend())]
        self.check()

    def check(self) -> None:
        """Call this when the replica may have learned that it is behind."""
        if self._replica.is_behind:
            self._behind.set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def snapshot(self) -> NumberedBatch:
        return await self._snapshot()

    async def replay(self, sequence: int) -> list[NumberedBatch]:
        batches = []
        # A socket for each replay, so that no late reply is taken for the next one's.
        address = self._stream.replay_address
        with (
            _connected(zmq.DEALER, address, self._replay_secret) as socket,
            contextlib.suppress(TimeoutError),
        ):
            async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                await socket.send_multipart([b"", sequence.to_bytes(8)])
                while batch := _numbered(await socket.recv_multipart()):
                    batches.append(batch)
        return batches

    async def _listen(self) -> NoReturn:
        with _connected(zmq.SUB, self._stream.address, self._live_secret) as socket:
            socket.subscribe(b"")
            while True:
                if batch := _numbered(await socket.recv_multipart()):
                    self._replica.receive(*batch)
                    self.check()
                await asyncio.sleep(0)  # With batches queued, `recv` never yields.

    async def _mend(self) -> NoReturn:
        replica = self._replica
        while True:
            await self._behind.wait()
            gap, snapshots = replica.next_sequence, replica.snapshots
            if gap is not None:
                await asyncio.sleep(_GRACE_S)
            if replica.is_behind and replica.next_sequence == gap:
                try:
                    await replica.repair(self)
                except (KvrelayError, ValueError, zmq.ZMQError) as error:
                    logger.warning("cannot repair the index: %s", error)
                    self._behind.clear()  # Until the worker is heard from again.
                    continue
                if gap is not None and replica.snapshots > snapshots:
                    await asyncio.sleep(_REST_AFTER_SNAPSHOT_S)
            if not replica.is_behind:
                self._behind.clear()


def _numbered(frames: list[bytes]) -> NumberedBatch | None:
    if len(frames) < 3 or len(frames[-2]) != 8 or frames[-2] == END_OF_REPLAY:
        return None
    return int.from_bytes(frames[-2]), frames[-1]


@contextlib.contextmanager
def _connected(kind: int, address: str, secret: str | None) -> Iterator[zmq.asyncio.Socket]:
    with zmq.asyncio.Context.instance().socket(kind) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_BATCH_BYTES)
        socket.setsockopt(zmq.RECONNECT_IVL_MAX, 1000)
        socket.setsockopt(zmq.IPV6, address.startswith("["))
        secure_zmq_socket(socket, secret, is_server=False)
        socket.connect(f"tcp://{address}")
        yield socket
