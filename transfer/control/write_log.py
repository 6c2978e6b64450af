"""What a prefill rank remembers about its writes after their rooms are gone."""

import threading
from typing import Any

_MAX_ENTRIES = 4096


class WriteLog:
    """A bounded record that the writer threads add to. The oldest entries are dropped."""

    def __init__(self) -> None:
        # By peer incarnation: when the last write to that peer ended. A sender uses this to tell a
        # queue from a stall.
        self.last_ended_s: dict[str, float] = {}
        # By failed room whose writes are over: whether one of them failed. With this, prefill can
        # repeat a lost `Drained` message after it has cleared the room.
        self.drained: dict[int, bool] = {}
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
