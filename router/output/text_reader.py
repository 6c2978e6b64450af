"""Lets a parser read text that is still arriving as if all of the text were there.

A parser is a generator that calls the reader's methods with `yield from`. A method yields while its
result depends on text that has not arrived, and the parser's owner resumes the parser after each
`feed`. So the way in which the text is cut into chunks cannot change what a parser reads.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
# A parser in progress. It yields while it waits for more text, and then returns its result.
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]  # Takes a text in pieces.

_WHITESPACE = re.compile(r"\s*")


class UnexpectedTextError(Exception):
    """The text does not have the form that the parser expects."""


class TextEndedError(UnexpectedTextError):
    """The text ended where the parser needed more."""


class TextReader:
    """A position in a growing text. Text that has been read is kept only after a `mark`.

    To *read* text is to move the position past it. The `copy_*` methods also give that text to a
    `Sink` as it arrives.
    """

    def __init__(self) -> None:
        self.position = 0  # In characters, from the start of the whole text.
        self._buffer = ""
        self._at = 0  # `position`, as an index into the buffer.
        self._has_ended = False
        self._since_mark: list[str] | None = None

    def feed(self, text: str, *, is_last: bool = False) -> None:
        self._buffer, self._at = self._buffer[self._at :] + text, 0
        self._has_ended = is_last

    def mark(self) -> None:
        """Start to keep the text that is read, for `unmark`."""
        self._since_mark = []

    def unmark(self) -> str:
        """Stop keeping text, and return what has been read since the mark."""
        text, self._since_mark = "".join(self._since_mark or ()), None
        return text

    def unread(self, text: str) -> None:
        """Move back over `text`, which must be the end of what `unmark` has just returned."""
        self.position -= len(text)
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._buffer, self._at = text + self._buffer[self._at :], 0

    def take(self, count: int) -> str:
        """Read `count` characters that are known to have arrived."""
        piece = self._buffer[self._at : self._at + count]
        self._at += count
        self.position += count
        if self._since_mark is not None and piece:
            self._since_mark.append(piece)
        return piece

    def take_all(self) -> str:
        """Read all of the text that has arrived."""
        return self.take(len(self._buffer) - self._at)

    def next_character(self) -> Reading[str]:
        """Return the next character without reading it, or raise `TextEndedError`."""
        while self._at == len(self._buffer):
            if self._has_ended:
                raise TextEndedError
            yield
        return self._buffer[self._at]

    def read_character(self) -> Reading[str]:
        yield from self.next_character()
        return self.take(1)

    def peek(self, *options: str) -> Reading[str]:
        """Return the first option that the text continues with, or "". Read nothing."""
        for option in options:
            while not self._has_ended and self._ends_within(option, self._at):
                yield
            if option and self._buffer.startswith(option, self._at):
                return option
        return ""

    def accept(self, *options: str) -> Reading[str]:
        """Read and return the first option that the text continues with, or ""."""
        return self.take(len((yield from self.peek(*options))))

    def accept_cut_off(self, *options: str) -> Reading[str]:
        """Read and return the rest of the text, if the text ends in the middle of an option."""
        if (yield from self.peek(*options)):
            return ""
        is_cut = any(self._ends_within(option, self._at) for option in options)
        return self.take_all() if is_cut else ""

    def expect(self, *options: str) -> Reading[str]:
        """Skip whitespace, then read and return one of the options, which must come next."""
        yield from self.skip_whitespace()
        if found := (yield from self.accept(*options)):
            return found
        is_cut = any(self._ends_within(option, self._at) for option in options)
        raise TextEndedError if is_cut else UnexpectedTextError

    def skip_whitespace(self) -> Reading[str]:
        return self.read_run(_WHITESPACE)

    def read_word(self, characters: re.Pattern[str]) -> Reading[str]:
        """Skip whitespace, then read a run of `characters`, which more text must follow."""
        yield from self.skip_whitespace()
        word = yield from self.read_run(characters)
        yield from self.next_character()
        return word

    def read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Like `copy_run`, but return the run."""
        pieces: list[str] = []
        yield from self.copy_run(characters, pieces.append)
        return "".join(pieces)

    def copy_run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Read the longest run of `characters`, which is a pattern of the form `[...]*`."""
        while True:
            run = characters.match(self._buffer, self._at)
            if run and run.end() > self._at:
                sink(self.take(run.end() - self._at))
            if self._at < len(self._buffer) or self._has_ended:
                return
            yield

    def copy_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Read up to the next marker, and return that marker unread. At the end, return ""."""
        find_candidates = _first_characters(markers).finditer
        while True:
            end, found = len(self._buffer), ""
            for candidate in find_candidates(self._buffer, self._at):
                at = candidate.start()
                found = next((each for each in markers if self._buffer.startswith(each, at)), "")
                may_grow = not self._has_ended and any(self._ends_within(m, at) for m in markers)
                if found or may_grow:
                    end = at
                    break
            if end > self._at:
                sink(self.take(end - self._at))
            if found or self._has_ended:
                return found
            yield

    def _ends_within(self, marker: str, at: int) -> bool:
        """Whether the buffer, from index `at` to its end, is an incomplete `marker`."""
        return len(self._buffer) - at < len(marker) and marker.startswith(self._buffer[at:])


@functools.cache
def _first_characters(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join({re.escape(marker[0]) for marker in markers}) or "(?!)")


class TextCollector:
    """Collects a parser's output, and holds back final newlines, which may belong to a marker."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._num_held_newlines = 0

    def write(self, text: str) -> None:
        if kept := text.rstrip("\n"):
            self.keep_newlines()
            self._pieces.append(kept)
        self._num_held_newlines += len(text) - len(kept)

    def keep_newlines(self) -> None:
        if self._num_held_newlines:
            self._pieces.append("\n" * self._num_held_newlines)
            self._num_held_newlines = 0

    def drop_newlines(self) -> None:
        self._num_held_newlines = 0

    def pop(self) -> str:
        """Return the text that has become certain since the last call."""
        text = "".join(self._pieces)
        self._pieces.clear()
        return text
