"""Keeps an index equal to one worker's cache, however its batches of events arrive."""

import logging
from collections.abc import Callable
from typing import Protocol

from kvrelay.cache.event_codec import decode_batch
from kvrelay.cache.event_log import NumberedBatch
from kvrelay.router.routing.kv_index import KVIndex

logger = logging.getLogger(__name__)

_MAX_EARLY_BATCHES = 1024
_MAX_WAITING_ACTIONS = 4096


class KVEventSource(Protocol):
    async def replay(self, sequence: int) -> list[NumberedBatch]:
        """Any of the batches from `sequence` on."""

    async def snapshot(self) -> NumberedBatch:
        """A batch that stands for all before its number."""


class KVEventSequencer:
    """Of one incarnation of a worker. Batches are applied in order, and each once."""

    def __init__(self, index: KVIndex) -> None:
        self.next_sequence: int | None = None  # None until the first snapshot.
        self.replays = 0
        self.snapshots = 0
        self._index = index
        self._published = 0
        self._early: dict[int, bytes] = {}
        self._waiting: list[tuple[int, Callable[[], object]]] = []

    @property
    def is_behind(self) -> bool:
        return self.next_sequence is None or self.next_sequence < self._published

    def note_published(self, next_sequence: int) -> None:
        """The loss of the newest batches leaves no gap, so the worker says how far it has got."""
        self._published = max(self._published, next_sequence)

    def receive(self, sequence: int, payload: bytes) -> None:
        self.note_published(sequence + 1)
        if self.next_sequence is None or sequence >= self.next_sequence:
            self._early[sequence] = payload
            self._advance()
            if len(self._early) > _MAX_EARLY_BATCHES:
                del self._early[next(iter(self._early))]

    def when_reached(self, next_sequence: int, action: Callable[[], object]) -> None:
        """Runs `action` once the index shows every batch before `next_sequence`."""
        self.note_published(next_sequence)
        self._waiting.append((next_sequence, action))
        if len(self._waiting) > _MAX_WAITING_ACTIONS:
            self._waiting.pop(0)[1]()
        self._advance()

    async def repair(self, source: KVEventSource) -> None:
        """Gets past the first gap: by replay, or failing that by a snapshot."""
        if (gap := self.next_sequence) is not None:
            self.replays += 1
            for batch in await source.replay(gap):
                self.receive(*batch)
        if self.next_sequence == gap:
            sequence, payload = await source.snapshot()
            if self.next_sequence is None or sequence > self.next_sequence:
                self._index.apply(decode_batch(payload))
                self.snapshots += 1
                self.next_sequence = sequence
                self._early = {n: batch for n, batch in self._early.items() if n >= sequence}
                self._advance()

    def _advance(self) -> None:
        while self.next_sequence is not None and self.next_sequence in self._early:
            try:
                self._index.apply(decode_batch(self._early.pop(self.next_sequence)))
            except ValueError as error:
                logger.warning("took batch %d for lost: %s", self.next_sequence, error)
                break
            self.next_sequence += 1
        waiting, self._waiting = self._waiting, []
        for sequence, action in waiting:
            if sequence <= (self.next_sequence or 0):
                action()
            else:
                self._waiting.append((sequence, action))
