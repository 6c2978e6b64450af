"""Named places where a worker can be made to misbehave, for tests and drills."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvrelay.common.errors import InvalidRequestError

_MESSAGES = ("invite", "destinations", "chunk", "done", "abort", "drained", "working", "heartbeat")
# Each point, and what can be done there.
POINTS: dict[str, tuple[str, ...]] = {
    **{f"send.{message}": ("drop", "delay") for message in _MESSAGES},
    "write": ("drop", "delay", "fail", "kill", "pause"),  # On prefill, before a chunk's bytes move.
    "land": ("corrupt", "fail"),  # On decode, before a chunk is checked.
    "step": ("delay", "kill", "pause"),  # Before the model runs a batch.
    "events": ("drop", "forget"),  # Before a batch of KV events is published.
    "loop": ("hoard", "squeeze", "kill", "pause", "restart"),  # Between steps, even when idle.
}
MAX_DELAY_S = 300
MAX_LIFETIME_S = 600


@dataclass(frozen=True)
class Fault:
    action: str
    delay_s: float = 0  # How long a delay, a pause, a hoard or a squeeze lasts.
    spare_pages: int = 0  # What a hoard leaves of the KV pool, or a squeeze of the hot buffers'.


@dataclass
class _Trigger:
    fault: Fault
    times: int
    skip: int
    request_prefix: str
    expires_s: float


class FaultPoints:
    """For any thread."""

    def __init__(self, enabled: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self.enabled = enabled
        # Actions that are the same at every point. `fire` carries these out itself.
        self.handlers: dict[str, Callable[[Fault], object]] = {}
        self._clock = clock
        self._armed: dict[str, _Trigger] = {}
        self._fired: Counter[str] = Counter()
        self._lock = threading.Condition()

    def arm(
        self,
        point: str,
        fault: Fault,
        times: int,
        *,
        skip: int = 0,
        request_prefix: str = "",
        lifetime_s: float = MAX_LIFETIME_S,
    ) -> None:
        """Replaces whatever was armed at `point`. The first `skip` chances to fire pass."""
        if not self.enabled:
            raise InvalidRequestError("this worker was started without --enable-fault-injection")
        if point not in POINTS:
            raise InvalidRequestError(f"{point!r} is not one of the points {', '.join(POINTS)}")
        if fault.action not in POINTS[point]:
            raise InvalidRequestError(
                f"{point} can {', '.join(POINTS[point])}, not {fault.action!r}"
            )
        if not 0 <= fault.delay_s <= MAX_DELAY_S:
            raise InvalidRequestError(f"a delay must be from 0 to {MAX_DELAY_S} s")
        if not 0 <= lifetime_s <= MAX_LIFETIME_S:
            raise InvalidRequestError(f"a lifetime must be from 0 to {MAX_LIFETIME_S} s")
        with self._lock:
            expires_s = self._clock() + lifetime_s
            self._armed[point] = _Trigger(fault, times, skip, request_prefix, expires_s)

    def fire(self, point: str, request_ids: Iterable[str] | None = None) -> Fault | None:
        """What the caller must do at `point`, if anything, while it works for these requests."""
        if point not in self._armed:
            return None
        with self._lock:
            armed = self._armed.get(point)
            if not armed or not armed.times or self._clock() > armed.expires_s:
                return None
            if request_ids is not None and not any(
                each.startswith(armed.request_prefix) for each in request_ids
            ):
                return None
            if armed.skip:
                armed.skip -= 1
                return None
            armed.times -= 1
            self._fired[f"{point}:{armed.fault.action}"] += 1
        if handler := self.handlers.get(armed.fault.action):
            handler(armed.fault)
            return None
        return armed.fault

    def is_armed(self, point: str) -> bool:
        """Stays true after the last firing, until `clear`."""
        return point in self._armed

    def sleep(self, delay_s: float) -> None:
        """A delay, which `clear` cuts short."""
        with self._lock:
            self._lock.wait_for(lambda: not self._armed, delay_s)

    def clear(self) -> None:
        with self._lock:
            self._armed.clear()
            self._lock.notify_all()

    def fired(self) -> dict[str, int]:
        with self._lock:
            return dict(self._fired)
