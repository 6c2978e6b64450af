"""Keeps the destination pages of aborted transfers out of use while a write could land in them.

Such pages are *quarantined*. A *room* is one transfer attempt. A rank reports a *hazard* for a room
for as long as a write of that room could still land on the rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kvrelay.transfer.safety.pending_fences import WriteHazard

# Returns one rank's hazards, by room id.
HazardSource = Callable[[], Mapping[int, WriteHazard]]


@dataclass
class _QuarantinedRoom:
    """The pages of one aborted transfer."""

    request_id: str
    pages: list[int]
    since_s: float
    hazard: WriteHazard = WriteHazard.DRAINING  # The worst among the ranks, at the last check.


class Quarantine:
    """A decode worker's pages that cannot be reused yet, because prefill may still write to them.

    A page has the same number on every rank, so it is released only once all ranks are safe. Time
    alone never releases a page. The `KVTransferManager` owns the quarantine.
    """

    def __init__(self, hazard_sources: Sequence[HazardSource], clock: Callable[[], float]) -> None:
        """`hazard_sources` has one entry for each rank."""
        self._clock = clock
        self._hazard_sources = hazard_sources
        self._held: dict[int, _QuarantinedRoom] = {}  # By room id, oldest first.
        self.total_pages = 0  # How many pages have been quarantined since the worker started.

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, room: int) -> bool:
        return room in self._held

    def hold(self, room: int, request_id: str, pages: list[int]) -> None:
        self._held[room] = _QuarantinedRoom(request_id, pages, self._clock())
        self.total_pages += len(pages)

    def pop_safe_pages(self) -> list[int]:
        """Releases and returns the pages of the rooms for which no rank reports a hazard."""
        pages, by_rank = [], [source() for source in self._hazard_sources]
        for room, held in list(self._held.items()):
            if hazards := [of_rank[room] for of_rank in by_rank if room in of_rank]:
                held.hazard = max(hazards)
            else:
                pages += self._held.pop(room).pages
        return pages

    def is_draining(self) -> bool:
        """Whether some room is still within the short wait for its sender's acknowledgement."""
        return any(held.hazard is WriteHazard.DRAINING for held in self._held.values())

    def oldest_s(self) -> float:
        """How long the oldest room has been in quarantine. 0 if there is none."""
        return next((self._clock() - held.since_s for held in self._held.values()), 0)

    def num_stranded_pages(self) -> int:
        """The pages that only a restart, or a sender that comes back to life, can free."""
        rooms = self._held.values()
        return sum(len(room.pages) for room in rooms if room.hazard is WriteHazard.STRANDED)

    def num_pages_of(self, request_prefix: str) -> int:
        """The quarantined pages of the requests whose ids start with `request_prefix`."""
        rooms = self._held.values()
        return sum(len(room.pages) for room in rooms if room.request_id.startswith(request_prefix))
