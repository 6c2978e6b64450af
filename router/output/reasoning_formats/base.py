"""The description of a reasoning format, from which both its parser and its grammar are built."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.router.output.text_reader import Reading, TextCollector, TextReader


class Phase(Enum):
    """The part of its reply that a model is writing."""

    UNDECIDED = auto()  # Thoughts or the answer may come next.
    THOUGHTS = auto()
    ANSWER = auto()


class ReplyParts:
    """The thoughts and the answer into which a format sorts one reply's text."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self.thoughts = TextCollector()
        self.answer: list[str] = []
        # Whether the phase was `THOUGHTS` at any time during the current `ReasoningParser.add`.
        self.has_thought = False

    def begin_thoughts(self) -> None:
        self.phase, self.has_thought = Phase.THOUGHTS, True


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply has the form `opener THOUGHTS closer after_thoughts answer_opener ANSWER`."""

    opener: str
    closer: str
    markers: tuple[str, ...]  # The parts of the format's text that may be special tokens.
    # Sorts the text into `ReplyParts`. Once this parser returns, all further text is the answer.
    read_reply: Callable[["Reasoning", TextReader, ReplyParts], Reading[None]]
    after_thoughts: str = ""
    answer_opener: str = ""  # Comes before an answer that is text, but not before a tool call.


@dataclass(frozen=True)
class Reasoning:
    """One request's settings for parsing thoughts, shared by its parsers and its grammar."""

    format: ReasoningFormat
    first_phase: Phase  # The phase at the reply's first token, judged from the prompt's end.
    # Whether newlines after the thoughts belong to the answer, as they do if a regex must match it.
    answer_is_verbatim: bool = False
