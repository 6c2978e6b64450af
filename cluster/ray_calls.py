"""Runs Ray's blocking calls on one thread, in order.

Listing nodes, and creating or killing an actor or a placement group, each wait for Ray's control
service. The router shares its event loop with the controller, so such a wait on the loop would
pause every stream.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_thread = ThreadPoolExecutor(1, "ray-calls")


async def call_ray(function: Callable[[], Result]) -> Result:
    """Run `function` on the thread for Ray's calls, and return its result."""
    return await asyncio.wrap_future(_thread.submit(function))


def call_ray_later(function: Callable[[], None]) -> None:
    """Return at once. `function` runs after all earlier calls, even those of a cancelled task."""
    _thread.submit(function).add_done_callback(_log_failure)


def finish_ray_calls() -> None:
    """Block until every call so far has run. Ray must not be shut down before then."""
    _thread.submit(lambda: None).result()


def _log_failure(call: Future[None]) -> None:
    if error := call.exception():
        logger.warning("a call to Ray failed: %s", error)
