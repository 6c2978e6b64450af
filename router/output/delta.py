"""The pieces that a reply is made of, independent of any API's format.

A *delta* is the next piece of one choice's output.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ToolCallDelta:
    """More of a tool call's arguments. The call's first delta also has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Delta:
    """What one update from a worker adds to a choice. A streamed reply has a chunk for each."""

    text: str
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Any] = ()  # The results of `LogprobsFormat.entry`.
    calls: Sequence[ToolCallDelta] = ()
    finish_reason: str | None = None
    reasoning: str = ""  # More of the model's thoughts. Within a delta they come before `text`.
    num_reasoning_tokens: int = 0  # How many of `token_ids` belong to the thoughts.


OnDelta = Callable[[int, Delta], Awaitable[None]]  # Also takes the index of the choice.


@dataclass
class DeltaAccumulator:
    """Joins a choice's deltas into one, for a reply that is not streamed."""

    _texts: list[str] = field(default_factory=list)
    _thoughts: list[str] = field(default_factory=list)
    _num_reasoning_tokens: int = 0
    _token_ids: list[int] = field(default_factory=list)
    _logprobs: list[Any] = field(default_factory=list)
    # Each call's first delta, with all the pieces of its arguments.
    _calls: list[tuple[ToolCallDelta, list[str]]] = field(default_factory=list)
    _finish_reason: str | None = None

    def add(self, delta: Delta) -> None:
        self._texts.append(delta.text)
        self._thoughts.append(delta.reasoning)
        self._num_reasoning_tokens += delta.num_reasoning_tokens
        self._token_ids += delta.token_ids
        self._logprobs += delta.logprobs
        self._finish_reason = delta.finish_reason
        for call in delta.calls:
            if call.id:
                self._calls.append((call, []))
            self._calls[-1][1].append(call.arguments)

    def whole(self) -> Delta:
        calls = [ToolCallDelta(c.index, "".join(parts), c.id, c.name) for c, parts in self._calls]
        return Delta(
            "".join(self._texts),
            self._token_ids,
            self._logprobs,
            calls,
            self._finish_reason,
            "".join(self._thoughts),
            self._num_reasoning_tokens,
        )


@dataclass
class Usage:
    """A request's token counts so far. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # The part of `completion_tokens` that belongs to thoughts.
