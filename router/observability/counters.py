"""The counts that admission and the dispatcher keep, for `/metrics` and `/cluster`."""

from dataclasses import dataclass, field


@dataclass
class DispatchCounters:
    """The requests in a router now, and its totals since it started."""

    in_flight: int = 0  # Each of a request's choices counts as one request.
    in_flight_by_team: dict[str, int] = field(default_factory=dict)  # No team is listed with 0.
    failovers: int = 0  # Times that a choice failed on a worker and was retried.
    given_up: int = 0  # Choices that ran out of retries or of time.
    # Times that a choice was routed without a prefill worker, in a cluster that should have some.
    prefill_fallbacks: int = 0

    def add_in_flight(self, team: str, count: int) -> None:
        """Count a team's requests as they enter the router, or leave it if `count` is negative."""
        self.in_flight += count
        if held := self.in_flight_by_team.pop(team, 0) + count:
            self.in_flight_by_team[team] = held

    def totals(self) -> dict[str, int]:
        return {
            "failovers": self.failovers,
            "given_up": self.given_up,
            "prefill_fallbacks": self.prefill_fallbacks,
        }
