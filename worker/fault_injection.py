"""Carries out the injected faults that act on a worker's process, its steps and its KV pools.

Tests and drills arm these faults, which needs `--enable-fault-injection`. `common/faults.py` lists
all the fault points. The faults of a handoff are carried out in `transfer/`.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.faults import MAX_LIFETIME_S, Fault, FaultPoints
from kvrelay.common.net.addresses import listen
from kvrelay.common.security.secret import wake_up_message
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.runner.base import ModelRunner
from kvrelay.engine.scheduler.outputs import ModelRunnerOutput, SchedulerOutput
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.proto.worker_pb2 import FaultRequest

logger = logging.getLogger(__name__)

_RANK_0_ONLY = {"events", "hoard", "squeeze", "restart"}
# A stopped process cannot wake itself, so a `pause` fault runs this script in a child process. The
# child sends SIGCONT when the time is up, or when the wake-up message arrives on `listener`, a
# TCP socket through which a drill can end the pause early. The child resends the signal until its
# stdin closes, which means that the worker runs again or has died.
_WAKER_SCRIPT = """
import contextlib, hmac, os, select, signal, socket, sys, time
worker, listener = int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
until_s, word = time.monotonic() + float(sys.argv[3]), bytes.fromhex(os.environ["WORD"])
while select.select([0, listener], [], [], max(until_s - time.monotonic(), 0))[0] == [listener]:
    with contextlib.suppress(OSError), listener.accept()[0] as caller:
        caller.settimeout(1)
        if hmac.compare_digest(caller.recv(len(word)), word) or time.monotonic() > until_s:
            break
while not select.select([0], [], [], 0.05)[0]:
    os.kill(worker, signal.SIGCONT)
"""


def arm_fault(faults: FaultPoints, request: FaultRequest) -> None:
    """Arms the fault that an `ArmFault` call describes. Raises if the request is invalid."""
    if request.rank and {request.point, request.action} & _RANK_0_ONLY:
        raise InvalidRequestError(f"only rank 0 can {request.action} at {request.point}")
    faults.arm(
        request.point,
        Fault(request.action, request.delay_s, request.spare_pages),
        request.times,
        skip=request.skip,
        request_prefix=request.request_prefix,
        lifetime_s=request.lifetime_s or MAX_LIFETIME_S,
    )


class FaultInjector:
    """Kills, pauses or delays this rank's process when such a fault fires. Each rank has one."""

    def __init__(self, faults: FaultPoints, host: str, secret: str | None) -> None:
        self._wake_up_message = wake_up_message(secret)
        self._faults = faults
        self._wake_up_listener = listen(host)
        self._wake_up_listener.setblocking(False)
        self.wake_up_port: int = self._wake_up_listener.getsockname()[1]
        faults.handlers |= {"kill": self._kill, "pause": self._pause}

    def before_step(self, request_ids: Iterable[str]) -> None:
        if fault := self._faults.fire("step", request_ids):
            self._faults.sleep(fault.delay_s)

    def on_draft_tokens(self, counts: Iterable[tuple[str, int]]) -> None:
        """Fires the `step` point for the steps that drafts replace, given each request's count.

        A fault that skips or delays steps therefore counts tokens, with or without speculation.
        """
        left = [(request_id, count) for request_id, count in counts if count > 0]
        if left:
            self.before_step([request_id for request_id, _ in left])
            self.on_draft_tokens((request_id, count - 1) for request_id, count in left)

    def _kill(self, fault: Fault) -> None:
        logger.warning("an injected fault kills this worker")
        os.kill(os.getpid(), signal.SIGKILL)

    def _pause(self, fault: Fault) -> None:
        logger.warning("an injected fault pauses this worker for %g s", fault.delay_s)
        with contextlib.suppress(BlockingIOError):
            while True:  # Discard wake-up connections that were made before this pause.
                self._wake_up_listener.accept()[0].close()
        listener = self._wake_up_listener.fileno()
        arguments = map(str, (os.getpid(), listener, fault.delay_s))
        command = [sys.executable, "-I", "-S", "-c", _WAKER_SCRIPT, *arguments]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            pass_fds=[listener],
            env=os.environ | {"WORD": self._wake_up_message.hex()},
            start_new_session=True,
        ):
            os.kill(os.getpid(), signal.SIGSTOP)
            # SIGSTOP is not instant when a thread other than the main one sends it.
            time.sleep(0.05)


class FaultInjectingRunner:
    """A `ModelRunner` that fires the `step` fault point before the real runner launches a step."""

    def __init__(self, runner: ModelRunner, injector: FaultInjector) -> None:
        self._runner = runner
        self._injector = injector
        self._verifying: list[str] = []  # The launched step's request ids, if it has drafts.

    def launch(self, scheduled: SchedulerOutput) -> None:
        self._injector.before_step(scheduled.request_ids)
        self._verifying = scheduled.request_ids if scheduled.drafts else []
        self._runner.launch(scheduled)

    def collect(self) -> ModelRunnerOutput | None:
        output = self._runner.collect()
        if output and self._verifying:
            num_accepted = [len(tokens) - 1 for tokens in output.sampled_token_ids]
            self._injector.on_draft_tokens(zip(self._verifying, num_accepted, strict=True))
        return output

    def release(self, slots: list[int]) -> None:
        self._runner.release(slots)


class PageHoarder:
    """Fires rank 0's `loop` fault point, and holds the pages that its faults take away.

    A `hoard` fault takes pages of the KV pool, and a `squeeze` fault takes pages of HiSparse's
    device pool. Both keep taking pages as requests free them, until the fault's time is up.
    """

    def __init__(self, faults: FaultPoints, scheduler: Scheduler) -> None:
        self._faults = faults
        self._cache = scheduler.kv_cache.cache
        self._residency = scheduler.kv_cache.residency
        self._give_back: Callable[[], None] | None = None
        self._top_up: Callable[[], None] | None = None
        self._until_s = 0.0

    def between_steps(self) -> bool:
        """Starts, continues or ends a fault. Returns True while the fault holds pages."""
        fault = self._faults.fire("loop")
        over = time.monotonic() > self._until_s or not self._faults.is_armed("loop")
        if self._give_back and (fault or over):
            self._give_back()
            self._give_back = self._top_up = None
        if fault:
            self._until_s = time.monotonic() + fault.delay_s
            take = self._hoard if fault.action == "hoard" else self._squeeze
            self._give_back = take(fault.spare_pages)
        if self._top_up:
            self._top_up()
        return self._give_back is not None

    def _hoard(self, spare_pages: int) -> Callable[[], None]:
        """Starts to take all but `spare_pages`. Returns the function that gives them back."""
        table, wanted = self._cache.acquire([], None), self._cache.counts().total - spare_pages

        def top_up() -> None:
            pages = self._cache.counts()
            count = min(len(table.pages) + pages.free + pages.cached, wanted)
            if self._cache.grow(table, count) and not self._cache.group:
                self._cache.allocate_aux_for_step(table, 0, count * self._cache.page_size)

        self._top_up = top_up
        return partial(self._cache.release, table)

    def _squeeze(self, spare_pages: int) -> Callable[[], None] | None:
        """Like `_hoard`, for HiSparse's device pool. Returns None without HiSparse."""
        if not isinstance(self._residency, HiSparseCoordinator):
            return None
        allocator = self._residency.allocator
        taken: list[int] = []
        self._top_up = lambda: taken.extend(allocator.allocate(allocator.num_free - spare_pages))
        return partial(allocator.free, taken)
