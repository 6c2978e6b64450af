"""The `Sampler` for a GPU.

A step launches as many kernels for 128 requests as for one, and copies to the host once.

A *row* is a request's index in one batch. Its *slot* is an index that stays the same while the
request runs. `noise.py` defines the *noise*, which picks a token.
"""

import math
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.device.copies import upload, upload_int32
from kvrelay.engine.kernels.triton import sampling_kernels as kernels
from kvrelay.engine.sampling.draw import temperature_of
from kvrelay.engine.sampling.logprobs import log_probabilities
from kvrelay.engine.sampling.masks import allowed_by_grammar, premature_stop_tokens
from kvrelay.engine.sampling.noise import noise_keys
from kvrelay.engine.sampling.params import NO_TOKEN, Logprob, SamplingParams, SamplingState
from kvrelay.engine.sampling.penalties import repetition_factor

_TOKENS_AT_ONCE = 4096  # The part of the vocabulary that one iteration of the kernel reads.


@dataclass(frozen=True)
class CudaTokens:
    """`SampledTokens` whose copy to the host has been queued."""

    tokens: Tensor
    # Maps the row of each request that wants logprobs to its `top_logprobs`.
    num_top_logprobs: dict[int, int]
    # int32 in host memory: the tokens, then for each request that wants logprobs its token's
    # log-probability, the likeliest tokens' log-probabilities, and their ids.
    host_copy: Tensor

    def read(self) -> tuple[list[int], dict[int, Logprob]]:
        values, num_rows = self.host_copy.numpy(), self.tokens.shape[0]
        logprobs: dict[int, Logprob] = {}
        if self.num_top_logprobs:
            packed = values[num_rows:].reshape(len(self.num_top_logprobs), -1)
            first_id = packed.shape[1] // 2 + 1
            floats = packed[:, :first_id].view(np.float32).tolist()
            ids = packed[:, first_id:].tolist()
            for (row, count), (own, *top), top_ids in zip(
                self.num_top_logprobs.items(), floats, ids, strict=True
            ):
                logprobs[row] = Logprob(own, top_ids[:count], top[:count])
        return values[:num_rows].tolist(), logprobs


class _BatchLayout:
    """Which rows of a batch need which work. It is reused while the batch has the same requests."""

    def __init__(self, requests: list[SamplingState]) -> None:
        self.requests = requests.copy()
        self.slots = np.array([request.slot for request in requests], np.int64)
        rows = [(row, request.params) for row, request in enumerate(requests)]
        self.random_rows = np.flatnonzero([params.temperature for _, params in rows])
        # For each row with a temperature, the inputs of its noise: the seed, the choice index, and
        # the request's live list of tokens, whose length is the position.
        self.noise_sources = [
            (params.seed, params.choice_index, requests[row].tokens)
            for row, params in rows
            if params.temperature
        ]
        self.biased_rows = [row for row, params in rows if params.logit_bias or params.min_tokens]
        self.masked_rows = [row for row, request in enumerate(requests) if request.grammar_mask]
        self.num_top_logprobs = {
            row: params.top_logprobs for row, params in rows if params.top_logprobs is not None
        }


