"""What a router needs of its process and its socket to keep many streams flowing."""

import contextlib
import gc
import logging
import resource
import socket
import sys

logger = logging.getLogger(__name__)

STALLED_READER_S = 120
_SPARE_FILES = 256
_GIL_TURN_S = 0.0005


def prepare_process(max_requests: int) -> None:
    allow_files(max_requests)
    # The loop gives the GIL up at every system call, and waits this long to get it back from a
    # thread that is rendering a long chat. Python's own 5 ms would add up to a visible gap.
    sys.setswitchinterval(_GIL_TURN_S)
    gc.freeze()  # Or each full collection would walk all that the imports left.


def allow_files(max_requests: int) -> None:
    """The usual soft limit is 1,024, or 256 on macOS. Idle and refused clients need files too."""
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
    """The kernel closes a connection that takes no data for so long, at no cost for a token."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_S * 1000)
