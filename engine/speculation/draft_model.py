"""The drafter that runs a second, smaller model. This module does not import torch.

The *target* is the model that is served. The draft model samples with the request's parameters and
random numbers (`sampling/noise.py`), so it picks the target's token far more often than an
independent sample would. The draft model keeps its own KV of each request. To *read* tokens is to
compute that KV for them, and a request's *lag* is the number of its tokens that are still unread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.cache.layout import pages_for
from kvrelay.engine.sampling.params import NO_TOKEN, SamplingState
from kvrelay.engine.speculation.base import DraftRequest
from kvrelay.engine.step import RequestSpan, Step

_MAX_LAG = 8  # `propose` itself reads up to this many new tokens of a request.
# A low estimate of the target's steps that drafts save for each output token.
_STEPS_SAVED_PER_TOKEN = 0.25
# An output is expected to go on for as long as it has run so far, and this many tokens more.
_MIN_EXPECTED_TOKENS = 32


class DraftRunner(Protocol):
    """Runs the draft model. `runner/draft_runner.py` implements it."""

    def run(self, step: Step, token_ids: list[int], sampled: list[SamplingState]) -> list[int]:
        """Stores the KV of the step's `token_ids`. Returns a token for each span that samples."""


@dataclass(frozen=True)
class DraftLimits:
    """The sizes within which a `DraftModelDrafter` works."""

    num_pages: int
    page_size: int
    num_slots: int
    context_length: int
    # The most tokens that one call of `catch_up` reads. They take about one step of the target.
    chunk_size: int


@dataclass(eq=False, repr=False)
class _Sequence:
    """The draft model's view of one request."""

    slot: int
    tokens: list[int] = field(default_factory=list)  # The request's tokens, then the last draft.
    num_confirmed: int = 0  # The leading tokens that are the request's own.
    num_computed: int = 0  # The leading tokens whose KV is in `pages`.
    pages: list[int] = field(default_factory=list)

    def follow(self, tokens: list[int]) -> None:
        """Replaces the last draft with the request's new tokens, and forgets the rejected KV."""
        valid, new = self.num_confirmed, tokens[self.num_confirmed :]
        for drafted, actual in zip(self.tokens[valid:], new, strict=False):
            if drafted != actual:
                break
            valid += 1
        self.tokens[self.num_confirmed :] = new
        self.num_confirmed = len(tokens)
        self.num_computed = min(self.num_computed, valid, len(tokens) - 1)

    @property
    def lag(self) -> int:
        return len(self.tokens) - self.num_computed


