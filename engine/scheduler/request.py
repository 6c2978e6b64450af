"""A request, as a worker's scheduler sees it.

A *stream* is a request that has been *admitted* to decoding, because its prefill is done. To
*retract* a request is to take its memory until it can resume, which vLLM calls preemption.
*HiSparse* keeps KV in host memory, and gives each stream a *hot buffer* on the device. If its
sparse attention is *lossy*, decoding gives different KV than a prefill would. A resumed request
then *replays* its outputs: it recomputes them with the same sparse attention.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay.cache.base import PageTable
from kvrelay.engine.sampling.params import NO_TOKEN, Logprob, SamplingParams
from kvrelay.engine.structured_output.matcher import GrammarMatcher

# A new request must leave each stream room for this many more tokens. Otherwise the new request
# would be retracted as soon as it had started.
HEADROOM_TOKENS = 32


class Phase(Enum):
    """Where a request is in its life on one worker.

    On a decode worker the usual path is WAITING, RECEIVING or PREFILLING, ADMITTED, DECODING, DONE.
    On a prefill worker it is WAITING, PREFILLING, PREFILLED, DONE.
    """

    WAITING = auto()  # In the queue, with no pages. It is new, or was retracted.
    RECEIVING = auto()  # Holds pages that a prefill worker is filling.
    PREFILLING = auto()  # Holds pages that this worker is filling.
    PREFILLED = auto()  # On a prefill worker: holds its pages until they have been sent.
    REPLAYING = auto()  # Recomputes its earlier outputs through a lossy HiSparse selector.
    ADMITTED = auto()  # Has the KV of all its tokens but the last, and has yet to sample.
    DECODING = auto()
    RETRACTED = auto()  # Under HiSparse: still holds its host pages, and waits for a hot buffer.
    DONE = auto()


@dataclass(eq=False, repr=False)
class Request:
    """One sequence that a worker computes: one choice of one prompt of an API request.

    The worker's *role*, its prefill or decode loop, builds the request and reads its results. Only
    the scheduler changes its tokens and its progress. The model runner has a copy of what it needs,
    and never sees this object.
    """

    id: str
    tokens: list[int]  # The prompt, then the outputs.
    num_prompt_tokens: int
    sampling_params: SamplingParams | None  # None on a prefill worker, which never samples.
    cache_salt: str | None = None  # Requests share cached pages only if their salts are equal.
    remote_prefill: bool = False  # Whether the prompt's KV is to come from a prefill worker.
    # Whether the outputs' KV must be replayed and not prefilled, because HiSparse is lossy here.
    replays_outputs: bool = False
    # Tracks the output in its grammar. It has consumed every output token, except the newest while
    # `awaits_mask` is set.
    matcher: GrammarMatcher | None = None
    # Equal for all choices and prompts of one API request. The policy shares the worker by group.
    group: Hashable = field(default_factory=object)
    team: str = ""  # The team whose API key sent the request.
    priority: int = 0  # Lower goes first.
    arrival_s: float = field(default_factory=time.monotonic)  # When it reached its router.

    # The scheduler's state.
    phase: Phase = Phase.WAITING
    table: PageTable = field(default_factory=PageTable)
    num_computed: int = 0  # Leading tokens whose KV is in the table's pages.
    num_launched: int = 0  # The computed tokens, and those in steps that have not completed.
    expected_hit: int = 0  # The leading tokens that were cached when the request was queued.
    last_turn: int = 0  # Under pipeline parallelism, orders the streams by their last step.
    epoch: int = 0  # Goes up at each retraction and at the end. Steps of earlier epochs are stale.
    # Whether the request's grammar has yet to read the newest token. Until then that token is not
    # sent to the client, and the request joins no step.
    awaits_mask: bool = False
    # A guess at the tokens after `tokens`, from when a step is planned until it has verified them.
    draft: list[int] = field(default_factory=list)

    # Results.
    num_cached_tokens: int | None = None  # Prompt tokens that no worker had to compute.
    finish_reason: str = ""  # Once the output has ended: "stop", "length" or "error".
    # Of each token that the latest step sampled, if `top_logprobs` is set.
    new_logprobs: list[Logprob] = field(default_factory=list)
    # Those that the role has not yet sent on.
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    # How many have been computed in all. A retraction does not reset this.
    num_prompt_logprobs: int = 0

    def __repr__(self) -> str:
        """Shows no token, logprob or cache salt, because tracebacks with a repr end up in logs."""
        return f"Request(id={self.id!r}, phase={self.phase.name}, num_tokens={len(self.tokens)})"

    @property
    def prefill_length(self) -> int:
        """The tokens that a prefill computes. It leaves the last one to the step that samples.

        A request that `replays_outputs` prefills only its prompt.
        """
        return (self.num_prompt_tokens if self.replays_outputs else len(self.tokens)) - 1

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether some logprobs of the prompt are wanted and have not been computed."""
        params = self.sampling_params
        wanted = params is not None and params.prompt_logprobs is not None
        # The prompt's first token has no logprob.
        return wanted and self.num_prompt_logprobs < self.num_prompt_tokens - 1

    @property
    def output_ids(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.num_prompt_tokens

    @property
    def prompt_left(self) -> tuple[int, int]:
        """The start and the stop of the tokens that this worker has yet to schedule for prefill."""
        stop = self.prefill_length
        start = self.expected_hit if self.phase is Phase.WAITING else self.num_launched
        return stop if self.remote_prefill else min(start, stop), stop

    @property
    def num_tokens_left(self) -> int:
        """How many more tokens the request may generate."""
        if self.sampling_params is None:
            return 0
        return self.num_prompt_tokens + self.sampling_params.max_new_tokens - len(self.tokens)

    @property
    def num_tokens_at_start(self) -> int:
        """The tokens that must have pages before the request can start."""
        return len(self.tokens) if self.sampling_params else self.prefill_length

    @property
    def num_tokens_with_headroom(self) -> int:
        """The length that the request will soon reach, for which the worker keeps room."""
        return len(self.tokens) + min(self.num_tokens_left, HEADROOM_TOKENS)

    @property
    def num_pages(self) -> int:
        """The pages that the request holds in the main pool."""
        return len(self.table.pages)

    @property
    def can_resume(self) -> bool:
        """Whether the request can give up its pages and go on later.

        It cannot on a prefill worker, or while it is receiving KV from one.
        """
        return self.sampling_params is not None and self.phase is not Phase.RECEIVING

    def can_launch(self, *, ahead: bool) -> bool:
        """Whether this stream may join a step. With `ahead`, even before its last step has ended.

        A stream does not run ahead if the token being sampled is its final one, or if its grammar's
        masks are slow to compute.
        """
        if self.num_launched == self.num_computed:
            return not self.awaits_mask
        if not ahead or not (params := self.sampling_params):
            return False
        num_outputs = len(self.tokens) - self.num_prompt_tokens + 1  # With the token in flight.
        return num_outputs < params.max_new_tokens and not (self.matcher and self.matcher.is_slow)

    def append_output(self, token: int) -> None:
        """Adds a sampled token, and sets `finish_reason` if the token ends the output."""
        params = self.sampling_params
        assert params is not None
        self.awaits_mask = False  # The runner gave the grammar any earlier token of this step.
        if token == NO_TOKEN:
            self.finish_reason = "error"
            return
        self.tokens.append(token)
        if token in params.stop_token_ids:
            self.finish_reason = "stop"
            return
        if len(self.tokens) - self.num_prompt_tokens >= params.max_new_tokens:
            self.finish_reason = "length"
        if self.matcher is not None:
            self.awaits_mask = True

    def finish_mask_update(self) -> None:
        """Called once the grammar has read the newest token, which may end the request."""
        assert self.matcher is not None
        self.awaits_mask = False
        if self.matcher.is_complete:
            self.finish_reason = "stop"
        elif self.matcher.error and not self.finish_reason:
            self.finish_reason = "error"
