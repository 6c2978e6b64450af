"""What a prefill worker remembers of its writes, beyond any one room."""

import threading
from typing import Any

_MAX_ENTRIES = 4096


class WriteLog:
    """The writers' threads add to it. The oldest entries are forgotten."""

    def __init__(self) -> None:
        self.last_ended_s: dict[str, float] = {}  # For each peer, when a write to it last ended.
        self.drained: dict[int, bool] = {}  # For each failed room, whether a write of it failed.
        self._lock = threading.Lock()

    def note_write_ended(self, peer: str, now_s: float) -> None:
        self._put(self.last_ended_s, peer, now_s)

    def note_drained(self, room: int, write_failed: bool) -> None:
        self._put(self.drained, room, write_failed)

    def _put(self, entries: dict[Any, Any], key: object, value: object) -> None:
        with self._lock:
            entries[key] = value
            if len(entries) > _MAX_ENTRIES:
                del entries[next(iter(entries))]
