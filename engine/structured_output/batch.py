"""Computes the masks of several outputs in one call of llguidance, on llguidance's threads."""

import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

# A call cannot be interrupted, and one mask may take 0.1 s. So that masks which suddenly become
# costly pause the other streams only briefly, a call gives each thread this many.
_MASKS_PER_THREAD = 2


class MaskBatcher:
    """The threads that compute masks for all the matchers of one worker."""

    def __init__(self, num_tokens: int, num_threads: int) -> None:
        """`num_tokens` is the size of llguidance's vocabulary."""
        self.max_batch_size = _MASKS_PER_THREAD * num_threads
        self._num_tokens = num_tokens
        self._executor = LLExecutor(num_threads)

    def compute(self, matchers: Sequence[LLMatcher]) -> tuple[NDArray[np.uint8], float]:
        """Returns a row of bits for each matcher, and the seconds that the call took."""
        started_s, started_cpu_s = time.perf_counter(), time.process_time()
        bits = allocate_token_bitmask(len(matchers), self._num_tokens)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, rows, bits)
        # On a busy machine, the time spent waiting for a core is not the grammars' cost.
        cost_s = min(time.perf_counter() - started_s, time.process_time() - started_cpu_s)
        return bits.view(np.uint8), cost_s
