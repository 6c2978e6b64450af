"""The movers of all of a worker's ranks, as the first sees them."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from kvrelay.cache.tier_moves import TierMove
from kvrelay.engine.tiers.rank_mover import RankMover

MoveOutcome = tuple[int, list[bool]]  # A move's number, and which of its items worked on one rank.


class FollowerMovers(Protocol):
    def order_move(self, number: int, move: TierMove) -> None: ...

    def pop_move_outcome(self) -> MoveOutcome | None: ...


class AllRanksMover:
    def __init__(
        self,
        own: RankMover,
        others: FollowerMovers | None,
        num_ranks: int,
        settle: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        """`settle` waits for a step that runs beside the loop. Any thread may call `wake`."""
        self._own, self._others, self._num_ranks = own, others, num_ranks
        self._settle, self._wake = settle, wake
        self._own_outcomes: deque[MoveOutcome] = deque()
        self._outcomes: defaultdict[int, list[list[bool]]] = defaultdict(list)

    def start(self, number: int, move: TierMove) -> None:
        if move.way.fills_device:
            self._settle()  # A void entry may still write to what were its pages.
        if self._others:
            self._others.order_move(number, move)
        self._own.start(move, partial(self._done, number))

    def pop_finished(self) -> list[MoveOutcome]:
        finished = []
        while outcome := self._pop_outcome():
            number, worked = outcome
            self._outcomes[number].append(worked)
            if len(self._outcomes[number]) == self._num_ranks:
                by_item = zip(*self._outcomes.pop(number), strict=True)
                finished.append((number, list(map(all, by_item))))
        return finished

    def _pop_outcome(self) -> MoveOutcome | None:
        if self._own_outcomes:
            return self._own_outcomes.popleft()
        return self._others.pop_move_outcome() if self._others else None

    def _done(self, number: int, worked: list[bool]) -> None:
        self._own_outcomes.append((number, worked))
        self._wake()
