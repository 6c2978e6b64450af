"""The scheduling policy: which waiting request starts next, and which running one is retracted.

The most urgent request goes first (`urgency.py`). Among equally urgent ones, the policy shares a
worker among *groups*. A group is all the choices and prompts of one API request, so a request with
`n=128` gets the same share of a busy worker as one with `n=1`.

To *retract* a running request is to take its pages and queue it again, as in SGLang. That happens
when pages run out, or when a waiting request *preempts* the running one. A *pass* is one
run of `candidates`. A request that fails to start in a pass is *blocked*, and each request that
starts after it in that pass *overtakes* it.
"""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import Generic

from kvrelay.cache.layout import pages_for
from kvrelay.engine.scheduler.policy.fair_queue import FairQueue
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.policy.schedulable import RequestT
from kvrelay.engine.scheduler.policy.urgency import Urgency, UrgencyRanking

# Once this many requests have overtaken a blocked one, later requests wait until that one starts.
MAX_OVERTAKES = 16
# At most this many waiting requests may fail to start in one step. Each try walks the prefix tree.
_MAX_FAILED_TRIES = 16
# In one step, the policy looks up at most this many requests in the prefix tree, to see whether a
# shared prefix may let them fit. The rest are judged by their whole length.
_MAX_PREFIX_LOOKUPS = 64


class WaitReason(Enum):
    """Why a waiting request did not start."""

    # As many requests are running as --max-running-requests or --itl-target allows.
    NO_SLOT = auto()
    NO_PAGES = auto()
    NOT_YET = auto()  # The request waits for a fetch from a lower tier, or for earlier prefills.


@dataclass
class _WaitHistory:
    """The history of a waiting request that was retracted, or has failed to start."""

    since: int  # When the wait began, as a value of `FairSharePolicy._ticks`.
    was_retracted: bool = False
    overtakes: int = 0  # Requests that have started while this one was blocked.
    has_preempted: bool = False
    preempted_in_vain: bool = False  # Whether the request still did not fit after it preempted.


# A group's place in the queue: its first request's urgency, its running requests, and its turn.
_Place = tuple[Urgency, int, int, Hashable]


