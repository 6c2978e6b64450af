"""Applies a worker's KV events to its index in order, though batches may be lost or reordered.

A KV event announces a change to the worker's prefix cache, and the index is the router's copy of
what that cache holds. Events come in numbered batches. A *replay* resends missed batches, and a
*snapshot* describes the whole cache.
"""

import logging
from collections.abc import Callable
from typing import Protocol

from kvrelay.cache.event_codec import decode_batch
from kvrelay.cache.event_log import NumberedBatch
from kvrelay.cache.events import KVCacheEvent
from kvrelay.router.routing.kv_index import KVIndex

logger = logging.getLogger(__name__)

_MAX_EARLY_BATCHES = 1024
_MAX_WAITING_ACTIONS = 4096


class KVEventSource(Protocol):
    """Where a sequencer gets the batches that it has missed."""

    async def replay(self, sequence: int) -> list[NumberedBatch]:
        """The batches from `sequence` on that the worker still has. Any may be missing."""

    async def snapshot(self) -> NumberedBatch:
        """The whole cache, as one batch that replaces all batches before its number."""


class KVEventSequencer:
    """Applies each numbered batch of KV events to an index once, and in order.

    It does no I/O itself. It serves one worker, and is replaced when that worker restarts.
    """

    def __init__(
        self, index: KVIndex, decode: Callable[[bytes], list[KVCacheEvent]] = decode_batch
    ) -> None:
        """`decode` turns a batch's payload into events, or raises `ValueError`."""
        # The number of the next batch to apply. None until the first snapshot.
        self.next_sequence: int | None = None
        self.num_replays = 0  # How many replays were requested.
        self.num_snapshots = 0  # How many snapshots were applied.
        self._index = index
        self._decode = decode
        self._num_published = 0  # How many batches the worker is known to have published.
        # Batches that arrived out of order and wait for an earlier batch, by number.
        self._early_batches: dict[int, bytes] = {}
        self._waiting_actions: list[tuple[int, Callable[[], object]]] = []  # From `when_reached`.

    @property
    def is_behind(self) -> bool:
        return self.next_sequence is None or self.next_sequence < self._num_published

    @property
    def first_after_gap(self) -> int:
        """The number of the first batch after the missing ones, whether or not it has arrived."""
        return min(self._early_batches, default=self._num_published)

    def note_published(self, next_sequence: int) -> None:
        """Record that the worker has published every batch before `next_sequence`.

        Without this, the loss of the newest batches would go unnoticed, since it leaves no gap.
        """
        self._num_published = max(self._num_published, next_sequence)

    def receive(self, sequence: int, payload: bytes) -> None:
        self.note_published(sequence + 1)
        if self.next_sequence is None or sequence >= self.next_sequence:
            self._early_batches[sequence] = payload
            self._advance()
            if len(self._early_batches) > _MAX_EARLY_BATCHES:
                del self._early_batches[next(iter(self._early_batches))]

    def when_reached(self, next_sequence: int, action: Callable[[], object]) -> None:
        """Run `action` once the index shows every batch before `next_sequence`."""
        self.note_published(next_sequence)
        self._waiting_actions.append((next_sequence, action))
        if len(self._waiting_actions) > _MAX_WAITING_ACTIONS:
            self._waiting_actions.pop(0)[1]()
        self._advance()

    async def repair(self, source: KVEventSource) -> None:
        """Get past the first missing batch: by a replay, or failing that by a snapshot."""
        if (gap := self.next_sequence) is not None:
            self.num_replays += 1
            for batch in await source.replay(gap):
                self.receive(*batch)
        if self.next_sequence == gap:
            sequence, payload = await source.snapshot()
            if self.next_sequence is None or sequence > self.next_sequence:
                self._index.apply(self._decode(payload))
                self.num_snapshots += 1
                self.skip_to(sequence)

    def skip_to(self, sequence: int) -> None:
        """Go on from batch `sequence`. The caller must have made up for the batches before it."""
        self.next_sequence = sequence
        self._early_batches = {n: each for n, each in self._early_batches.items() if n >= sequence}
        self._advance()

    def _advance(self) -> None:
        """Apply the batches that are next in order, then run the actions that waited for them."""
        while self.next_sequence is not None and self.next_sequence in self._early_batches:
            try:
                self._index.apply(self._decode(self._early_batches.pop(self.next_sequence)))
            except ValueError as error:
                logger.warning("treating batch %d as lost: %s", self.next_sequence, error)
                break
            self.next_sequence += 1
        waiting, self._waiting_actions = self._waiting_actions, []
        for sequence, action in waiting:
            if sequence <= (self.next_sequence or 0):
                action()
            else:
                self._waiting_actions.append((sequence, action))
