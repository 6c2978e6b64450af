"""What a prefill rank remembers about its finished KV writes, even after their rooms are gone.

A *room* is one attempt to hand a prompt's KV to a decode worker. When a room fails, prefill sends
decode a `Drained` message to say that none of the room's writes is running or will start.
"""

import threading
from typing import Any

_MAX_ENTRIES = 4096


class FinishedWrites:
    """Two lookup tables that the writer threads fill, and the worker's loop thread reads.

    A table that grows beyond `_MAX_ENTRIES` drops the key that was added first.
    """

    def __init__(self) -> None:
        # When the latest write to each decode rank ended, by that rank's `Peer.incarnation` (the
        # random id of its process). While this time advances, a sender whose own write is still
        # queued knows that the writer thread is busy rather than stuck.
        self.last_write_end_s: dict[str, float] = {}
        # The `write_failed` field of each `Drained` message that was sent, by room id. With this,
        # prefill can retransmit a lost `Drained` after it has dropped the room's sender.
        self.write_failed_by_room: dict[int, bool] = {}
        self._lock = threading.Lock()

    def note_write_ended(self, peer_incarnation: str, now_s: float) -> None:
        self._put(self.last_write_end_s, peer_incarnation, now_s)

    def note_drained(self, room: int, write_failed: bool) -> None:
        """Record that a failed room has no write left, and whether one of its writes raised."""
        self._put(self.write_failed_by_room, room, write_failed)

    def _put(self, entries: dict[Any, Any], key: object, value: object) -> None:
        with self._lock:
            entries[key] = value
            if len(entries) > _MAX_ENTRIES:
                del entries[next(iter(entries))]
