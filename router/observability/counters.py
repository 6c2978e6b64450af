"""The counts that the dispatcher keeps, for `/metrics` and `/cluster`."""

from dataclasses import dataclass


@dataclass
class DispatchCounters:
    """The requests in a router now, and its totals since it started."""

    in_flight: int = 0  # Each of a request's choices counts as one request.
    failovers: int = 0  # Times that a choice failed on a worker and was retried.
    given_up: int = 0  # Choices that ran out of retries or of time.
    # Times that a choice was routed without a prefill worker, in a cluster that should have some.
    prefill_fallbacks: int = 0

    def totals(self) -> dict[str, int]:
        return {
            "failovers": self.failovers,
            "given_up": self.given_up,
            "prefill_fallbacks": self.prefill_fallbacks,
        }
