"""The hooks through which HiSparse takes part in scheduling.

HiSparse keeps the prefix cache's pages in host memory, so a request needs separate pages on the
device: room for its whole prompt while it prefills, and then a smaller buffer while it decodes.
*Admission* is the point at which a request's prefill is done and it may decode.
"""

import sys
from collections.abc import Iterable

from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.step import HiSparsePages


class Residency:
    """The device memory that requests need besides the pages of the prefix cache.

    This class serves workers without HiSparse. Their cache is on the device, so they need nothing
    more. `HiSparseCoordinator` overrides every method.
    """

    cache_is_on_host = (
        False  # Whether the prefix cache's pages are in host memory, not on the device.
    )
    is_lossy = False  # Whether decoding gives different KV from a prefill of the same tokens.
    max_tokens = sys.maxsize  # The longest request for which the device has room.

    def prefill_fits_device(self, request: Request) -> bool:
        """Whether the request's prefill fits on the device when no other request is there."""
        return True

    def device_has_room_for(self, requests: Iterable[Request]) -> bool:
        """Whether the device has room now for all of `requests`, and for their prefills."""
        return True

    def reserve(self, request: Request, *, prefills_here: bool) -> bool:
        """Sets aside all that the request needs up to its admission. False if that does not fit."""
        return True

    def admit_request_direct(self, request: Request) -> None:
        """Prepares a request for decoding, once its KV is in the prefix cache's pages."""

    def grow(self, request: Request) -> bool:
        """Makes room for the newest token of an admitted request. False if memory is short."""
        return True

    def replay_stop(self, start: int) -> int:
        """The position up to which one step may recompute earlier outputs, starting at `start`.

        A request replays its outputs like this when it resumes on a worker that `is_lossy`.
        """
        return sys.maxsize

    def pages_for_step(self, request: Request, mode: ForwardMode) -> HiSparsePages:
        """The device pages that the request's next step works in."""
        return None

    def num_pages_of(self, request: Request) -> int:
        """The device pages that the request holds."""
        return 0

    def release(self, request: Request) -> None:
        """Takes back what `reserve` and `grow` gave the request."""
