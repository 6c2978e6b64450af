"""Follows one output through its grammar, with llguidance."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from kvrelay.engine.structured_output.batch import MaskBatcher

# If a request's masks take longer than this, the scheduler does not launch its next step before the
# previous one has completed (see --overlap-schedule).
_SLOW_MASK_S = 0.002
# A batch does not tell which of its masks took long. After a batch that took longer than this, each
# of its matchers is timed alone once. A matcher that alone takes longer joins no batch again.
_COSTLY_MASK_S = 0.01
_COST_DECAY = 0.8  # The factor by which `recent_cost_s` decays with each token.
_MAX_ERROR_CHARS = 500  # An error may quote the grammar, and must fit in gRPC's trailers.


class GrammarMatcher:
    """One output's position in its grammar, and the mask of the tokens that may come next."""

    def __init__(
        self, matcher: "LLMatcher", end_tokens: list[int], vocab_size: int, batcher: "MaskBatcher"
    ) -> None:
        self._matcher = matcher
        self.batcher = batcher
        self.joins_batches = True  # Whether the next mask may be computed together with others.
        self._was_costly = False
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._vocab_size = vocab_size
        # True for each token id that may come next.
        self.allowed: NDArray[np.bool_] = np.zeros(0, np.bool_)
        self.accepts = False  # Whether the output may end here.
        self.is_complete = False  # Whether the output must end here.
        self.error = ""  # Why the grammar cannot go on, if it cannot.
        self.last_cost_s = 0.0  # CPU time of the last mask, or its share of a batch's time.
        self.recent_cost_s = 0.0  # The highest recent `last_cost_s`, decaying with each token.

    @property
    def is_slow(self) -> bool:
        return self.recent_cost_s > _SLOW_MASK_S

    @property
    def has_ended(self) -> bool:
        return self.is_complete or bool(self.error)

    def advance(self, tokens: list[int]) -> None:
        """Reads new output tokens, and computes the mask for the token after them."""
        started_s = time.thread_time()
        self._matcher.consume_tokens(tokens)
        self._set_mask(np.frombuffer(self._matcher.compute_bitmask(), np.uint8))
        self._note_cost(time.thread_time() - started_s)
        self._was_costly |= self.last_cost_s > _COSTLY_MASK_S
        self.joins_batches = not self._was_costly

    @staticmethod
    def advance_batch(matchers: Sequence["GrammarMatcher"], tokens: Sequence[int]) -> None:
        """Like `advance` with one token for each matcher. `mask_batches` forms the batches."""
        if len(matchers) == 1:
            matchers[0].advance([tokens[0]])
            return
        started_s = time.thread_time()
        for matcher, token in zip(matchers, tokens, strict=True):
            matcher._matcher.consume_token(token)
        reading_s = time.thread_time() - started_s
        rows, masks_s = matchers[0].batcher.compute([matcher._matcher for matcher in matchers])
        cost_s = reading_s + masks_s
        for matcher, bits in zip(matchers, rows, strict=True):
            matcher._set_mask(bits)
            matcher.joins_batches = cost_s <= _COSTLY_MASK_S
            matcher.last_cost_s = cost_s / len(matchers)
            # A cheap matcher must not count as slow because a costly one was in its batch.
            if matcher.joins_batches:
                matcher._note_cost(matcher.last_cost_s)

    def _note_cost(self, cost_s: float) -> None:
        self.last_cost_s = cost_s
        self.recent_cost_s = max(cost_s, _COST_DECAY * self.recent_cost_s)

    def _set_mask(self, bits: NDArray[np.uint8]) -> None:
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        self.accepts = self._matcher.is_accepting()
        if self.accepts:
            # llguidance allows the tokenizer's end tokens here. The sampler allows the request's
            # own stop tokens in their place.
            self.allowed[self._end_tokens] = False
        if self._matcher.is_error():
            self.error = brief_error(self._matcher.get_error())
        elif not self.allowed.any():
            self.is_complete = self.accepts
            self.error = "" if self.accepts else "no token of this model can come next"


def mask_batches(matchers: Sequence[GrammarMatcher]) -> Iterator[slice]:
    """Splits `matchers`, in order, into the batches whose masks are computed together."""
    start = 0
    while start < len(matchers):
        stop = start + 1
        if matchers[start].joins_batches:
            limit = min(start + matchers[start].batcher.max_batch_size, len(matchers))
            while stop < limit and matchers[stop].joins_batches:
                stop += 1
        yield slice(start, stop)
        start = stop


def brief_error(error: str) -> str:
    """One of llguidance's errors, shortened and reworded for the client."""
    error = error.replace("<non-verbose/>", "").strip()
    return error.replace("NoExtensionBias", "no token can come next")[:_MAX_ERROR_CHARS]
