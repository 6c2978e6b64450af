"""Pages of ended rooms, kept out of use while a write could still land in them on any rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.transfer.ranks.commands import TransferRank
from kvrelay.transfer.safety.pending_fences import WriteHazard


@dataclass
class _QuarantinedRoom:
    request_id: str
    pages: list[int]
    since_s: float
    hazard: WriteHazard = WriteHazard.DRAINING


class Quarantine:
    def __init__(self, ranks: Sequence[TransferRank], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._ranks = ranks
        self._held: dict[int, _QuarantinedRoom] = {}
        self.total_pages = 0

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, room: int) -> bool:
        return room in self._held

    def hold(self, room: int, request_id: str, pages: list[int]) -> None:
        self._held[room] = _QuarantinedRoom(request_id, pages, self._clock())
        self.total_pages += len(pages)

    def pop_safe_pages(self) -> list[int]:
        pages, by_rank = [], [rank.hazards() for rank in self._ranks]
        for room, held in list(self._held.items()):
            if hazards := [of_rank[room] for of_rank in by_rank if room in of_rank]:
                held.hazard = max(hazards)
            else:
                pages += self._held.pop(room).pages
        return pages

    def expects_pages_soon(self) -> bool:
        return any(held.hazard is WriteHazard.DRAINING for held in self._held.values())

    def oldest_s(self) -> float:
        return next((self._clock() - held.since_s for held in self._held.values()), 0)

    def num_stranded_pages(self) -> int:
        """Those that only a restart, or a sender that comes back to life, can free."""
        return sum(len(h.pages) for h in self._held.values() if h.hazard is WriteHazard.STRANDED)

    def num_pages_of(self, request_prefix: str) -> int:
        held = self._held.values()
        return sum(len(h.pages) for h in held if h.request_id.startswith(request_prefix))
