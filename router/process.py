"""Tunes the router's process and its listening socket for many concurrent streams."""

import contextlib
import gc
import logging
import resource
import socket
import sys

logger = logging.getLogger(__name__)

STALLED_READER_TIMEOUT_S = 120
_SPARE_FILES = 256
_GIL_SWITCH_INTERVAL_S = 0.0005


def prepare_process(max_requests: int) -> None:
    allow_files(max_requests)
    # The event loop releases the GIL at every system call, and waits this long to get it back from
    # a thread that renders a long chat. Python's default of 5 ms would add up to gaps in streams.
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    gc.freeze()  # Otherwise each full collection would walk every object that imports created.


def allow_files(max_requests: int) -> None:
    """Raise the soft limit on open files, which is usually 1,024, or 256 on macOS.

    Idle and refused clients have sockets too, so first ask for four files for each request.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (4 * max_requests + _SPARE_FILES, max_requests + _SPARE_FILES):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < allowed:
            with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below `hard`.
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                soft = allowed
    if soft != resource.RLIM_INFINITY and soft < max_requests:
        logger.warning(
            "only %d files may be open, fewer than --max-concurrent-requests. Raise `ulimit -Hn`.",
            soft,
        )


def drop_stalled_readers(listener: socket.socket) -> None:
    """Have the kernel close connections whose client has stopped reading.

    Unlike a timer in the router, this costs nothing per token. It works on Linux only.
    """
    if sys.platform == "linux":
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_TIMEOUT_S * 1000
        )
