"""Reads a worker's KV events from its ZMQ sockets, and fetches the batches that were missed.

A KV event announces a change to the worker's prefix cache. Events come in numbered batches. A gap
is repaired by a *replay*, which resends the missed batches, or by a *snapshot* of the whole cache.
"""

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
from kvrelay.common.worker_state import KVEventEndpoints
from kvrelay.router.routing.event_sequencer import KVEventSequencer

logger = logging.getLogger(__name__)

_GAP_GRACE_S = 0.05  # A missing batch may still be on its way, so wait this long before a replay.
_REPLAY_TIMEOUT_S = 1.0
_PAUSE_AFTER_SNAPSHOT_S = 0.5  # Each snapshot costs the worker a walk of its radix tree.
_MAX_BATCH_BYTES = 64 << 20


class KVEventSubscriber:
    """The I/O behind one `KVEventSequencer`: a task that feeds it, and one that repairs gaps."""

    def __init__(
        self,
        sequencer: KVEventSequencer,
        endpoints: KVEventEndpoints,
        get_snapshot: Callable[[], Awaitable[NumberedBatch]],
        secret: str | None = None,
    ) -> None:
        self._sequencer = sequencer
        self._endpoints = endpoints
        # The subscriber must connect to an unauthenticated socket without the secret.
        self._live_secret = None if endpoints.is_unauthenticated else secret
        self._replay_secret = None if endpoints.replay_is_unauthenticated else secret
        self._get_snapshot = get_snapshot
        self._needs_repair = asyncio.Event()
        self._tasks = [asyncio.create_task(loop) for loop in (self._listen(), self._repair_gaps())]
        self.repair_if_behind()

    def repair_if_behind(self) -> None:
        """Call this whenever the sequencer may have learned of a batch that it lacks."""
        if self._sequencer.is_behind:
            self._needs_repair.set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def snapshot(self) -> NumberedBatch:
        """Implements `KVEventSource`."""
        return await self._get_snapshot()

    async def replay(self, sequence: int) -> list[NumberedBatch]:
        """Implements `KVEventSource`. Returns the batches that arrive before a timeout."""
        batches = []
        # Each replay has its own socket, so that a late reply is not taken for the next replay's.
        address = self._endpoints.replay_address
        with (
            _connect(zmq.DEALER, address, self._replay_secret) as socket,
            contextlib.suppress(TimeoutError),
        ):
            async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                await socket.send_multipart([b"", sequence.to_bytes(8)])
                while batch := _parse_frames(await socket.recv_multipart()):
                    batches.append(batch)
        return batches

    async def _listen(self) -> NoReturn:
        with _connect(zmq.SUB, self._endpoints.address, self._live_secret) as socket:
            socket.subscribe(b"")
            while True:
                if batch := _parse_frames(await socket.recv_multipart()):
                    self._sequencer.receive(*batch)
                    self.repair_if_behind()
                await asyncio.sleep(0)  # While batches are queued, `recv` never yields to the loop.

    async def _repair_gaps(self) -> NoReturn:
        sequencer = self._sequencer
        while True:
            await self._needs_repair.wait()
            gap, num_snapshots = sequencer.next_sequence, sequencer.num_snapshots
            if gap is not None:
                await asyncio.sleep(_GAP_GRACE_S)
            if sequencer.is_behind and sequencer.next_sequence == gap:
                try:
                    await sequencer.repair(self)
                except (KvrelayError, ValueError, zmq.ZMQError) as error:
                    logger.warning("cannot repair the index: %s", error)
                    self._needs_repair.clear()  # Try again when the worker is next heard from.
                    continue
                if gap is not None and sequencer.num_snapshots > num_snapshots:
                    await asyncio.sleep(_PAUSE_AFTER_SNAPSHOT_S)
            if not sequencer.is_behind:
                self._needs_repair.clear()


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
