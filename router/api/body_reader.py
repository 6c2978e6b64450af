"""Reads request bodies within limits of size and time, and parses them off the event loop."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from kvrelay.common.errors import OverloadedError
from kvrelay.router.api.errors import HttpError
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
    """The threads and the memory budget that bodies in one range of sizes share."""

    def __init__(self, name: str, num_threads: int, max_bytes: float) -> None:
        self.threads = ThreadPoolExecutor(num_threads, f"parse-{name}")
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
    """Parses bodies in thread pools by size, so that a body never waits behind far larger ones."""

    def __init__(self) -> None:
        # Small bodies need no budget, because --max-concurrent-requests limits their number.
        self._small = _BodySizeClass("small", 4, math.inf)
        self._medium = _BodySizeClass("medium", 2, MAX_HELD_BYTES)
        self._large = _BodySizeClass("large", 1, MAX_HELD_BYTES)

    async def read_and_parse(self, request: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Read the body and run `parse` on it in a thread. Raises if over the memory budget."""
        size_class, held_bytes = self._small, 0

        def hold(num_bytes: int) -> None:
            """Charge the growing body to its size class, which may change as it grows."""
            nonlocal size_class, held_bytes
            size_class.release(held_bytes)
            size_class, held_bytes = self._size_class_of(num_bytes), 0
            size_class.hold(num_bytes)
            held_bytes = num_bytes

        try:
            data = await read_body(request, hold)
            return await asyncio.get_running_loop().run_in_executor(size_class.threads, parse, data)
        finally:
            size_class.release(held_bytes)

    def _size_class_of(self, num_bytes: int) -> _BodySizeClass:
        if num_bytes > LARGE_BODY_BYTES:
            return self._large
        return self._medium if num_bytes > MEDIUM_BODY_BYTES else self._small
