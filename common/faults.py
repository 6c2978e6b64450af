"""Fault points: named places in a worker where tests and drills can inject a fault.

A drill is a test that injects faults into a running cluster. To *arm* a fault is to schedule it at
a point, and the fault *fires* when the worker reaches that point.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvrelay.common.errors import InvalidRequestError

# The control messages that a prefill and a decode worker exchange to transfer a prompt's KV.
_HANDOFF_MESSAGES = (
    "invite",
    "destinations",
    "chunk",
    "done",
    "abort",
    "drained",
    "working",
    "heartbeat",
)
# Each fault point, and the actions that can be armed there.
POINTS: dict[str, tuple[str, ...]] = {
    **{f"send.{message}": ("drop", "delay") for message in _HANDOFF_MESSAGES},
    "write": ("drop", "delay", "fail", "kill", "pause"),  # On prefill, before a chunk is sent.
    "land": ("corrupt", "fail"),  # On decode, before a received chunk is checked.
    "step": ("delay", "kill", "pause"),  # Before the model runs a batch.
    "events": ("drop", "forget"),  # Before a batch of KV events is published.
    "loop": ("hoard", "squeeze", "kill", "pause", "restart"),  # Between steps, even when idle.
}
MAX_DELAY_S = 300
MAX_LIFETIME_S = 600


@dataclass(frozen=True)
class Fault:
    """What happens when a fault point fires. `action` is one of the point's actions in `POINTS`."""

    action: str
    delay_s: float = 0  # The duration of a "delay", "pause", "hoard" or "squeeze".
    # "hoard" takes all pages of the KV pool but this many. "squeeze" does the same to the pool of
    # HiSparse's hot buffers, which hold the part of each request's KV that is on the device.
    spare_pages: int = 0


@dataclass
class _Trigger:
    """A fault that is armed at a point, with the conditions under which it fires."""

    fault: Fault
    times: int  # How many more times the fault may fire.
    skip: int  # How many more times the point is passed before the fault first fires.
    request_prefix: str  # The fault fires only for requests whose id starts with this.
    expires_s: float


class FaultPoints:
    """The faults that are armed in one rank of a worker. Any thread may call its methods.

    An admin call arms a fault, and the code at each point calls `fire` to learn what to do.
    """

    def __init__(self, enabled: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self.enabled = enabled
        # Handlers for the actions that work the same at every point, such as "kill". `fire` runs a
        # handler itself, instead of returning the fault to its caller.
        self.handlers: dict[str, Callable[[Fault], object]] = {}
        self._clock = clock
        self._triggers: dict[str, _Trigger] = {}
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
        """Make `fault` fire `times` times at `point`, replacing any fault armed there.

        The first `skip` times that the fault would fire, nothing happens.
        """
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
            self._triggers[point] = _Trigger(fault, times, skip, request_prefix, expires_s)

    def fire(self, point: str, request_ids: Iterable[str] | None = None) -> Fault | None:
        """Return the fault that the caller must now carry out at `point`, or None.

        `request_ids` are the requests that the caller is working for. If they are given, the fault
        fires only if one of them has the armed prefix.
        """
        if point not in self._triggers:
            return None
        with self._lock:
            trigger = self._triggers.get(point)
            if not trigger or not trigger.times or self._clock() > trigger.expires_s:
                return None
            if request_ids is not None and not any(
                each.startswith(trigger.request_prefix) for each in request_ids
            ):
                return None
            if trigger.skip:
                trigger.skip -= 1
                return None
            trigger.times -= 1
            self._fired[f"{point}:{trigger.fault.action}"] += 1
        if handler := self.handlers.get(trigger.fault.action):
            handler(trigger.fault)
            return None
        return trigger.fault

    def is_armed(self, point: str) -> bool:
        """Whether a fault was armed at `point` since the last `clear`, even if it is used up."""
        return point in self._triggers

    def sleep(self, delay_s: float) -> None:
        """Carry out an injected delay. `clear` ends it early."""
        with self._lock:
            self._lock.wait_for(lambda: not self._triggers, delay_s)

    def clear(self) -> None:
        with self._lock:
            self._triggers.clear()
            self._lock.notify_all()

    def fired(self) -> dict[str, int]:
        """How often each fault has fired, by "POINT:ACTION"."""
        with self._lock:
            return dict(self._fired)
