"""Reads bodies, and works on them off the event loop."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from kvrelay.common.errors import OverloadedError
from kvrelay.router.api.replies import HttpError
from kvrelay.router.request.limits import MAX_BODY_BYTES

MEDIUM_BODY_BYTES = 16 << 10
LARGE_BODY_BYTES = 128 << 10
MAX_HELD_BYTES = 64 << 20  # Of the bodies in one lane, until their prompts are tokens.
_BODY_TIMEOUT_S = 60

T = TypeVar("T")


async def read_body(request: Request, grown: Callable[[int], None] = lambda size: None) -> bytes:
    """`grown` hears of the size so far, and may raise."""
    data = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for piece in request.stream():
                data += piece
                _check_size(len(data))
                grown(len(data))
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "the body did not arrive whole and in time") from None
    return bytes(data)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HttpError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")


class _Lane:
    """The threads and the memory that bodies of one range of sizes share."""

    def __init__(self, name: str, num_threads: int, max_bytes: float) -> None:
        self.threads = ThreadPoolExecutor(num_threads, f"intake-{name}")
        self._name = name
        self._max_bytes = max_bytes
        self._held_bytes = 0

    def hold(self, num_bytes: int) -> None:
        if self._held_bytes + num_bytes > self._max_bytes:
            size = f"{self._max_bytes / 2**20:g} MiB"
            raise OverloadedError(f"{size} of {self._name} bodies are in the router already")
        self._held_bytes += num_bytes

    def release(self, num_bytes: int) -> None:
        self._held_bytes -= num_bytes


class BodyReader:
    """Sorts bodies into lanes by size, so that a body never waits behind far larger ones."""

    def __init__(self) -> None:
        self._small = _Lane("small", 4, math.inf)  # --max-concurrent-requests bounds them.
        self._medium = _Lane("medium", 2, MAX_HELD_BYTES)
        self._large = _Lane("large", 1, MAX_HELD_BYTES)

    async def take(self, request: Request, work: Callable[[bytes], T]) -> T:
        lane, held_bytes = self._small, 0

        def hold(size: int) -> None:
            nonlocal lane, held_bytes
            lane.release(held_bytes)
            lane, held_bytes = self._lane_for(size), 0
            lane.hold(size)
            held_bytes = size

        try:
            data = await read_body(request, hold)
            return await asyncio.get_running_loop().run_in_executor(lane.threads, work, data)
        finally:
            lane.release(held_bytes)

    def _lane_for(self, size: int) -> _Lane:
        if size > LARGE_BODY_BYTES:
            return self._large
        return self._medium if size > MEDIUM_BODY_BYTES else self._small
