"""A team's `tokens-per-minute`, as a leaky bucket."""

from collections.abc import Callable


class TokenBudget:
    """A count of the tokens that a team has used, which falls by `tokens_per_minute` a minute.

    An output's length is not known in advance, and no stream is cut off. So a team can use more
    than its limit, and then waits longer before its next request.
    """

    def __init__(self, tokens_per_minute: int, clock: Callable[[], float]) -> None:
        self.tokens_per_minute = tokens_per_minute
        self._clock = clock
        self._used = 0.0
        self._updated_s = clock()

    def wait_s(self, num_tokens: int) -> float:
        """Seconds until the limit allows `num_tokens` more, or until the count is 0 if sooner."""
        self.charge(0)
        room = max(self.tokens_per_minute - num_tokens, 0)
        return max(self._used - room, 0) * 60 / self.tokens_per_minute

    def charge(self, num_tokens: int) -> None:
        """Count tokens as used. A negative number is a refund."""
        now_s = self._clock()
        forgotten = (now_s - self._updated_s) * self.tokens_per_minute / 60
        self._used = max(max(self._used - forgotten, 0) + num_tokens, 0)
        self._updated_s = now_s
