"""Penalties and logit bias on a CPU.

Penalties follow from a request's tokens alone, so any worker continues a request identically.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.sampling.params import SamplingParams, SamplingState

# The largest repetition penalty. Logits then stay finite in float32 even at the lowest temperature.
_MAX_FACTOR = 1e20


class CpuPenalties:
    """Applies logit bias and penalties, and keeps each request's token counts between steps.

    The repetition penalty counts prompt and output tokens, as in transformers. The frequency and
    presence penalties count only output tokens, as in OpenAI's API.
    """

    def __init__(self) -> None:
        self._by_request: WeakKeyDictionary[SamplingState, _RequestPenalties] = WeakKeyDictionary()

    def apply(self, logits: Tensor, requests: list[SamplingState]) -> Tensor:
        """Returns the penalized logits. It may change `logits`, which has a row per request."""
        for row, request in enumerate(requests):
            params = request.params
            if params.repetition_penalty != 1 or _counts_outputs(params) or params.logit_bias:
                if request not in self._by_request:
                    self._by_request[request] = _RequestPenalties(params, request.num_prompt_tokens)
                logits = logits.float()
                self._by_request[request].apply(logits[row], request.tokens)
        return logits


def repetition_factor(params: SamplingParams) -> float:
    """The repetition penalty, limited so that it cannot make a logit infinite."""
    return min(max(params.repetition_penalty, 1 / _MAX_FACTOR), _MAX_FACTOR)


def _counts_outputs(params: SamplingParams) -> bool:
    return bool(params.frequency_penalty or params.presence_penalty)


class _TokenCounts:
    """How often each token occurs in a growing list of tokens, from position `start` on."""

    def __init__(self, start: int) -> None:
        self._num_read = start
        self._columns: dict[int, int] = {}  # Each distinct token's column in `_table`.
        self._table = np.zeros((2, 0), np.int64)

    def update(self, tokens: list[int]) -> NDArray[np.int64]:
        """Counts the tokens that are new. Returns two rows: the distinct tokens, and the counts."""
        new, counts = np.unique(np.array(tokens[self._num_read :], np.int64), return_counts=True)
        self._num_read = len(tokens)
        columns = [self._columns.setdefault(token, len(self._columns)) for token in new.tolist()]
        if len(self._columns) > self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, len(self._columns))))
        self._table[0, columns] = new
        self._table[1, columns] += counts
        return self._table[:, : len(self._columns)]


class _RequestPenalties:
    """One request's logit bias and token counts."""

    def __init__(self, params: SamplingParams, num_prompt_tokens: int) -> None:
        self._params = params
        self._all_counts, self._output_counts = _TokenCounts(0), _TokenCounts(num_prompt_tokens)
        self._biased = torch.tensor([token for token, _ in params.logit_bias], dtype=torch.long)
        self._bias = torch.tensor([bias for _, bias in params.logit_bias])

    def apply(self, logits: Tensor, tokens: list[int]) -> None:
        """Changes the request's row of logits in place."""
        params = self._params
        if params.logit_bias:  # The bias comes before the penalties, as in transformers.
            logits.index_add_(0, self._biased, self._bias)
        if params.repetition_penalty != 1:
            seen = torch.from_numpy(self._all_counts.update(tokens)[0])
            factor = repetition_factor(params)
            scores = logits.index_select(0, seen)
            logits.index_copy_(0, seen, torch.where(scores < 0, scores * factor, scores / factor))
        if _counts_outputs(params):
            outputs, counts = self._output_counts.update(tokens)
            amounts = torch.from_numpy(counts * params.frequency_penalty + params.presence_penalty)
            logits.index_add_(0, torch.from_numpy(outputs), -amounts.to(logits))