class DraftModelDrafter:
    """A `Drafter` that decodes ahead with a draft model, all requests in one batch.

    A request waits for its first draft until its tokens fit in the draft model's KV pool. The
    drafter gives up on a request, until `release`, if the request then outgrows that pool or the
    draft model's context, or makes the draft model's logits NaN.
    """

    def __init__(self, runner: DraftRunner, limits: DraftLimits) -> None:
        self._runner = runner
        self.limits = limits
        self._sequences: dict[DraftRequest, _Sequence] = {}
        self._given_up: set[DraftRequest] = set()
        # Both are stacks with the lowest number on top, so unneeded memory is never touched.
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._free_pages = list(reversed(range(limits.num_pages)))

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages)

    def catch_up(self, requests: Sequence[DraftRequest]) -> None:
        lagging = [
            (request, sequence)
            for request in requests
            if (sequence := self._follow(request) or self._admit(request))
            and sequence.lag > _MAX_LAG
            and self._repays(request, sequence.lag)
        ]
        budget, stops = self.limits.chunk_size, {}
        # The shortest lag goes first, so that a long prompt does not hold up others' drafts.
        for _, sequence in sorted(lagging, key=lambda pair: pair[1].lag):
            if num_rows := min(sequence.lag - 1, budget):
                stops[sequence] = sequence.num_computed + num_rows
                budget -= num_rows
        if stops:
            self._run(stops, [])

    def propose(self, requests: Sequence[DraftRequest], limits: Sequence[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in requests]
        active = []
        for request, limit, draft in zip(requests, limits, drafts, strict=True):
            sequence = self._follow(request)
            if sequence and sequence.lag <= _MAX_LAG and (params := request.sampling_params):
                # A new state each time, since a sampler's token counts cannot forget a draft.
                state = SamplingState(
                    sequence.slot, sequence.tokens, request.num_prompt_tokens, params
                )
                active.append(_Drafting(request, sequence, state, limit, draft))
        while active:
            stops = {each.sequence: len(each.sequence.tokens) for each in active}
            tokens = self._run(stops, [each.state for each in active])
            pairs = zip(active, tokens, strict=True)
            active = [each for each, token in pairs if self._extend(each, token)]
        return drafts

    def release(self, request: DraftRequest) -> None:
        self._given_up.discard(request)
        if sequence := self._sequences.pop(request, None):
            self._free_slots.append(sequence.slot)
            self._free_pages += reversed(sequence.pages)

    def _admit(self, request: DraftRequest) -> _Sequence | None:
        """Gives a request a slot and pages, if they are free and `_repays` approves."""
        num_tokens, limits = len(request.tokens), self.limits
        if (
            request in self._given_up
            or not self._free_slots
            or pages_for(num_tokens, limits.page_size) > len(self._free_pages)
            or not self._repays(request, num_tokens)
        ):
            return None
        self._sequences[request] = _Sequence(self._free_slots.pop())
        return self._follow(request)

    def _repays(self, request: DraftRequest, lag: int) -> bool:
        """Whether drafts for the rest of the output would repay the time to read `lag` tokens."""
        assert request.sampling_params
        num_tokens = len(request.tokens)
        num_outputs = num_tokens - request.num_prompt_tokens
        expected = min(
            num_outputs + _MIN_EXPECTED_TOKENS,
            request.sampling_params.max_new_tokens - num_outputs,
            self.limits.context_length - num_tokens,
        )
        return lag / self.limits.chunk_size <= expected * _STEPS_SAVED_PER_TOKEN

    def _follow(self, request: DraftRequest) -> _Sequence | None:
        """Adds the request's new tokens to its sequence, takes pages for them, and returns it.

        Returns None if the request has no sequence, or has outgrown the pool or the context.
        """
        if (sequence := self._sequences.get(request)) is None:
            return None
        sequence.follow(request.tokens)
        if self._make_room(sequence):
            return sequence
        self._give_up(request)
        return None

    def _make_room(self, sequence: _Sequence) -> bool:
        """Takes pages for all of the sequence's tokens. Returns False if they do not fit."""
        missing = pages_for(len(sequence.tokens), self.limits.page_size) - len(sequence.pages)
        if len(sequence.tokens) > self.limits.context_length or missing > len(self._free_pages):
            return False
        if missing > 0:  # A new list, as a page table that a step has used must not change.
            sequence.pages = sequence.pages + [self._free_pages.pop() for _ in range(missing)]
        return True

    def _give_up(self, request: DraftRequest) -> None:
        self.release(request)
        self._given_up.add(request)

    def _extend(self, drafting: "_Drafting", token: int) -> bool:
        """Adds a sampled token to a draft. Returns whether to sample another."""
        if token == NO_TOKEN:
            self._give_up(drafting.request)
            return False
        drafting.draft.append(token)
        drafting.sequence.tokens.append(token)
        return (
            len(drafting.draft) < drafting.limit
            and token not in drafting.state.params.stop_token_ids
            and self._make_room(drafting.sequence)
        )

    def _run(self, stops: dict[_Sequence, int], sampled: list[SamplingState]) -> list[int]:
        """Computes each sequence's KV up to the position in `stops`, in one step.

        `sampled` has a state for every sequence, or is empty. Returns a token for each state.
        """
        step, token_ids = [], []
        for sequence, stop in stops.items():
            start, pages = sequence.num_computed, sequence.pages
            # Sliding-window layers keep every page too, so that any draft can be rolled back.
            span = RequestSpan("draft", start, stop, pages, bool(sampled), {"window": pages})
            span.slot, sequence.num_computed = sequence.slot, stop
            step.append(span)
            token_ids += sequence.tokens[start:stop]
        return self._runner.run(step, token_ids, sampled)


@dataclass(frozen=True, repr=False)
class _Drafting:
    """A draft that `propose` is making."""

    request: DraftRequest
    sequence: _Sequence
    state: SamplingState
    limit: int
    draft: list[int]
