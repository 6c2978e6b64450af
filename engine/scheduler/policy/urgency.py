"""Ranks a worker's requests by priority, by their teams' recent use, and by their deadlines.

A request is *pending* until this worker has computed its prompt. Its *deadline* is its arrival plus
the TTFT target. All requests have the same target, so the order of deadlines is that of arrivals.

*Ageing* prevents starvation: see `MAX_PASSED_OVER`. The request that ageing puts first is *aged*.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Generic, NamedTuple

from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.policy.schedulable import RequestT

# Ageing: once this many prompts have finished ahead of the oldest request, and its deadline has
# passed, that request goes first among its team's requests.
MAX_PASSED_OVER = 8
_USAGE_HALF_LIFE_S = 30.0
# A team is charged a request's prompt tokens, plus this many as a guess at the request's output.
_OUTPUT_USAGE_TOKENS = 128
# A team with this many pending requests has a *backlog*. When a backlog begins, the team's usage is
# raised to the highest of any team, so that earlier idle time does not put a flood ahead of others.
_BACKLOG_REQUESTS = 3
_REFRESH_INTERVAL_S = 0.05


class Urgency(NamedTuple):
    """A request's rank. The request with the lower tuple goes first."""

    # The priority if that is above 0, and otherwise 0. So background work yields to every team,
    # but a negative priority goes ahead only of the requests of its own team.
    background_level: int
    team_rank: int  # Lower for a team with less recent use of this worker, and 0 with none.
    # False sorts first, so the aged request leads its team. Its `background_level` is always 0.
    is_not_aged: bool
    priority: int
    is_late: bool  # The request will miss its deadline, or would make several others miss theirs.

    @property
    def is_postponed(self) -> bool:
        """Whether the request should leave room for those that can still meet their deadlines."""
        return self.is_late and self.is_not_aged


class UrgencyRanking(Generic[RequestT]):
    """Gives each request its `Urgency`. `FairSharePolicy` breaks the ties."""

    def __init__(self, pacer: Pacer, clock: Callable[[], float]) -> None:
        self.version = 0  # Goes up whenever the urgency of a pending request may have changed.
        self.aged: RequestT | None = None  # The request that ageing has put first.
        self._pacer = pacer
        self._clock = clock
        # These two dicts are ordered sets, oldest first. The second has the pending requests that
        # await their first token, and whose deadline had not passed at the last `refresh`.
        self._pending: dict[RequestT, None] = {}
        self._before_deadline: dict[RequestT, None] = {}
        self._late: set[RequestT] = set()
        self._times_passed_over = 0  # Prompts that have finished ahead of the oldest pending one.
        self._usage: dict[str, float] = {}  # Each team's charged tokens, with exponential decay.
        self._team_ranks: dict[str, int] = {}
        self._num_pending_by_team: Counter[str] = Counter()
        self._refreshed_s = clock()
        self._is_stale = False

    def __len__(self) -> int:
        return len(self._pending)

    def urgency(self, request: RequestT) -> Urgency:
        level, team_rank, priority = self._priority_class(request)
        is_not_aged = request is not self.aged
        level = level if is_not_aged else 0
        return Urgency(level, team_rank, is_not_aged, priority, request in self._late)

    def add(self, request: RequestT) -> None:
        """Marks a request as pending. A second call does nothing."""
        if request not in self._pending:
            self._pending[request] = None
            self._num_pending_by_team[request.team] += 1
            if self._num_pending_by_team[request.team] == _BACKLOG_REQUESTS:
                self._usage[request.team] = max(self._usage.values(), default=0.0)
            if not request.has_output:
                self._before_deadline[request] = None
            self._is_stale = True

    def remove(self, request: RequestT, *, has_finished_prompt: bool = False) -> None:
        """Marks a request as no longer pending. Does nothing if the request is not pending."""
        if request not in self._pending:
            return
        if request is next(iter(self._pending)):
            self._times_passed_over = 0
        else:
            self._times_passed_over += has_finished_prompt
        del self._pending[request]
        self._num_pending_by_team -= Counter([request.team])
        self._before_deadline.pop(request, None)
        self._late.discard(request)
        if request is self.aged:
            self.aged = None
        self._is_stale = True

    def charge_team(self, request: RequestT) -> None:
        """Adds a starting request's tokens to its team's use of this worker."""
        start, stop = request.prompt_left
        usage = self._usage.get(request.team, 0.0)
        self._usage[request.team] = usage + stop - start + _OUTPUT_USAGE_TOKENS
        self._is_stale = True

    def refresh(self) -> None:
        """Brings the ranking up to date with the time and the prompts' progress."""
        now_s = self._clock()
        if not self._is_stale and now_s - self._refreshed_s < _REFRESH_INTERVAL_S:
            return
        before = self._team_ranks, self.aged
        self._rank_teams(now_s - self._refreshed_s)
        self._refreshed_s, self._is_stale = now_s, False
        lateness_changed = self._mark_late(now_s)
        if self._times_passed_over >= MAX_PASSED_OVER:
            oldest = next(iter(self._pending), None)
            self.aged = None if oldest in self._before_deadline else oldest
        self.version += lateness_changed or before != (self._team_ranks, self.aged)

    def _priority_class(self, request: RequestT) -> tuple[int, int, int]:
        """A request's `background_level`, `team_rank` and `priority`, as in `Urgency`."""
        return max(request.priority, 0), self._team_ranks.get(request.team, 0), request.priority

    def _rank_teams(self, elapsed_s: float) -> None:
        kept = 0.5 ** (elapsed_s / _USAGE_HALF_LIFE_S)
        self._usage = {team: used * kept for team, used in self._usage.items() if used * kept >= 1}
        by_usage = sorted(self._usage, key=self._usage.__getitem__)
        self._team_ranks = {team: rank for rank, team in enumerate(by_usage, 1)}

    def _mark_late(self, now_s: float) -> bool:
        """Marks as few requests late as lets all the others meet their deadlines.

        This is the Moore-Hodgson algorithm: go through the prompts by deadline, and whenever one
        would finish too late, postpone the longest so far. Returns whether any mark has changed.
        """
        pacing, late = self._pacer.pacing, set()
        candidates = sorted(
            self._before_deadline, key=lambda r: (self._priority_class(r), r.arrival_s)
        )
        # The first token comes one step after the prompt's last chunk.
        finish_s = now_s + pacing.first_token_step_s
        for _, requests in groupby(candidates, self._priority_class):
            class_start_s = finish_s
            longest_first: list[tuple[float, int, RequestT]] = []
            for index, request in enumerate(requests):
                deadline_s = request.arrival_s + pacing.ttft_target_s
                time_s = pacing.prompt_s(*request.prompt_left)
                if deadline_s < now_s:
                    del self._before_deadline[request]
                if deadline_s < class_start_s + time_s:  # Late even if first in its class.
                    late.add(request)
                    continue
                heapq.heappush(longest_first, (-time_s, -index, request))
                finish_s += time_s
                if deadline_s < finish_s:
                    negative_time_s, _, longest = heapq.heappop(longest_first)
                    finish_s += negative_time_s
                    late.add(longest)
        changed = late ^ self._late.intersection(candidates)
        self._late ^= changed
        return bool(changed)
