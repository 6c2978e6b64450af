"""The n-gram drafter, also known as prompt lookup.

The drafter finds an earlier occurrence of a request's last tokens, and proposes what followed it.
A match's *distance* is the number of tokens by which it precedes those last tokens.
"""

from array import array
from collections.abc import Sequence

from kvrelay.engine.speculation.base import DraftRequest

_TOKEN_BYTES = array("i").itemsize
_MIN_MATCH = 2  # The fewest last tokens that must have occurred before, for a draft to be made.
_MATCH_LENGTHS = (_MIN_MATCH, 3, 4, 6, 10, 16)  # The lengths that are searched for, in turn.
_RECENT_TOKENS = 4096  # This many of the newest tokens are searched at every step.
# A longer history is searched in windows of this many tokens, one window at each step.
_WINDOW_TOKENS = 16384
_COPIED_PER_STEP = 32768  # The most prompt tokens that `catch_up` reads, over all requests.
_MAX_LAG = 1024  # `propose` itself reads up to this many new tokens of a request.


class NgramDrafter:
    """A `Drafter` that finds a request's last tokens earlier in its own prompt or output.

    It keeps four bytes for each token of a running request, and no index. No request's draft
    depends on another request's text.
    """

    def __init__(self) -> None:
        self._histories: dict[DraftRequest, _History] = {}

    def catch_up(self, requests: Sequence[DraftRequest]) -> None:
        budget = _COPIED_PER_STEP
        for request in requests:
            if (history := self._histories.get(request)) is None:
                history = self._histories[request] = _History(request.tokens)
            if history.lag > _MAX_LAG:
                budget -= history.read(budget)

    def propose(self, requests: Sequence[DraftRequest], limits: Sequence[int]) -> list[list[int]]:
        histories = self._histories
        return [histories[r].draft(limit) for r, limit in zip(requests, limits, strict=True)]

    def release(self, request: DraftRequest) -> None:
        self._histories.pop(request, None)


class _History:
    """One request's tokens as bytes, which `bytearray.rfind` searches at the speed of C."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._bytes = bytearray()
        self._distance = 0  # How far back the last draft was copied from.
        self._window_stop = 0  # The end of the older tokens that the next search covers.

    @property
    def lag(self) -> int:
        """The number of the request's tokens that are not yet copied into `_bytes`."""
        return len(self._tokens) - len(self._bytes) // _TOKEN_BYTES

    def read(self, limit: int) -> int:
        """Reads up to `limit` more tokens, and returns how many."""
        start = len(self._bytes) // _TOKEN_BYTES
        new = array("i", self._tokens[start : start + limit])
        self._bytes += new
        return len(new)

    def draft(self, limit: int) -> list[int]:
        if self.lag > _MAX_LAG:
            return []
        self.read(_MAX_LAG)
        if not (distance := self._find_distance()):
            return []
        self._distance = distance
        start = len(self._tokens) - distance
        # If fewer than `limit` tokens follow the match, the text is a loop, so repeat those tokens.
        return (self._tokens[start : start + limit] * -(-limit // distance))[:limit]

    def _find_distance(self) -> int:
        """How far back the longest match of the last tokens is, or 0 if there is no match.

        Among equal matches, the one that the last draft came from wins, and then the latest one.
        """
        length = len(self._tokens)
        best = self._distance, self._match_length(self._distance)
        recent = max(length - _RECENT_TOKENS, 0)
        best = self._search(recent, length - 1, best)
        if recent and best[1] < _MATCH_LENGTHS[-1]:
            stop = self._window_stop or recent
            self._window_stop = max(stop - _WINDOW_TOKENS, 0)
            best = self._search(self._window_stop, stop + _MATCH_LENGTHS[-1], best)
        return best[0] if best[1] else 0

    def _match_length(self, distance: int) -> int:
        """The longest of `_MATCH_LENGTHS` for which the last tokens match at `distance`, or 0."""
        tokens = self._tokens
        for count in reversed(_MATCH_LENGTHS if distance else ()):
            if tokens[-count:] == tokens[-count - distance : -distance]:
                return count
        return 0

    def _search(self, start: int, stop: int, best: tuple[int, int]) -> tuple[int, int]:
        """Improves on `best`, a distance and a match length, with a match in tokens[start:stop]."""
        data, end = self._bytes, stop * _TOKEN_BYTES
        for count in _MATCH_LENGTHS:
            if count <= best[1]:
                continue
            needle = data[-count * _TOKEN_BYTES :]
            at = data.rfind(needle, start * _TOKEN_BYTES, end)
            if at < 0 or at % _TOKEN_BYTES:  # A match that splits tokens is rare, and is no match.
                break
            end = at + len(needle)  # A longer match ends with this one, so it cannot end later.
            best = (len(data) - end) // _TOKEN_BYTES, count
        return best
