"""Turns one choice's tokens into thoughts, text, logprobs and tool calls, as they arrive."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kvrelay.router.output.delta import Delta
from kvrelay.router.output.detokenizer import Detokenizer
from kvrelay.router.output.logprobs import LogprobsFormat
from kvrelay.router.output.reasoning_parser import ReasoningParser
from kvrelay.router.output.stop_strings import StopStrings
from kvrelay.router.output.tool_parser import ToolCallParser
from kvrelay.router.workers.job import TokenUpdate


@dataclass
class ChoiceOutput:
    """The state of one choice's text. The state outlives a failover, so the text continues.

    The thoughts are taken out first, so the stop strings and the tool parser see only the answer.
    """

    detokenizer: Detokenizer
    stops: StopStrings
    stop_token_ids: Collection[int]  # These end the output, and add no text.
    min_tokens: int
    logprobs_format: LogprobsFormat | None
    reasoning_parser: ReasoningParser | None
    tool_parser: ToolCallParser | None
    # Special tokens' texts, by id. A stop string may name such a token even if it is hidden.
    special_texts: Mapping[int, str]
    offset: int = 0  # The length of the text so far in characters, including any echoed prompt.
    # With max_tokens 0 the worker still makes one token, which the client must not see.
    discards_tokens: bool = False
    num_tokens: int = 0

    def add(self, update: TokenUpdate) -> Delta:
        """Consume an update. If the delta has a finish reason, the caller must end the job."""
        if self.discards_tokens:
            return Delta("", finish_reason="length")
        text, token_ids, logprobs, stops = "", [], [], self.stops
        for at, token in enumerate(update.token_ids):
            token_ids.append(token)
            self.num_tokens += 1
            if self.logprobs_format:
                logprobs.append(self.logprobs_format.entry(token, update.logprobs[at], self.offset))
            if token not in self.stop_token_ids:
                text += self._answer_of(token)
                if stops.stopped:
                    break
        reason = update.finish_reason or None
        if reason and not stops.stopped:
            text += self._rest_of_answer()
        delta = Delta(text, token_ids, logprobs, (), "stop" if stops.stopped else reason)
        if self.reasoning_parser:
            delta.reasoning, delta.num_reasoning_tokens = self.reasoning_parser.pop_thoughts()
        if (parser := self.tool_parser) and (text or delta.finish_reason):
            delta.text, delta.calls = parser.add(
                text,
                is_last=bool(delta.finish_reason),
                is_cut_short=stops.stopped or reason == "length",
            )
            if parser.is_done or (delta.finish_reason == "stop" and parser.has_whole_calls):
                delta.finish_reason = "tool_calls"
        return delta

    def _answer_of(self, token: int) -> str:
        """Take a token, and return the text of the answer that can be shown now."""
        self.offset += len(piece := self.detokenizer.add(token))
        is_hidden = not piece and token in self.special_texts  # The decoder skipped the token.
        if reasoning := self.reasoning_parser:
            piece = reasoning.add(piece)
            is_hidden = is_hidden and not reasoning.is_thinking
        may_stop = self.num_tokens > self.min_tokens
        if is_hidden:
            return self.stops.add_hidden(self.special_texts[token], may_stop=may_stop)
        return self.stops.add(piece, may_stop=may_stop)

    def _rest_of_answer(self) -> str:
        """Return the text that is still held back, at the end of the output."""
        rest = self.detokenizer.flush()
        if self.reasoning_parser:
            rest = self.reasoning_parser.add(rest, is_last=True)
        return self.stops.add(rest, may_stop=self.num_tokens > self.min_tokens) + self.stops.flush()
