"""Runs each move between tiers on all of a worker's ranks, from rank 0.

The *tiers* of the prefix cache are the device, host memory and storage. A *move* is one operation
on a list of pages, its *items*, such as a copy from one tier to another. Each rank moves its own
shard of the pages. The *followers* are the ranks other than rank 0.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from kvrelay.cache.tier_moves import FollowerMovers, MoveOutcome, TierMove
from kvrelay.engine.tiers.rank_mover import RankMover


class AllRanksMover:
    """The worker's `MoveExecutor`. An item has succeeded only if it did on every rank."""

    def __init__(
        self,
        own: RankMover,
        others: FollowerMovers | None,
        num_ranks: int,
        synchronize: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        """`synchronize` waits for the model steps in flight. Any thread may call `wake`.

        `wake` wakes the worker's loop, so that it calls `pop_finished`.
        """
        self._own_mover, self._followers, self._num_ranks = own, others, num_ranks
        self._synchronize, self._wake = synchronize, wake
        self._own_outcomes: deque[MoveOutcome] = deque()
        # By move number: for each rank that has finished the move, which items succeeded.
        self._outcomes: defaultdict[int, list[list[bool]]] = defaultdict(list)

    def start(self, number: int, move: TierMove) -> None:
        if move.kind.fills_device:
            # With --overlap-schedule, a step in flight may still write to the pages of a request
            # that has ended, and this move may have been given those pages.
            self._synchronize()
        if self._followers:
            self._followers.announce_move(number, move)
        self._own_mover.start(move, partial(self._on_own_move_done, number))

    def pop_finished(self) -> list[MoveOutcome]:
        finished = []
        while outcome := self._pop_outcome():
            number, succeeded = outcome
            self._outcomes[number].append(succeeded)
            if len(self._outcomes[number]) == self._num_ranks:
                by_item = zip(*self._outcomes.pop(number), strict=True)
                finished.append((number, list(map(all, by_item))))
        return finished

    def _pop_outcome(self) -> MoveOutcome | None:
        if self._own_outcomes:
            return self._own_outcomes.popleft()
        return self._followers.pop_move_outcome() if self._followers else None

    def _on_own_move_done(self, number: int, succeeded: list[bool]) -> None:
        self._own_outcomes.append((number, succeeded))
        self._wake()
