"""The log of a worker's recent KV event batches, from which a router replays what it missed."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice

from kvrelay.cache.event_codec import encode_batch, in_format
from kvrelay.cache.events import AllBlocksCleared, BlockStored, KVCacheEvent

NumberedBatch = tuple[int, bytes]  # A batch's sequence number and payload.

_MAX_KEPT_BYTES = 32 << 20


class KVEventLog:
    """Numbers and encodes batches of events, and keeps the newest.

    Any thread may call `since`. The other methods are for the thread that owns the cache.
    """

    def __init__(self, max_batches: int, id_format: str = "default") -> None:
        self.next_sequence = 0
        self._max_batches = max_batches
        self._id_format = id_format
        self._kept: deque[NumberedBatch] = deque()
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def append(self, events: Sequence[KVCacheEvent]) -> NumberedBatch:
        batch = self.next_sequence, self._encode(events)
        with self._lock:
            self._kept.append(batch)
            self._kept_bytes += len(batch[1])
            self.next_sequence += 1
            while len(self._kept) > self._max_batches or self._kept_bytes > _MAX_KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popleft()[1])
        return batch

    def since(self, sequence: int) -> list[NumberedBatch]:
        """The batches still kept whose numbers are `sequence` or later, oldest first."""
        with self._lock:
            count = max(self.next_sequence - sequence, 0)
            return list(islice(reversed(self._kept), count))[::-1]

    def forget(self) -> None:
        """Drop every kept batch. The numbering goes on."""
        with self._lock:
            self._kept.clear()
            self._kept_bytes = 0

    def snapshot(self, contents: Sequence[BlockStored]) -> NumberedBatch:
        """Encode the cache's whole `contents` as one batch, for a router that cannot replay.

        Returns the next sequence number and the batch, which replaces all batches before that
        number. The caller must first append the cache's pending events, so that `contents` matches
        the log.
        """
        return self.next_sequence, self._encode([AllBlocksCleared(), *contents])

    def _encode(self, events: Sequence[KVCacheEvent]) -> bytes:
        return encode_batch(time.time(), in_format(events, self._id_format))
