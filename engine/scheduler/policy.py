"""The scheduling policy: which waiting request starts next, and which running one gives way.

The policy shares a worker among *groups*. A group is all the choices and prompts of one API
request, so a request with `n=128` has the same claim on a busy worker as one with `n=1`.

This module knows a request only as a `Schedulable`, so that the simulator can run the same policy
as a worker's scheduler.

To *retract* a running request is to take its pages and queue it again, as in SGLang. That happens
when pages run out, or when a waiting request *preempts* it to even out the groups. A *pass* is one
run of `candidates`. A request that fails to start in a pass is *blocked*, and each request that
starts after it in that pass *overtakes* it.
"""

import heapq
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, count
from typing import Generic, Protocol, TypeVar

from kvrelay.cache.layout import pages_for

# Once this many requests have started ahead of a blocked one, the worker keeps room for it.
MAX_OVERTAKES = 16
# At most this many waiting requests may fail to start in one step. Each try walks the prefix tree.
_MAX_FAILED_TRIES = 16
# In one step, the policy looks up at most this many requests in the prefix tree, to see whether a
# shared prefix may let them fit. The rest are judged by their whole length.
_MAX_PREFIX_LOOKUPS = 64


class Schedulable(Protocol):
    """What the policy reads of a request. A request must also be hashable by its identity."""

    @property
    def group(self) -> Hashable:
        """Equal for all choices and prompts of one API request."""

    @property
    def num_tokens_at_start(self) -> int:
        """The tokens that must have pages before the request can start."""

    @property
    def num_pages(self) -> int:
        """The pages that the request holds now."""

    @property
    def can_resume(self) -> bool:
        """Whether the running request can give up its pages and go on later."""


RequestT = TypeVar("RequestT", bound=Schedulable)


class WaitReason(Enum):
    """Why a waiting request did not start."""

    NO_SLOT = auto()  # As many requests are running as --max-running-requests allows.
    NO_PAGES = auto()
    NOT_YET = auto()  # The request waits for a fetch from a lower tier, or for earlier prefills.


class FairQueue(Generic[RequestT]):
    """A queue in which groups take turns, and each group's requests go in order of arrival."""

    def __init__(self) -> None:
        self.groups: OrderedDict[Hashable, deque[RequestT]] = OrderedDict()  # In order of turn.
        self._requests: set[RequestT] = set()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request: RequestT) -> bool:
        return request in self._requests

    def __iter__(self) -> Iterator[RequestT]:
        return chain.from_iterable(self.groups.values())

    def in_turns(self) -> list[RequestT]:
        """The first request of each group, then the second of each, and so on."""
        numbered = chain.from_iterable(map(enumerate, self.groups.values()))
        return [request for _, request in sorted(numbered, key=lambda pair: pair[0])]

    def append(self, request: RequestT) -> None:
        self.groups.setdefault(request.group, deque()).append(request)
        self._requests.add(request)

    def prepend(self, request: RequestT) -> None:
        self.groups.setdefault(request.group, deque()).appendleft(request)
        self.groups.move_to_end(request.group, last=False)
        self._requests.add(request)

    def remove(self, request: RequestT) -> None:
        self._requests.remove(request)
        self.groups[request.group].remove(request)
        if not self.groups[request.group]:
            del self.groups[request.group]

    def take_turn(self, request: RequestT) -> None:
        """Removes the request, and sends the rest of its group to the back."""
        self.groups.move_to_end(request.group)
        self.remove(request)


@dataclass
class _WaitHistory:
    """The history of a waiting request that was retracted, or has failed to start."""

    since: int  # When the wait began, on the counter that also times the requests' starts.
    was_retracted: bool = False
    overtakes: int = 0  # Requests that have started while this one was blocked.
    has_preempted: bool = False
    preempted_in_vain: bool = False  # Whether the request still did not fit after it preempted.


