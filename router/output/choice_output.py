"""From one choice's tokens to its text, scores and tool calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay.proto.worker_pb2 import Score, Update
from kvrelay.router.output.detokenizer import Detokenizer, StopStrings
from kvrelay.router.output.logprobs import CompletionLogprobs, LogprobsFormat
from kvrelay.router.output.tool_parser import ToolCallDelta, ToolCallParser


@dataclass(slots=True)
class Delta:
    text: str
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Any] = ()
    calls: Sequence[ToolCallDelta] = ()
    finish_reason: str | None = None


@dataclass
class DeltaAccumulator:
    """A choice's deltas, joined."""

    _texts: list[str] = field(default_factory=list)
    _token_ids: list[int] = field(default_factory=list)
    _logprobs: list[Any] = field(default_factory=list)
    _calls: list[tuple[ToolCallDelta, list[str]]] = field(default_factory=list)
    _finish_reason: str | None = None

    def add(self, delta: Delta) -> None:
        self._texts.append(delta.text)
        self._token_ids += delta.token_ids
        self._logprobs += delta.logprobs
        self._finish_reason = delta.finish_reason
        for call in delta.calls:
            if call.id:
                self._calls.append((call, []))
            self._calls[-1][1].append(call.arguments)

    def whole(self) -> Delta:
        calls = [ToolCallDelta(c.index, "".join(parts), c.id, c.name) for c, parts in self._calls]
        text = "".join(self._texts)
        return Delta(text, self._token_ids, self._logprobs, calls, self._finish_reason)


@dataclass(frozen=True)
class PromptEcho:
    """A prompt, to be given back before each of its choices."""

    text: str
    token_ids: Sequence[int]
    find_offsets: Callable[[], list[int]]  # Where each token begins in the text.
    logprobs: CompletionLogprobs | None

    def delta(self, scores: Sequence[Score]) -> Delta:
        """Its time grows with the prompt, so it is not for the event loop."""
        if not self.logprobs:
            return Delta(self.text)
        entries = [
            self.logprobs.entry(self.token_ids[at], scores[at - 1] if at else None, offset)
            for at, offset in enumerate(self.find_offsets())
        ]
        return Delta(self.text, logprobs=entries)


@dataclass
class ChoiceOutput:
    """It outlives the attempts, so a retry repeats nothing."""

    detokenizer: Detokenizer
    stops: StopStrings
    stop_token_ids: Collection[int]
    min_tokens: int
    logprobs: LogprobsFormat | None
    tools: ToolCallParser | None
    special_texts: Mapping[int, str]  # By token. A stop string may name one that is not shown.
    offset: int = 0  # Characters so far, an echoed prompt's included.
    is_wanted: bool = True  # With max_tokens 0 it is not, but a worker always makes one token.
    num_tokens: int = 0

    def add(self, update: Update) -> Delta:
        if not self.is_wanted:
            return Delta("", finish_reason="length")
        text, token_ids, entries, stops = "", [], [], self.stops
        for at, token in enumerate(update.token_ids):
            token_ids.append(token)
            self.num_tokens += 1
            if self.logprobs:
                entries.append(self.logprobs.entry(token, update.scores[at], self.offset))
            if token not in self.stop_token_ids:
                self.offset += len(piece := self.detokenizer.add(token))
                may_stop = self.num_tokens > self.min_tokens
                if not piece and token in self.special_texts:
                    text += stops.add_hidden(self.special_texts[token], may_stop=may_stop)
                else:
                    text += stops.add(piece, may_stop=may_stop)
                if stops.stopped:
                    break
        reason = update.finish_reason or None
        if reason and not stops.stopped:
            rest = self.detokenizer.flush()
            text += stops.add(rest, may_stop=self.num_tokens > self.min_tokens) + stops.flush()
        delta = Delta(text, token_ids, entries, (), "stop" if stops.stopped else reason)
        if tools := self.tools:
            delta.text, delta.calls = tools.add(text, is_last=bool(delta.finish_reason))
            if tools.is_done or (delta.finish_reason == "stop" and tools.has_whole_calls):
                delta.finish_reason = "tool_calls"
        return delta
