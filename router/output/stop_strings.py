"""Ends a streamed text at the first stop string, without ever showing the start of one."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    """A filter on one choice's text. It holds back trailing text that may begin a stop."""

    def __init__(self, stops: Sequence[str], *, shows_stop: bool = False) -> None:
        """With `shows_stop`, the text ends after the stop string instead of before it."""
        self.stopped = False
        self._shows_stop = shows_stop
        self._stops = sorted(stop for stop in stops if stop)
        self._first_chars = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self._hidden: set[int] = set()  # Positions in `_held` of the text from `add_hidden`.

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Take more text, and return what can be shown now.

        A stop string counts only if it ends within `text`, and only if `may_stop` is true.
        """
        if not (self._held or self._hidden) and self._first_chars.isdisjoint(text):
            return text
        num_held, text = len(self._held), self._held + text
        if may_stop:
            places = ((text.find(s, max(num_held - len(s) + 1, 0)), len(s)) for s in self._stops)
            if found := [(at + size * self._shows_stop, at) for at, size in places if at >= 0]:
                self.stopped, (end, start) = True, min(found)
                return self._release(text[:start], start) + text[start:end]
        # Release all text before the first position at which a stop string could still begin. So a
        # position that has been ruled out is never tested again.
        num_safe = next(
            (at for at in range(len(text)) if self._may_begin_stop(text, at)), len(text)
        )
        return self._release(text, num_safe)

    def add_hidden(self, text: str, *, may_stop: bool = True) -> str:
        """Like `add`, for the text of a special token that the output leaves out.

        That text counts only if a stop string contains it, and is shown only as part of one.
        """
        if not any(text in stop for stop in self._stops):
            return ""
        self._hidden.update(range(len(self._held), len(self._held) + len(text)))
        return self.add(text, may_stop=may_stop)

    def flush(self) -> str:
        """Return the text that is still held back, at the end of the output."""
        return self._release(self._held, len(self._held))

    def _release(self, text: str, count: int) -> str:
        """Return the first `count` characters without the hidden ones, and hold the rest."""
        released, self._held = text[:count], text[count:]
        if self._hidden:
            released = "".join(c for at, c in enumerate(released) if at not in self._hidden)
            self._hidden = {at - count for at in self._hidden if count <= at < len(text)}
        return released

    def _may_begin_stop(self, text: str, at: int) -> bool:
        """Whether some stop string starts with `text[at:]`."""
        if text[at] not in self._first_chars:
            return False
        nearest = bisect_left(self._stops, ending := text[at:])
        return nearest < len(self._stops) and self._stops[nearest].startswith(ending)
