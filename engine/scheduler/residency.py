"""What the scheduler asks about device memory beyond the cache's pages."""

import sys
from collections.abc import Iterable

from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.step import HiSparsePages


class Residency:
    """Without HiSparse the cache's pages are on the device, and nothing else is needed."""

    uses_host = False  # Whether the cache's pages are in host memory instead.
    is_lossy = False
    max_tokens = sys.maxsize  # Of one request.

    def can_prefill(self, request: Request) -> bool:
        """Whether its prompt fits on the device when that is empty."""
        return True

    def can_start_at_once(self, requests: Iterable[Request]) -> bool:
        """Whether the device has room now for all of these, and for their prefills."""
        return True

    def reserve(self, request: Request, *, prefills_here: bool) -> bool:
        """Sets aside all that it needs until it has been admitted, or nothing."""
        return True

    def admit_request_direct(self, request: Request) -> None:
        """Makes a request decodable whose KV is in its pages."""

    def grow(self, request: Request) -> bool:
        """Makes room for the newest token of an admitted request."""
        return True

    def replay_stop(self, start: int) -> int:
        """How far one step may replay."""
        return sys.maxsize

    def place(self, request: Request, kind: ForwardMode) -> HiSparsePages:
        """For the request's next entry."""
        return None

    def num_pages_of(self, request: Request) -> int:
        return 0

    def release(self, request: Request) -> None:
        """Takes back what `reserve` and `grow` gave."""
