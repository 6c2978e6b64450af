"""Streams whose grammar has yet to read their newest token, and to compute their next mask."""

from collections.abc import Iterator

from kvrelay.engine.scheduler.request import Request

STEP_BUDGET_S = 0.03


class MaskQueue:
    """Bounds the time that one step spends on masks.

    Most masks take microseconds, but some patterns take 0.1 s for each token of each choice. A
    stream whose mask is left for a later step sits out until then, and the others go on.
    """

    def __init__(self) -> None:
        self._costs_s: dict[Request, float] = {}  # As expected. Oldest request first.

    def add(self, request: Request) -> None:
        assert request.matcher is not None
        self._costs_s[request] = request.matcher.recent_cost_s

    def discard(self, request: Request) -> None:
        self._costs_s.pop(request, None)

    def update_some(self) -> Iterator[Request]:
        """Updates the cheapest masks within the budget, then the oldest so that none starves."""
        spent_s = 0.0
        for request in sorted(self._costs_s, key=self._costs_s.__getitem__):
            if spent_s >= STEP_BUDGET_S:
                break
            spent_s += self._update(request)
            yield request
        if oldest := next(iter(self._costs_s), None):
            self._update(oldest)
            yield oldest

    def _update(self, request: Request) -> float:
        assert request.matcher is not None
        del self._costs_s[request]
        request.update_mask()
        return request.matcher.last_cost_s
