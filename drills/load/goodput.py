"""The one definition of a *good* request, for `kvrelay bench`, the benchmarks and the simulator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Targets:
    """The latencies, in seconds, that a good request stays within."""

    ttft_s: float
    itl_s: float  # For the longest gap between two tokens. A percentile would hide a single stall.

    def are_met(self, ttft_s: float, longest_gap_s: float) -> bool:
        return ttft_s <= self.ttft_s and longest_gap_s <= self.itl_s
