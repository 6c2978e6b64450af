"""Follows one output through its grammar, with llguidance."""

import time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

# If a request's masks take longer than this, the scheduler does not launch its next step before the
# previous one has completed (see --overlap-schedule).
_SLOW_MASK_S = 0.002
_COST_DECAY = 0.8  # The factor by which `recent_cost_s` decays with each token.
_MAX_ERROR_CHARS = 500  # An error may quote the grammar, and must fit in gRPC's trailers.


class GrammarMatcher:
    """One output's position in its grammar, and the mask of the tokens that may come next."""

    def __init__(self, matcher: "LLMatcher", end_tokens: list[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._vocab_size = vocab_size
        # True for each token id that may come next.
        self.allowed: NDArray[np.bool_] = np.zeros(0, np.bool_)
        self.accepts = False  # Whether the output may end here.
        self.is_complete = False  # Whether the output must end here.
        self.error = ""  # Why the grammar cannot go on, if it cannot.
        self.last_cost_s = 0.0  # CPU time of the last `advance`.
        self.recent_cost_s = 0.0  # The highest recent `last_cost_s`, decaying with each token.

    @property
    def is_slow(self) -> bool:
        return self.recent_cost_s > _SLOW_MASK_S

    def advance(self, tokens: list[int]) -> None:
        """Reads new output tokens, and computes the mask for the token after them."""
        started_s = time.thread_time()
        self._matcher.consume_tokens(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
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
        self.last_cost_s = time.thread_time() - started_s
        self.recent_cost_s = max(self.last_cost_s, _COST_DECAY * self.recent_cost_s)


def brief_error(error: str) -> str:
    """One of llguidance's errors, shortened and reworded for the client."""
    error = error.replace("<non-verbose/>", "").strip()
    return error.replace("NoExtensionBias", "no token can come next")[:_MAX_ERROR_CHARS]