class CudaSampler:
    """Samples a batch with one Triton kernel.

    For each slot, the sampler keeps the request's parameters on the host, and the token counts for
    its penalties on the device.
    """

    def __init__(self, vocab_size: int, num_slots: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._layout = _BatchLayout([])
        self._request_in_slot: WeakValueDictionary[int, SamplingState] = WeakValueDictionary()
        self._parameters = np.zeros((num_slots, kernels.NUM_PARAMETERS.value))
        # By slot, for requests with a `logit_bias`: the tokens, and what their logits gain.
        self._biases: dict[int, tuple[NDArray[np.int64], NDArray[np.float32]]] = {}
        self._counts = torch.zeros(num_slots, vocab_size, dtype=torch.int32, device=device)
        # By slot, for requests with penalties: how many of their tokens `_counts` has counted.
        self._num_counted: dict[int, int] = {}
        self._no_masks = torch.zeros(1, dtype=torch.uint8, device=device)
        block = min(max(triton.next_power_of_2(vocab_size), 32), _TOKENS_AT_ONCE)
        self._tiles = {"BLOCK": block, "num_warps": max(block // 256, 1)}
        self._warm_up()

    def sample(self, logits: Tensor, requests: list[SamplingState]) -> CudaTokens:
        if requests != self._layout.requests:
            self._layout = _BatchLayout(requests)
            self._fill_slots([r for r in requests if r is not self._request_in_slot.get(r.slot)])
        layout = self._layout
        if self._num_counted:
            self._count_new_outputs(requests)
        if layout.num_top_logprobs:
            logprob_rows = upload_int32(list(layout.num_top_logprobs), self._device)
            logprobs = log_probabilities(logits.index_select(0, logprob_rows))

        scores = logits.float().contiguous()
        if layout.biased_rows:
            self._add_biases(scores, layout)
        parameters = self._parameters[layout.slots]
        if layout.noise_sources:
            keys = [(seed, choice, len(tokens)) for seed, choice, tokens in layout.noise_sources]
            parameters[layout.random_rows, kernels.NOISE_KEY.value :] = noise_keys(keys)
        masks = self._no_masks
        if rows := layout.masked_rows:
            parameters[rows, kernels.MASK_ROW.value] = range(len(rows))
            allowed = (allowed_by_grammar(requests[row]) for row in rows)
            bits = np.stack([np.packbits(each, bitorder="little") for each in allowed])
            masks = upload(bits, self._device)
        tokens = results = self._counts.new_empty(len(requests))
        kernels.sample[(len(requests),)](
            *(scores, upload(parameters, self._device), self._counts, masks, tokens),
            *(NO_TOKEN, self._vocab_size),
            **self._tiles,
        )
        if layout.num_top_logprobs:
            num_top = max(layout.num_top_logprobs.values())
            chosen = tokens.index_select(0, logprob_rows)
            results = torch.cat([tokens, _pack_logprobs(logprobs, chosen, num_top)])
        return CudaTokens(tokens, layout.num_top_logprobs, results.to("cpu", non_blocking=True))

    def _fill_slots(self, newcomers: list[SamplingState]) -> None:
        """Records the parameters, bias and prompt tokens of requests that are new to a slot."""
        penalized_slots, prompt_indices = [], []
        for request in newcomers:
            slot, params = request.slot, request.params
            self._request_in_slot[slot] = request
            self._biases.pop(slot, None)
            self._num_counted.pop(slot, None)
            if params.logit_bias:
                ids, amounts = zip(*params.logit_bias, strict=True)
                self._biases[slot] = np.array(ids, np.int64), np.array(amounts, np.float32)
            penalties = repetition_factor(params), params.frequency_penalty, params.presence_penalty
            if has_penalties := penalties != (1, 0, 0):
                self._num_counted[slot] = request.num_prompt_tokens
                penalized_slots.append(slot)
                prompt = np.array(request.tokens[: request.num_prompt_tokens], np.int64)
                prompt_indices.append(slot * self._vocab_size + prompt)
            top_k = params.top_k if params.top_k < self._vocab_size else 0
            filters = temperature_of(params), top_k, params.top_p, params.min_p
            # In the order of the kernel's columns. `sample` sets the mask's row and the noise key.
            counts_row = slot if has_penalties else -1
            self._parameters[slot] = (*filters, *penalties, counts_row, -1, 0, 0, 0)
        if penalized_slots:
            self._counts.index_fill_(0, upload(np.array(penalized_slots), self._device), 0)
            indices = upload(np.concatenate(prompt_indices), self._device)
            self._counts.view(-1).index_fill_(0, indices, kernels.IN_PROMPT.value)

    def _count_new_outputs(self, requests: list[SamplingState]) -> None:
        """Adds to `_counts` the tokens that penalized requests gained since their last step."""
        indices, num_counted, vocab_size = [], self._num_counted, self._vocab_size
        for request in requests:
            if (slot := request.slot) in num_counted:
                tokens, counted = request.tokens, num_counted[slot]
                num_counted[slot] = length = len(tokens)
                while counted < length:  # Usually one iteration, which is cheaper than a slice.
                    indices.append(slot * vocab_size + tokens[counted])
                    counted += 1
        if indices:
            amounts = self._counts.new_full((len(indices),), kernels.PER_OUTPUT.value)
            at = upload(np.array(indices, np.int64), self._device)
            self._counts.view(-1).index_add_(0, at, amounts)

    def _add_biases(self, scores: Tensor, layout: _BatchLayout) -> None:
        """Adds each `logit_bias`, and minus infinity to stop tokens that `min_tokens` forbids."""
        indices, amounts = [], []
        for row in layout.biased_rows:
            request = layout.requests[row]
            if bias := self._biases.get(request.slot):
                indices.append(row * self._vocab_size + bias[0])
                amounts.append(bias[1])
            # A grammar's mask takes `min_tokens` into account itself.
            if not request.grammar_mask and (stop_tokens := premature_stop_tokens(request)):
                indices.append(row * self._vocab_size + np.array(stop_tokens))
                amounts.append(np.full(len(stop_tokens), -math.inf, np.float32))
        if indices:
            at, added = (upload(np.concatenate(each), self._device) for each in (indices, amounts))
            scores.view(-1).index_add_(0, at, added)

    def _warm_up(self) -> None:
        """Samples once, so that Triton's and torch's kernels load before the first request."""
        params = SamplingParams(9, logit_bias=((0, 1.0),), presence_penalty=1, top_logprobs=1)
        logits = torch.zeros(1, self._vocab_size, device=self._device)
        self.sample(logits, [SamplingState(0, [0, 0], 1, params)])


def _pack_logprobs(logprobs: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    """The rows of `logprobs` in the form in which `CudaTokens.host_copy` holds them."""
    own = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
    top = logprobs.topk(num_top)
    bits = torch.cat([own, top.values], 1).view(torch.int32)
    return torch.cat([bits, top.indices.int()], 1).flatten()