class FairSharePolicy(Generic[RequestT]):
    """Orders the scheduler's queue, picks whom to preempt, and gives each step its token budget.

    The group with the fewest running requests goes first. The policy changes no request.
    """

    def __init__(self, chunk_size: int, num_pages: int, page_size: int) -> None:
        """`chunk_size` is the token budget of a step, and `num_pages` the size of the pool."""
        self.waiting = FairQueue[RequestT]()
        self._chunk_size = chunk_size
        self._num_pages = num_pages
        self._page_size = page_size
        self._ticks = count()
        self._started_at: dict[RequestT, int] = {}  # Each running request's start, oldest first.
        self._num_running: Counter[Hashable] = Counter()  # Only groups that run a request.
        self._waits: dict[RequestT, _WaitHistory] = {}
        # The requests that have failed to start in this pass.
        self._blocked: dict[RequestT, WaitReason] = {}

    def token_budget(self) -> int:
        """The prompt tokens that the next step may compute."""
        return self._chunk_size

    def add(self, request: RequestT) -> None:
        """Queues a new request."""
        self.waiting.append(request)

    def add_retracted(self, request: RequestT) -> None:
        """Queues a retracted request. Its group goes first among those with as many running."""
        self.waiting.prepend(request)
        self._waits[request] = _WaitHistory(next(self._ticks), was_retracted=True)

    def remove(self, request: RequestT) -> None:
        """Forgets a request that waits, or that has stopped running."""
        self._waits.pop(request, None)
        self._blocked.pop(request, None)
        if request in self.waiting:
            self.waiting.remove(request)
        elif self._started_at.pop(request, None) is not None:
            self._num_running[request.group] -= 1
            if not self._num_running[request.group]:
                del self._num_running[request.group]

    def candidates(self, num_held_pages: Callable[[RequestT], int]) -> Iterator[RequestT]:
        """The waiting requests to try in this step. Call `note_started` or `note_blocked` on each.

        A request that is blocked is overtaken by later ones, until that would starve it.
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
        """Records that a candidate has started. It has overtaken those that were blocked."""
        self.waiting.take_turn(request)
        self._waits.pop(request, None)
        self._started_at[request] = next(self._ticks)
        self._num_running[request.group] += 1
        for overtaken in self._blocked:
            self._waits[overtaken].overtakes += 1

    def note_blocked(self, request: RequestT, reason: WaitReason) -> None:
        """Records that a candidate could not start."""
        wait, self._blocked[request] = self._wait_of(request), reason
        wait.preempted_in_vain |= wait.has_preempted and reason is not WaitReason.NOT_YET

    def may_preempt(self, request: RequestT, running: RequestT) -> bool:
        """Whether giving the place of `running` to `request` makes their groups more even."""
        # With a lead of only 1, the two groups would merely swap their counts.
        return self._num_running[running.group] > self._num_running[request.group] + 1

    def may_preempt_any(self, request: RequestT) -> bool:
        """Whether `may_preempt` holds for `request` and at least one running request."""
        return max(self._num_running.values(), default=0) > self._num_running[request.group] + 1

    def choose_preempted(self, request: RequestT) -> RequestT | None:
        """The running request that must make room for the waiting `request`, if any must."""
        wait = self._wait_of(request)
        if not self.may_preempt_any(request) or (
            wait.preempted_in_vain and not self._is_starving(request)
        ):
            return None
        victims = [r for r in self._started_at if self.may_preempt(request, r) and r.can_resume]
        wait.has_preempted |= bool(victims)
        return self.choose_retracted(victims) if victims else None

    def choose_retracted(self, running: Sequence[RequestT]) -> RequestT:
        """Picks the request to retract: the youngest of the group with the most running requests.

        `running` is oldest first.
        """
        return max(reversed(running), key=lambda request: self._num_running[request.group])

    def _in_order(self) -> Iterator[RequestT]:
        """Yields each group's first waiting request, from the groups with fewest running requests.

        A group that was already running comes up again for as long as its requests start.
        """
        groups, num_running = self.waiting.groups, self._num_running
        for group in list(groups):
            if group not in num_running:
                yield groups[group][0]
        heap = [(n, age, g) for age, (g, n) in enumerate(num_running.items()) if g in groups]
        heapq.heapify(heap)
        while heap:
            _, age, group = heapq.heappop(heap)
            yield (request := groups[group][0])
            if group in groups and request not in self.waiting:
                heapq.heappush(heap, (num_running[group], age, group))

    def _ends_pass(self, blocked: RequestT, reason: WaitReason) -> bool:
        """Whether the requests behind a blocked one must wait too."""
        wait = self._waits[blocked]
        if reason is WaitReason.NO_SLOT and not self.may_preempt_any(blocked):
            return True  # No later request can get a slot either.
        keeps_room_it_made = wait.has_preempted and not wait.preempted_in_vain
        is_due_to_resume = wait.was_retracted and self._fits_beside_older(blocked)
        return is_due_to_resume or keeps_room_it_made or self._is_starving(blocked)

    def _is_starving(self, request: RequestT) -> bool:
        """Whether the request has been overtaken so often that the worker keeps room for it."""
        return self._waits[request].overtakes >= MAX_OVERTAKES and self._fits_beside_older(request)

    def _fits_beside_older(self, request: RequestT) -> bool:
        """Whether the request would fit beside those that were running when its wait began.

        If not, it has to wait for one of them to end, and holding back newer requests is no help.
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
