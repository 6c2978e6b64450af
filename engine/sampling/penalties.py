"""Penalties and bias on a CPU. They follow from a request's tokens, so they survive a failover."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.scheduler.request import Request, SamplingParams

_MAX_FACTOR = 1e20  # Logits stay finite in float32, even at the lowest temperature.


class CpuPenalties:
    """Applies logit bias and penalties.

    The repetition penalty counts prompt and output tokens, as in transformers. The frequency and
    presence penalties count only output tokens, as in OpenAI's API.
    """

    def __init__(self) -> None:
        self._rows: WeakKeyDictionary[Request, _RequestPenalties] = WeakKeyDictionary()

    def apply(self, logits: Tensor, requests: list[Request]) -> Tensor:
        """May change `logits`, which has a row for each request."""
        for index, request in enumerate(requests):
            how = request.generation
            assert how is not None
            if how.repetition_penalty != 1 or _counts_outputs(how) or how.logit_bias:
                if request not in self._rows:
                    self._rows[request] = _RequestPenalties(how, request.num_prompt_tokens)
                logits = logits.float()
                self._rows[request].apply(logits[index], request.tokens)
        return logits


def repetition_factor(params: SamplingParams) -> float:
    return min(max(params.repetition_penalty, 1 / _MAX_FACTOR), _MAX_FACTOR)


def _counts_outputs(how: SamplingParams) -> bool:
    return bool(how.frequency_penalty or how.presence_penalty)


class _TokenCounts:
    """How often each token occurs from `start` on, in a list that only grows."""

    def __init__(self, start: int) -> None:
        self._num_read = start
        self._slots: dict[int, int] = {}
        self._table = np.zeros((2, 0), np.int64)  # Tokens, and their counts.

    def read(self, tokens: list[int]) -> NDArray[np.int64]:
        new, counts = np.unique(np.array(tokens[self._num_read :], np.int64), return_counts=True)
        self._num_read = len(tokens)
        slots = [self._slots.setdefault(token, len(self._slots)) for token in new.tolist()]
        if len(self._slots) > self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, len(self._slots))))
        self._table[0, slots] = new
        self._table[1, slots] += counts
        return self._table[:, : len(self._slots)]


class _RequestPenalties:
    def __init__(self, how: SamplingParams, num_prompt_tokens: int) -> None:
        self._how = how
        self._seen, self._made = _TokenCounts(0), _TokenCounts(num_prompt_tokens)
        self._biased = torch.tensor([t for t, _ in how.logit_bias], dtype=torch.long)
        self._bias = torch.tensor([bias for _, bias in how.logit_bias])

    def apply(self, logits: Tensor, tokens: list[int]) -> None:
        how = self._how
        if how.logit_bias:  # First, as in transformers.
            logits.index_add_(0, self._biased, self._bias)
        if how.repetition_penalty != 1:
            seen = torch.from_numpy(self._seen.read(tokens)[0])
            by = repetition_factor(how)
            scores = logits.index_select(0, seen)
            logits.index_copy_(0, seen, torch.where(scores < 0, scores * by, scores / by))
        if _counts_outputs(how):
            made, counts = self._made.read(tokens)
            amounts = torch.from_numpy(counts * how.frequency_penalty + how.presence_penalty)
            logits.index_add_(0, torch.from_numpy(made), -amounts.to(logits))
