"""Token ids to text, one at a time, up to the first stop string."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 16


class Detokenizer:
    """Decodes only the last few tokens each time, so a token costs the same however late."""

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: Sequence[int] = ()) -> None:
        """With `prompt_ids`, the text continues the prompt's, leading space and all."""
        self._decode = decode
        # Some tokenizers spell a token differently at the start, so earlier ones stay in view.
        # They must start with a whole character, or some spoil every byte that follows.
        tails = [list(prompt_ids[-count:]) for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS)]
        self._window = next((t for t in tails if not decode(t).startswith(_UNFINISHED)), tails[0])
        self._num_context = len(self._window)
        self._emitted = len(decode(self._window))  # Characters of the window's text.

    def add(self, token: int) -> str:
        """Holds back a character whose bytes are not all here."""
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(_UNFINISHED):
            return self._advance(text)
        if len(self._window) - self._num_context < _MAX_PENDING_TOKENS:
            return ""
        # A run of invalid bytes. Only its last three can still become a character.
        new = text[self._emitted : -1]
        self._window = self._window[-_CONTEXT_TOKENS:]
        self._num_context = len(self._window)
        self._emitted = len(self._decode(self._window)) - 1
        return new

    def flush(self) -> str:
        return self._advance(self._decode(self._window))

    def _advance(self, text: str) -> str:
        new = text[self._emitted :]
        if new:
            del self._window[: self._num_context]
            text = self._decode(self._window)
        elif len(self._window) > self._num_context and not self._decode(self._window[-1:] * 2):
            # A hidden special token. A space that is dropped only at the start stays in view.
            self._window.pop()
        self._num_context, self._emitted = len(self._window), len(text)
        return new


class StopStrings:
    """Passes text on, but holds back an ending that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, shows_stop: bool = False) -> None:
        self._shows_stop = shows_stop
        self._stops = sorted(stop for stop in stops if stop)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self._hidden: set[int] = set()  # Places in the held text that belong to special tokens.
        self.stopped = False

    def add_hidden(self, text: str, *, may_stop: bool = True) -> str:
        """Takes the text of a special token that the output leaves out.

        That text counts only if a stop string contains it, and is shown only as part of one.
        """
        if not any(text in stop for stop in self._stops):
            return ""
        self._hidden.update(range(len(self._held), len(self._held) + len(text)))
        return self.add(text, may_stop=may_stop)

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Only a stop string that ends in this text counts, and only if it `may_stop`."""
        if not (self._held or self._hidden) and self._initials.isdisjoint(text):
            return text
        num_old, text = len(self._held), self._held + text
        if may_stop:
            places = ((text.find(s, max(num_old - len(s) + 1, 0)), len(s)) for s in self._stops)
            if found := [(at + size * self._shows_stop, at) for at, size in places if at >= 0]:
                self.stopped, (end, start) = True, min(found)
                return self._release(text[:start], start) + text[start:end]
        # A position that fails is passed on, so none is tried in vain twice.
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text, at)), len(text))
        return self._release(text, safe)

    def _release(self, text: str, count: int) -> str:
        """Returns the first `count` characters, less the hidden ones, and holds the rest."""
        released, self._held = text[:count], text[count:]
        if self._hidden:
            released = "".join(c for at, c in enumerate(released) if at not in self._hidden)
            self._hidden = {at - count for at in self._hidden if count <= at < len(text)}
        return released

    def _begins_a_stop(self, text: str, at: int) -> bool:
        if text[at] not in self._initials:
            return False
        nearest = bisect_left(self._stops, ending := text[at:])
        return nearest < len(self._stops) and self._stops[nearest].startswith(ending)

    def flush(self) -> str:
        return self._release(self._held, len(self._held))
