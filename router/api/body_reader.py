"""Reads request bodies within limits of size and time, and parses them off the event loop."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from kvrelay.common.errors import OverloadedError
from kvrelay.router.api.errors import HttpError
from kvrelay.router.api.key_guard import team_of
from kvrelay.router.request.body.limits import MAX_BODY_BYTES

MEDIUM_BODY_BYTES = 16 << 10
LARGE_BODY_BYTES = 128 << 10
MAX_HELD_BYTES = 64 << 20  # The total of the unparsed bodies in one size class.
_BODY_TIMEOUT_S = 60

Parsed = TypeVar("Parsed")


async def read_body(
    request: Request, on_growth: Callable[[int], None] = lambda num_bytes: None
) -> bytes:
    """Read a whole body. `on_growth` gets the size so far after each piece, and may raise."""
    data = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for piece in request.stream():
                data += piece
                _check_size(len(data))
                on_growth(len(data))
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "the body did not arrive whole and in time") from None
    return bytes(data)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HttpError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")


class _BodySizeClass:
    """The threads and the memory budget that bodies in one range of sizes share.

    Teams take turns at the threads, and have equal shares of a full budget.
    """

    def __init__(self, name: str, num_threads: int, max_bytes: float) -> None:
        self._threads = ThreadPoolExecutor(num_threads, f"parse-{name}")
        self._name = name
        self._max_bytes = max_bytes
        self._held_bytes: dict[str, int] = {}  # By team. No team is listed with 0.
        self._lock = threading.Lock()  # Guards `_waiting`.
        # Each team's parses, oldest first. The teams are in the order of their turns.
        self._waiting: dict[str, deque[tuple[Callable[[], Any], Future[Any]]]] = {}

    def hold(self, team: str, num_bytes: int) -> None:
        """Charge a body to the budget. Raises if the budget and the team's share are both full."""
        held = self._held_bytes
        own_bytes = held.get(team, 0) + num_bytes
        share_bytes = self._max_bytes / (len(held) + (team not in held))
        if own_bytes > share_bytes and sum(held.values()) + num_bytes > self._max_bytes:
            size = f"{self._max_bytes / 2**20:g} MiB"
            raise OverloadedError(f"{size} of {self._name} bodies are in the router already")
        if own_bytes:
            held[team] = own_bytes

    def release(self, team: str, num_bytes: int) -> None:
        if own_bytes := self._held_bytes.pop(team, 0) - num_bytes:
            self._held_bytes[team] = own_bytes

    def submit(self, team: str, parse: Callable[[], Parsed]) -> asyncio.Future[Parsed]:
        """Run `parse` in a thread, at the team's turn."""
        outcome = Future[Parsed]()
        with self._lock:
            self._waiting.setdefault(team, deque()).append((parse, outcome))
        self._threads.submit(self._run_next)  # It runs one waiting parse, not always this one.
        return asyncio.wrap_future(outcome)

    def _run_next(self) -> None:
        with self._lock:
            team = next(iter(self._waiting))
            parse, outcome = (parses := self._waiting.pop(team)).popleft()
            if parses:
                self._waiting[team] = parses
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(parse())
        except BaseException as error:  # A tokenizer's panic is not an `Exception`.
            outcome.set_exception(error)
            del outcome  # The error refers to this frame, and a cycle would keep the body alive.


class BodyReader:
    """Parses bodies in thread pools by size, so that a body never waits behind far larger ones."""

    def __init__(self) -> None:
        # Small bodies need no budget, because --max-concurrent-requests limits their number.
        self._small = _BodySizeClass("small", 4, math.inf)
        self._medium = _BodySizeClass("medium", 2, MAX_HELD_BYTES)
        self._large = _BodySizeClass("large", 1, MAX_HELD_BYTES)

    async def read_and_parse(self, request: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Read the body and run `parse` on it in a thread. Raises if over the memory budget."""
        team, size_class, held_bytes = team_of(request).name, self._small, 0

        def hold(num_bytes: int) -> None:
            """Charge the growing body to its size class, which may change as it grows."""
            nonlocal size_class, held_bytes
            size_class.release(team, held_bytes)
            size_class, held_bytes = self._size_class_of(num_bytes), 0
            size_class.hold(team, num_bytes)
            held_bytes = num_bytes

        try:
            data = await read_body(request, hold)
            return await size_class.submit(team, lambda: parse(data))
        finally:
            size_class.release(team, held_bytes)

    def _size_class_of(self, num_bytes: int) -> _BodySizeClass:
        if num_bytes > LARGE_BODY_BYTES:
            return self._large
        return self._medium if num_bytes > MEDIUM_BODY_BYTES else self._small
