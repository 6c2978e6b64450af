"""A request, as a worker's scheduler sees it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from kvrelay.cache.base import PageTable
from kvrelay.engine.structured_output.matcher import GrammarMatcher

NO_TOKEN = -1  # What sampling gives when the logits are not numbers.


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen, and when they end."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0
    choice_index: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    min_tokens: int = 0  # Outputs before which no stop token is chosen.
    logit_bias: tuple[tuple[int, float], ...] = ()
    top_logprobs: int | None = None  # If set, each new token is scored, with so many rivals.
    prompt_logprobs: int | None = None  # Likewise each prompt token but the first.


class Logprob(NamedTuple):
    logprob: float
    top_ids: list[int]  # Likeliest first.
    top_logprobs: list[float]


class Phase(Enum):
    WAITING = auto()  # Holds no pages.
    RECEIVING = auto()  # Holds pages that a prefill worker fills.
    PREFILLING = auto()  # Holds pages that this worker fills.
    PREFILLED = auto()  # On a prefill worker: holds them until they are sent.
    REPLAYING = auto()  # Runs earlier outputs through a lossy selector again.
    ADMITTED = auto()  # Has the KV of all its tokens but the last, and has yet to run.
    DECODING = auto()
    RETRACTED = auto()  # Under HiSparse: holds its host pages, and waits for a hot buffer.
    DONE = auto()


@dataclass(eq=False, repr=False)
class Request:
    id: str
    tokens: list[int]  # The prompt, then the outputs.
    num_prompt_tokens: int
    generation: SamplingParams | None  # None on a prefill worker.
    cache_salt: str | None = None
    remote_prefill: bool = False
    is_lossy: bool = False  # Decoding gives other KV than a prefill of the same tokens would.
    matcher: GrammarMatcher | None = (
        None  # It has read every output, unless the request `awaits_mask`.
    )
    # Equal for the choices and prompts of one API request, which share one fair share.
    group: Hashable = field(default_factory=object)

    serial: int = field(default_factory=count().__next__)  # Unlike `id`, never shared or reused.
    phase: Phase = Phase.WAITING
    table: PageTable = field(default_factory=PageTable)
    num_computed: int = 0  # Leading tokens whose KV is in the table's pages.
    num_launched: int = 0  # Those, and the ones that are on their way through the stages.
    last_turn: int = 0  # When a stream last had its turn in a batch.
    epoch: int = 0  # Counts its retractions and its end, which void the steps on their way.
    num_cached_tokens: int | None = None  # Prompt tokens that nobody had to compute.
    awaits_mask: bool = False  # It needs `update_mask` before its token is sent or it runs again.
    finish_reason: str = ""  # Once it has finished: "stop", "length" or "error".
    score: Logprob | None = None  # Of its newest token.
    num_prompt_logprobs: int = 0  # Prompt tokens after the first. A retraction does not undo this.
    prompt_scores: list[Logprob] = field(default_factory=list)  # Those that nobody has taken yet.

    def __repr__(self) -> str:
        """Shows no token, score or cache salt, because tracebacks with a repr end up in logs."""
        return f"Request(id={self.id!r}, phase={self.phase.name}, num_tokens={len(self.tokens)})"

    @property
    def prefill_length(self) -> int:
        """Prefill leaves the last token to the step that samples from it."""
        return (self.num_prompt_tokens if self.is_lossy else len(self.tokens)) - 1

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether it still needs the logits of its prompt, so that no cache can spare it those."""
        wanted = self.generation is not None and self.generation.prompt_logprobs is not None
        return wanted and self.num_prompt_logprobs < self.num_prompt_tokens - 1

    @property
    def output_ids(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def num_tokens_left(self) -> int:
        if self.generation is None:
            return 0
        return self.num_prompt_tokens + self.generation.max_new_tokens - len(self.tokens)

    def can_launch(self, *, ahead: bool) -> bool:
        """Whether this stream may join a batch. With `ahead`, even before its last step ends."""
        if self.num_launched == self.num_computed:
            return not self.awaits_mask
        return ahead and self.num_tokens_left > 1 and not (self.matcher and self.matcher.is_slow)

    def append(self, token: int) -> None:
        assert self.generation is not None
        if token == NO_TOKEN:
            self.finish_reason = "error"
            return
        self.tokens.append(token)
        if token in self.generation.stop_token_ids:
            self.finish_reason = "stop"
            return
        if self.num_tokens_left <= 0:
            self.finish_reason = "length"
        self.awaits_mask = self.matcher is not None
        if self.awaits_mask and self.num_launched > self.num_computed:
            self.update_mask()  # The overlapped loop has already scheduled the next step.

    def update_mask(self) -> None:
        """Gives the newest token to the grammar, which may end the request."""
        assert self.matcher is not None
        self.awaits_mask = False
        self.matcher.advance(self.tokens[-1:])
        if self.matcher.is_complete:
            self.finish_reason = "stop"
        elif self.matcher.error and not self.finish_reason:
            self.finish_reason = "error"
