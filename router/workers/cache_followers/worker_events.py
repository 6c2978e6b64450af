"""Follows the KV events of a kvrelay worker, and fetches the batches that were missed.

A KV event announces a change to the worker's prefix cache. Events come in numbered batches. A gap
is repaired by a *replay*, which resends the missed batches, or by a *snapshot* of the whole cache.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import zmq

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.common.errors import KvrelayError
from kvrelay.common.worker_state import KVEventEndpoints, WorkerState
from kvrelay.router.routing.event_sequencer import KVEventSequencer
from kvrelay.router.routing.kv_index import KVIndex
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.workers.cache_followers.sockets import listen, request_replay
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.running_job import RunningJob

logger = logging.getLogger(__name__)

_GAP_GRACE_S = 0.05  # A missing batch may still be on its way, so wait this long before a replay.
_PAUSE_AFTER_SNAPSHOT_S = 0.5  # Each snapshot costs the worker a walk of its radix tree.


class WorkerCacheFollower:
    """The `CacheFollower` of a kvrelay worker: a task that reads events, and one that repairs."""

    source = "events"

    def __init__(
        self,
        index: KVIndex,
        get_snapshot: Callable[[], Awaitable[NumberedBatch]],
        secret: str | None,
        *,
        is_enabled: bool,
    ) -> None:
        """Unless `is_enabled`, the index stays empty."""
        self.sequencer = KVEventSequencer(index)
        self._get_snapshot = get_snapshot
        self._secret = secret
        self._is_enabled = is_enabled
        self._endpoints = KVEventEndpoints()
        self._needs_repair = asyncio.Event()
        self._tasks: list[asyncio.Task[NoReturn]] = []  # Empty unless events are being read.

    def follow(self, state: WorkerState) -> WorkerState:
        if state.kv_events and self._is_enabled:
            self.sequencer.note_published(state.next_event)
            if not self._tasks:
                self._endpoints = endpoints = state.kv_events
                # An unauthenticated socket must be connected to without the secret.
                secret = None if endpoints.is_unauthenticated else self._secret
                loops = listen(endpoints.address, secret, self._receive), self._repair_gaps()
                self._tasks = [asyncio.create_task(loop) for loop in loops]
            self._repair_if_behind()
        return state

    def note_job(self, job: Job, claim: LoadClaim) -> Callable[[RunningJob], None]:
        was_following = bool(self._tasks)

        def on_close(running: RunningJob) -> None:
            if was_following and self._tasks:
                # A job's updates can overtake the KV events about its pages. Keep counting the
                # pages as cached until those events are in the index.
                self.sequencer.when_reached(running.stream.next_event, claim.stop_expecting_pages)
                self._repair_if_behind()
            else:
                claim.stop_expecting_pages()

        return on_close

    def note_flush(self) -> None:
        """The worker's events report the flush."""

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    async def snapshot(self) -> NumberedBatch:
        """Implements `KVEventSource`."""
        return await self._get_snapshot()

    async def replay(self, sequence: int) -> list[NumberedBatch]:
        """Implements `KVEventSource`."""
        secret = None if self._endpoints.replay_is_unauthenticated else self._secret
        return await request_replay(self._endpoints.replay_address, secret, sequence)

    def _receive(self, sequence: int, payload: bytes) -> None:
        self.sequencer.receive(sequence, payload)
        self._repair_if_behind()

    def _repair_if_behind(self) -> None:
        if self.sequencer.is_behind:
            self._needs_repair.set()

    async def _repair_gaps(self) -> NoReturn:
        sequencer = self.sequencer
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
