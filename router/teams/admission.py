"""Decides whether a request may enter the router, by its team's limits and the router's own.

Against both limits on concurrent requests, each choice of a request counts as one request.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvrelay.common.errors import InvalidRequestError, OverloadedError
from kvrelay.router.observability.counters import DispatchCounters
from kvrelay.router.teams.team import Team
from kvrelay.router.teams.token_budget import TokenBudget


class TeamLimitError(OverloadedError):
    """A team has reached one of its own limits. The request may succeed after `retry_after_s`."""

    def __init__(self, message: str, limit: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.limit = limit  # The name of the limit's field in the keys file.
        self.retry_after_s = retry_after_s


class Admission:
    """Counts each team's requests in flight and recent tokens, and enforces the limits on both.

    The counts are kept by team name, so they survive a change of the team's key or limits.
    """

    def __init__(
        self,
        max_requests: int,
        counters: DispatchCounters,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`max_requests` is --max-concurrent-requests. `counters` holds the in-flight counts."""
        self._max_requests = max_requests
        self._counters = counters
        self._clock = clock
        self._budgets: dict[str, TokenBudget] = {}

    @contextmanager
    def reserve(self, team: Team, num_choices: int = 1) -> Iterator[None]:
        """Count a request's choices as in flight for the length of the block.

        Raises `OverloadedError` if they do not fit now, or `InvalidRequestError` if they never can.
        """
        self._check_concurrency(team, num_choices)
        self._counters.add_in_flight(team.name, num_choices)
        try:
            yield
        finally:
            self._counters.add_in_flight(team.name, -num_choices)

    def charge_prompts(self, team: Team, num_tokens: int) -> Callable[[int], None]:
        """Charge a request's prompts to the team's tokens per minute, or raise `TeamLimitError`.

        Returns a function that charges the request's output tokens. A negative count is a refund.
        """
        if (limit := team.tokens_per_minute) is None:
            return lambda num_tokens: None
        budget = self._budgets.setdefault(team.name, TokenBudget(limit, self._clock))
        budget.tokens_per_minute = limit
        if wait_s := math.ceil(budget.wait_s(num_tokens)):
            raise TeamLimitError(
                f"team {team.name} has too few of its {limit} tokens-per-minute left for "
                f"{num_tokens} prompt tokens. Try again in {wait_s} s.",
                "tokens-per-minute",
                wait_s,
            )
        budget.charge(num_tokens)
        return budget.charge

    def _check_concurrency(self, team: Team, num_choices: int) -> None:
        team_limit, in_flight = team.max_concurrent_requests, self._counters.in_flight
        for limit, name in (
            (self._max_requests, "the router, whose --max-concurrent-requests"),
            (team_limit, f"team {team.name}, whose max-concurrent-requests"),
        ):
            if limit is not None and num_choices > limit:
                cause = f"{num_choices} choices can never fit in {name} is {limit}"
                raise InvalidRequestError(f"{cause}. Lower n, or split the batch.", "n")
        held = self._counters.in_flight_by_team.get(team.name, 0)
        if team_limit is not None and held + num_choices > team_limit:
            raise TeamLimitError(
                f"team {team.name} has {held} requests in the router, and its "
                f"max-concurrent-requests is {team_limit}",
                "max-concurrent-requests",
            )
        if in_flight + num_choices > self._max_requests and held + num_choices > self._share(team):
            raise OverloadedError(
                f"{in_flight} requests are in the router (--max-concurrent-requests)"
            )

    def _share(self, team: Team) -> int:
        """How many requests `team` may have in a full router: an equal share per active team.

        No running request is ended to make room. So the router holds more than its limit until
        the teams that are over their shares, and so are refused, have finished some requests.
        """
        by_team = self._counters.in_flight_by_team
        num_teams = len(by_team) + (team.name not in by_team)
        return max(self._max_requests // num_teams, 1)