class FairSharePolicy(Generic[RequestT]):
    """Orders the scheduler's queue and its prompts, and picks whom to preempt.

    Among equally urgent requests, the group with the fewest running requests goes first. The policy
    changes no request.
    """

    def __init__(
        self,
        pacer: Pacer,
        num_pages: int,
        page_size: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`pacer` predicts how long prompts take, and `num_pages` is the size of the pool."""
        self.waiting = FairQueue[RequestT]()
        self.ranking = UrgencyRanking[RequestT](pacer, clock)
        self._num_pages = num_pages
        self._page_size = page_size
        self._ticks = count()  # A logical clock, which orders the starts of requests and of waits.
        self._started_at: dict[RequestT, int] = {}  # Each running request's start, oldest first.
        self._num_running: Counter[Hashable] = Counter()  # Only groups that run a request.
        self._num_running_by_team: Counter[str] = Counter()
        # The running requests that ageing has let start. No request may preempt them.
        self._protected: set[RequestT] = set()
        self._waits: dict[RequestT, _WaitHistory] = {}
        # The requests that have failed to start in this pass.
        self._blocked: dict[RequestT, WaitReason] = {}
        # A cache of the waiting groups' order, with the `ranking.version` that it was sorted for.
        # Reset to None whenever a request is queued, started or removed.
        self._order: tuple[int, list[_Place]] | None = None

    def add(self, request: RequestT) -> None:
        """Queues a new request."""
        self.waiting.append(request)
        self.ranking.add(request)
        self._order = None

    def add_retracted(self, request: RequestT) -> None:
        """Queues a retracted request, and gives its group the next turn in the queue."""
        self.waiting.prepend(request)
        self.ranking.add(request)
        self._waits[request] = _WaitHistory(next(self._ticks), was_retracted=True)
        self._order = None

    def remove(self, request: RequestT) -> None:
        """Forgets a request that waits, or that has stopped running."""
        self._waits.pop(request, None)
        self._blocked.pop(request, None)
        self._protected.discard(request)
        self.ranking.remove(request)
        self._order = None
        if request in self.waiting:
            self.waiting.remove(request)
        elif self._started_at.pop(request, None) is not None:
            self._num_running_by_team -= Counter([request.team])
            self._num_running[request.group] -= 1
            if not self._num_running[request.group]:
                del self._num_running[request.group]

    def note_prompt_finished(self, request: RequestT) -> None:
        """Records that a started request has no prompt left to compute on this worker."""
        self.ranking.remove(request, has_finished_prompt=True)

    def by_urgency(self, requests: Sequence[RequestT]) -> list[RequestT]:
        """The requests, most urgent first. Equally urgent ones keep their order."""
        self.ranking.refresh()
        return sorted(requests, key=self.ranking.urgency)

    def ahead_of(self, request: RequestT, others: Sequence[RequestT]) -> list[RequestT]:
        """The requests in `others` that are at least as urgent as `request`.

        A tie goes to `others`, because callers pass requests that are already scheduled.
        """
        urgency = self.ranking.urgency
        own = urgency(request)
        return [other for other in others if urgency(other) <= own]

    def candidates(self, num_held_pages: Callable[[RequestT], int]) -> Iterator[RequestT]:
        """The waiting requests to try in this step. Call `note_started` or `note_blocked` on each.

        Later requests may overtake a blocked request, until `_ends_pass` says that they must wait.
        `num_held_pages` counts the pages of a request's prefix that running requests hold.
        """
        self._blocked = {}
        # For each request that found too few pages in this pass: all the pages that it needs,
        # and how many of those are new, which means that no running request holds them.
        too_large: list[tuple[int, int]] = []
        lookups = count()
        for request in self._in_order():
            num_pages = self._num_pages_at_start(request)
            # Skip a request that needs at least as many pages as a blocked one, both in total and
            # in new pages: it cannot fit either. A request whose group is running is always tried.
            refused_new_pages = [num_new for num_all, num_new in too_large if num_all <= num_pages]
            if refused_new_pages and request.group not in self._num_running:
                num_held = num_held_pages(request) if next(lookups) < _MAX_PREFIX_LOOKUPS else 0
                if num_pages - num_held >= min(refused_new_pages):
                    continue
            yield request
            if reason := self._blocked.get(request):
                if len(self._blocked) >= _MAX_FAILED_TRIES or self._ends_pass(request, reason):
                    return
                if reason is WaitReason.NO_PAGES:
                    too_large.append((num_pages, num_pages - num_held_pages(request)))

    def note_started(self, request: RequestT) -> None:
        """Records that a candidate has started, and has overtaken this pass's blocked requests."""
        self.waiting.take_turn(request)
        self._waits.pop(request, None)
        self._started_at[request] = next(self._ticks)
        self._num_running[request.group] += 1
        self._num_running_by_team[request.team] += 1
        self.ranking.charge_team(request)
        if request is self.ranking.aged:
            self._protected.add(request)
        self._order = None
        for overtaken in self._blocked:
            self._waits[overtaken].overtakes += 1

    def note_blocked(self, request: RequestT, reason: WaitReason) -> None:
        """Records that a candidate could not start."""
        wait, self._blocked[request] = self._wait_of(request), reason
        wait.preempted_in_vain |= wait.has_preempted and reason is not WaitReason.NOT_YET

    def may_preempt(self, request: RequestT, running: RequestT) -> bool:
        """Whether the waiting `request` may take the place of `running`.

        A lower priority number wins. At equal priority, the swap must even out the numbers of
        running requests of the two teams or, within one team, of the two groups.
        """
        if running in self._protected:
            return False
        priority, other = request.priority, running.priority
        if request.team != running.team:  # A negative priority counts only within a team.
            priority, other = max(priority, 0), max(other, 0)
        if priority != other:
            return priority < other
        # If the counts of running requests differ by only 1, preempting would just swap them.
        if request.team != running.team:
            by_team = self._num_running_by_team
            return by_team[running.team] > by_team[request.team] + 1
        return self._num_running[running.group] > self._num_running[request.group] + 1

    def may_preempt_any(self, request: RequestT) -> bool:
        """Whether `may_preempt` holds for `request` and at least one running request."""
        return any(self.may_preempt(request, running) for running in self._started_at)

    def choose_preempted(self, request: RequestT) -> RequestT | None:
        """The running request that must make room for the waiting `request`, if any must."""
        wait = self._wait_of(request)
        if wait.preempted_in_vain and not self._is_starving(request):
            return None
        victims = [r for r in self._started_at if self.may_preempt(request, r) and r.can_resume]
        wait.has_preempted |= bool(victims)
        return self.choose_retracted(victims) if victims else None

    def choose_retracted(self, running: Sequence[RequestT]) -> RequestT:
        """Picks the request to retract, from `running`, which is oldest first.

        Background work goes first. Then goes the youngest request of the team and the group with
        the most running requests.
        """
        by_team, by_group = self._num_running_by_team, self._num_running
        return max(
            reversed(running),
            key=lambda r: (max(r.priority, 0), by_team[r.team], r.priority, by_group[r.group]),
        )

    def _in_order(self) -> Iterator[RequestT]:
        """Yields each group's first waiting request, and the group's next if the first starts."""
        groups, ranking = self.waiting.groups, self.ranking

        def first_of(group: Hashable) -> RequestT:
            aged = ranking.aged
            if aged is not None and aged.group == group and aged in self.waiting:
                return aged  # A retracted request of the group may be queued ahead of it.
            return groups[group][0]

        def place_of(group: Hashable, turn: int) -> _Place:
            return ranking.urgency(first_of(group)), self._num_running[group], turn, group

        ranking.refresh()
        if self._order is None or self._order[0] != ranking.version:
            self._order = ranking.version, sorted(place_of(g, n) for n, g in enumerate(groups))
        heap = self._order[1].copy()  # A sorted list is a heap.
        later_turns = count(len(heap))
        while heap:
            group = heapq.heappop(heap)[-1]
            yield (request := first_of(group))
            if group in groups and request not in self.waiting:
                heapq.heappush(heap, place_of(group, next(later_turns)))

    def _ends_pass(self, blocked: RequestT, reason: WaitReason) -> bool:
        """Whether the requests behind a blocked one must wait too."""
        wait = self._waits[blocked]
        if reason is WaitReason.NO_SLOT and not self.may_preempt_any(blocked):
            # No later request can get a slot either. The exception is when `blocked` is first only
            # through ageing: a later request may have the priority to preempt.
            return blocked is not self.ranking.aged or wait.overtakes >= MAX_OVERTAKES
        awaits_preempted_pages = wait.has_preempted and not wait.preempted_in_vain
        is_due_to_resume = wait.was_retracted and self._fits_beside_older(blocked)
        return is_due_to_resume or awaits_preempted_pages or self._is_starving(blocked)

    def _is_starving(self, request: RequestT) -> bool:
        """Whether the request has been overtaken so often that later requests must wait for it."""
        return self._waits[request].overtakes >= MAX_OVERTAKES and self._fits_beside_older(request)

    def _fits_beside_older(self, request: RequestT) -> bool:
        """Whether the request would fit beside the requests that ran when its wait began.

        If not, one of those older requests must end first, and holding back newer ones is no help.
        """
        wait = self._waits[request]
        held = sum(r.num_pages for r, at in self._started_at.items() if at < wait.since)
        return held + self._num_pages_at_start(request) <= self._num_pages

    def _num_pages_at_start(self, request: RequestT) -> int:
        return pages_for(request.num_tokens_at_start, self._page_size)

    def _wait_of(self, request: RequestT) -> _WaitHistory:
        if request not in self._waits:
            self._waits[request] = _WaitHistory(next(self._ticks))
        return self._waits[request]
