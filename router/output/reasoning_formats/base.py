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
        self.has_thought = (
            False  # Whether the model has thought since the parser last cleared this.
        )

    def begin_thoughts(self) -> None:
        self.phase, self.has_thought = Phase.THOUGHTS, True


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply has the form `opener THOUGHTS closer after_thoughts answer_opener ANSWER`."""

    opener: str
    closer: str
    markers: tuple[str, ...]  # The parts of the format's text that may be special tokens.
    # Sorts the text into the parts. When it returns, all the rest of the text is the answer.
    read_reply: Callable[["Reasoning", TextReader, ReplyParts], Reading[None]]
    after_thoughts: str = ""
    answer_opener: str = ""  # Comes before an answer that is text, but not before a tool call.


@dataclass(frozen=True)
class Reasoning:
    """How the replies to one request may think."""

    format: ReasoningFormat
    first_phase: Phase  # Where the prompt leaves the model.
    # Whether newlines after the thoughts belong to the answer, as they do if a regex must match it.
    answer_is_verbatim: bool = False
