"""The `Sampler` for a GPU: its launches do not grow with the batch, and it copies back once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.device.copies import upload, upload_int32
from kvrelay.engine.kernels.triton import sampling_kernels as kernels
from kvrelay.engine.sampling.draw import noise, temperature_of
from kvrelay.engine.sampling.logprobs import log_probabilities
from kvrelay.engine.sampling.masks import allowed_by_grammar, premature_stop_tokens
from kvrelay.engine.sampling.penalties import repetition_factor
from kvrelay.engine.scheduler.request import NO_TOKEN, Logprob, Request, SamplingParams
from kvrelay.engine.scheduler.slots import RequestSlots

_TOKENS_AT_ONCE = 4096  # Of the vocabulary, in one iteration of the kernel.


@dataclass(frozen=True)
class CudaTokens:
    tokens: Tensor
    scored: list[Request]
    # int32 in host memory: the tokens, then for each scored request its token's log-probability,
    # the likeliest tokens' log-probabilities, and their ids.
    copy: Tensor

    def read(self) -> list[int]:
        values, num_rows = self.copy.numpy(), self.tokens.shape[0]
        if self.scored:
            rows = values[num_rows:].reshape(len(self.scored), -1)
            first_id = rows.shape[1] // 2 + 1
            logprobs, ids = (
                rows[:, :first_id].view(np.float32).tolist(),
                rows[:, first_id:].tolist(),
            )
            for request, (own, *top), top_ids in zip(self.scored, logprobs, ids, strict=True):
                count = _params(request).top_logprobs
                request.score = Logprob(own, top_ids[:count], top[:count])
        token_ids: list[int] = values[:num_rows].tolist()
        return token_ids


class CudaSampler:
    """Keeps each request's parameters, and the token counts of its penalties, in a slot."""

    def __init__(self, vocab_size: int, max_batch: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._slots = RequestSlots(max_batch)
        self._parameters = np.zeros((max_batch, kernels.NUM_PARAMETERS.value))
        self._biases: dict[int, tuple[NDArray[np.int64], NDArray[np.float32]]] = {}  # By slot.
        self._counts = torch.zeros(max_batch, vocab_size, dtype=torch.int32, device=device)
        self._num_counted: dict[int, int] = {}  # By slot with penalties: tokens in `_counts`.
        self._no_masks = torch.zeros(1, dtype=torch.uint8, device=device)
        block = min(max(triton.next_power_of_2(vocab_size), 32), _TOKENS_AT_ONCE)
        self._tiles = {
            "BLOCK": block,
            "NUM_BLOCKS": max(triton.next_power_of_2(triton.cdiv(vocab_size, block)), 2),
            "num_warps": max(block // 256, 1),
        }
        self._warm_up()

    def sample(self, logits: Tensor, requests: list[Request]) -> CudaTokens:
        slots, new = self._slots.assign(requests)
        if new:
            self._start([(requests[row], slots[row]) for row in new])
        self._count_new_outputs(requests, slots)
        all_params = [request.generation for request in requests if request.generation]
        scored = [row for row, params in enumerate(all_params) if params.top_logprobs is not None]
        if scored:
            scored_rows = upload_int32(scored, self._device)
            logprobs = log_probabilities(logits.index_select(0, scored_rows))

        scores = logits.float().contiguous()
        if any(params.logit_bias or params.min_tokens for params in all_params):
            self._add_biases(scores, requests, slots)
        parameters = self._parameters[slots]
        parameters[:, kernels.NOISE.value] = [
            noise(params.seed, params.choice_index, len(r.tokens)) if params.temperature else 0
            for r, params in zip(requests, all_params, strict=True)
        ]
        masks = self._no_masks
        if constrained := [row for row, request in enumerate(requests) if request.matcher]:
            parameters[constrained, kernels.MASK_ROW.value] = range(len(constrained))
            allowed = (allowed_by_grammar(requests[row]) for row in constrained)
            bits = np.stack([np.packbits(each, bitorder="little") for each in allowed])
            masks = upload(bits, self._device)
        tokens = results = self._counts.new_empty(len(requests))
        kernels.sample[(len(requests),)](
            *(scores, upload(parameters, self._device), self._counts, masks, tokens),
            *(NO_TOKEN, self._vocab_size),
            **self._tiles,
        )
        if scored:
            num_top = max(params.top_logprobs or 0 for params in all_params)
            chosen = tokens.index_select(0, scored_rows)
            results = torch.cat([tokens, _pack_scores(logprobs, chosen, num_top)])
        copy = results.to("cpu", non_blocking=True)
        return CudaTokens(tokens, [requests[row] for row in scored], copy)

    def _start(self, newcomers: list[tuple[Request, int]]) -> None:
        """Sets up the slots of requests that are new to them."""
        penalized, in_prompts = [], []
        for request, slot in newcomers:
            params = _params(request)
            self._biases.pop(slot, None)
            self._num_counted.pop(slot, None)
            if params.logit_bias:
                ids, amounts = zip(*params.logit_bias, strict=True)
                self._biases[slot] = np.array(ids, np.int64), np.array(amounts, np.float32)
            penalties = repetition_factor(params), params.frequency_penalty, params.presence_penalty
            if has_penalties := penalties != (1, 0, 0):
                self._num_counted[slot] = request.num_prompt_tokens
                penalized.append(slot)
                prompt = np.array(request.tokens[: request.num_prompt_tokens], np.int64)
                in_prompts.append(slot * self._vocab_size + prompt)
            top_k = params.top_k if params.top_k < self._vocab_size else 0
            filters = temperature_of(params), top_k, params.top_p, params.min_p
            self._parameters[slot] = (*filters, *penalties, slot if has_penalties else -1, -1, 0)
        if penalized:
            self._counts.index_fill_(0, upload(np.array(penalized), self._device), 0)
            places = upload(np.concatenate(in_prompts), self._device)
            self._counts.view(-1).index_fill_(0, places, kernels.IN_PROMPT.value)

    def _count_new_outputs(self, requests: list[Request], slots: list[int]) -> None:
        places, num_counted = [], self._num_counted
        for request, slot in zip(requests, slots, strict=True):
            if slot in num_counted:
                for token in request.tokens[num_counted[slot] :]:
                    places.append(slot * self._vocab_size + token)
                num_counted[slot] = len(request.tokens)
        if places:
            amounts = self._counts.new_full((len(places),), kernels.PER_OUTPUT.value)
            self._counts.view(-1).index_add_(0, upload(np.array(places), self._device), amounts)

    def _add_biases(self, scores: Tensor, requests: list[Request], slots: list[int]) -> None:
        """Each `logit_bias`, and minus infinity for the stop tokens that `min_tokens` holds off."""
        places, amounts = [], []
        for row, (request, slot) in enumerate(zip(requests, slots, strict=True)):
            if slot in self._biases:
                places.append(row * self._vocab_size + self._biases[slot][0])
                amounts.append(self._biases[slot][1])
            # A grammar's mask takes `min_tokens` into account itself.
            has_minimum = _params(request).min_tokens and not request.matcher
            if has_minimum and (stop_tokens := premature_stop_tokens(request)):
                places.append(row * self._vocab_size + np.array(stop_tokens))
                amounts.append(np.full(len(stop_tokens), -math.inf, np.float32))
        if places:
            at, added = (upload(np.concatenate(each), self._device) for each in (places, amounts))
            scores.view(-1).index_add_(0, at, added)

    def _warm_up(self) -> None:
        """Has Triton compile the kernel, and CUDA load torch's, before the first request."""
        params = SamplingParams(9, logit_bias=((0, 1.0),), presence_penalty=1, top_logprobs=1)
        logits = torch.zeros(1, self._vocab_size, device=self._device)
        self.sample(logits, [Request("warm-up", [0, 0], 1, params)])


def _params(request: Request) -> SamplingParams:
    assert request.generation is not None
    return request.generation


def _pack_scores(logprobs: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    """The scored rows as `CudaTokens.copy` holds them."""
    own = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
    top = logprobs.topk(num_top)
    bits = torch.cat([own, top.values], 1).view(torch.int32)
    return torch.cat([bits, top.indices.int()], 1).flatten()
