"""Named places where a worker can be made to misbehave, for tests and drills."""

import threading
from collections import Counter
from dataclasses import dataclass

from kvrelay.common.errors import InvalidRequestError

_MESSAGES = ("invite", "destinations", "chunk", "done", "abort", "drained", "working", "heartbeat")
# Each point, and what can be done there.
POINTS: dict[str, tuple[str, ...]] = {
    **{f"send.{message}": ("drop", "delay") for message in _MESSAGES},
    "write": ("drop", "delay", "fail"),  # On prefill, before a chunk's bytes move.
    "land": ("corrupt", "fail"),  # On decode, before a chunk is checked.
}
MAX_DELAY_S = 300


@dataclass(frozen=True)
class Fault:
    action: str
    delay_s: float = 0


class Faults:
    """For any thread."""

    def __init__(self, enabled: bool = False) -> None:
        self._enabled = enabled
        self._armed: dict[str, tuple[Fault, int]] = {}
        self._fired: Counter[str] = Counter()
        self._lock = threading.Lock()

    def arm(self, point: str, fault: Fault, times: int) -> None:
        """Replaces whatever was armed at `point`."""
        if not self._enabled:
            raise InvalidRequestError("this worker was started without --enable-fault-injection")
        if point not in POINTS:
            raise InvalidRequestError(f"{point!r} is not one of the points {', '.join(POINTS)}")
        if fault.action not in POINTS[point]:
            raise InvalidRequestError(
                f"{point} can {', '.join(POINTS[point])}, not {fault.action!r}"
            )
        if not 0 <= fault.delay_s <= MAX_DELAY_S:
            raise InvalidRequestError(f"a delay must be from 0 to {MAX_DELAY_S} s")
        with self._lock:
            self._armed[point] = fault, times

    def fire(self, point: str) -> Fault | None:
        """What the caller must do at `point`, if anything."""
        if point not in self._armed:
            return None
        with self._lock:
            fault, times = self._armed[point]
            if not times:
                return None
            self._armed[point] = fault, times - 1
            self._fired[f"{point}:{fault.action}"] += 1
            return fault

    def fired(self) -> dict[str, int]:
        with self._lock:
            return dict(self._fired)
