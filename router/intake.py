"""Reads bodies, and works on them off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from kvrelay.common.errors import OverloadedError
from kvrelay.router.limits import MAX_BODY_BYTES
from kvrelay.router.replies import HttpError

LARGE_BODY_BYTES = 128 << 10
MAX_HELD_BYTES = 256 << 20  # Of large bodies together, until their prompts are tokens.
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


class Intake:
    """Large bodies take turns on one thread, so that small ones never wait behind them."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._small = ThreadPoolExecutor(4, "intake")
        self._large = ThreadPoolExecutor(1, "intake-large")

    async def take(self, request: Request, work: Callable[[bytes], T]) -> T:
        own_bytes = 0

        def hold(size: int) -> None:
            nonlocal own_bytes
            if size > LARGE_BODY_BYTES:
                self._held_bytes, own_bytes = self._held_bytes + size - own_bytes, size
                if self._held_bytes > MAX_HELD_BYTES:
                    raise OverloadedError(
                        f"{MAX_HELD_BYTES >> 20} MiB of large bodies are in the router already"
                    )

        try:
            data = await read_body(request, hold)
            threads = self._large if own_bytes else self._small
            return await asyncio.get_running_loop().run_in_executor(threads, work, data)
        finally:
            self._held_bytes -= own_bytes
