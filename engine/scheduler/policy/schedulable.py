"""What the scheduling policy reads of a request.

The policy knows no other type of request, so that the simulator can run it on requests of its own.
"""

from collections.abc import Hashable
from typing import Protocol, TypeVar


class Schedulable(Protocol):
    """One choice (one of the `n` outputs) of an API request. Must be hashable by identity."""

    @property
    def group(self) -> Hashable:
        """Equal for all choices and prompts of one API request."""

    @property
    def team(self) -> str:
        """The team whose API key sent the request. Empty if the cluster has no teams."""

    @property
    def priority(self) -> int:
        """Lower goes first, and 0 is the default. A request above 0 is *background* work."""

    @property
    def arrival_s(self) -> float:
        """When the request reached its router, on the policy's clock."""

    @property
    def has_output(self) -> bool:
        """Whether the client has had its first token, so that no TTFT deadline is left to meet."""

    @property
    def prompt_left(self) -> tuple[int, int]:
        """The range (start, stop) of prompt positions that this worker has yet to schedule."""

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
