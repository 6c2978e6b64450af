"""Separates a model's thoughts from its answer, as the text arrives."""

from kvrelay.router.output.reasoning_formats.base import Phase, Reasoning, ReplyParts
from kvrelay.router.output.text_reader import TextReader


class ReasoningParser:
    """Runs a reasoning format over one choice's text, and counts the tokens of the thoughts."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._reader = TextReader()
        self._parts = ReplyParts(reasoning.first_phase)
        self._reading = reasoning.format.read_reply(reasoning, self._reader, self._parts)
        self._is_rest_answer = False
        self._num_thought_tokens = 0
        self._num_undecided_tokens = 0  # Tokens that may yet spell an opener, such as `<think>`.

    @property
    def is_thinking(self) -> bool:
        return self._parts.phase is Phase.THOUGHTS

    def add(self, text: str, *, is_last: bool = False) -> str:
        """Take one token's text, or the text that is left at the end. Return more of the answer."""
        if self._is_rest_answer:
            return text
        parts = self._parts
        parts.has_thought = parts.phase is Phase.THOUGHTS
        self._reader.feed(text, is_last=is_last)
        try:
            next(self._reading)
        except StopIteration:
            self._is_rest_answer = True
            parts.answer.append(self._reader.take_all())
        self._num_undecided_tokens += not is_last
        if parts.has_thought:
            self._num_thought_tokens += self._num_undecided_tokens
        if parts.has_thought or parts.phase is Phase.ANSWER:
            self._num_undecided_tokens = 0
        answer = "".join(parts.answer)
        parts.answer.clear()
        return answer

    def pop_thoughts(self) -> tuple[str, int]:
        """Return the thoughts since the last call, and their token count, markers included."""
        num_tokens, self._num_thought_tokens = self._num_thought_tokens, 0
        return self._parts.thoughts.pop(), num_tokens
