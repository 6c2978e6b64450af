"""Rules out the tokens that a grammar or `min_tokens` forbids. Some token always remains."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.sampling.params import SamplingState


def apply_masks(logits: Tensor, requests: list[SamplingState]) -> None:
    """Sets the logits of forbidden tokens to minus infinity, in place and on a CPU."""
    for row, request in enumerate(requests):
        if request.grammar_mask:
            logits[row].masked_fill_(torch.from_numpy(~allowed_by_grammar(request)), -math.inf)
        elif stop_tokens := premature_stop_tokens(request):
            logits[row, stop_tokens] = -math.inf


def premature_stop_tokens(request: SamplingState) -> list[int]:
    """The request's stop tokens while it has fewer outputs than `min_tokens`, and then none."""
    return list(request.params.stop_token_ids) if _is_too_short(request) else []


def allowed_by_grammar(request: SamplingState) -> NDArray[np.bool_]:
    """For each token, whether the request's grammar and `min_tokens` let the token come next."""
    mask = request.grammar_mask
    assert mask is not None
    allowed = mask.allowed.copy()
    allowed[list(request.params.stop_token_ids)] = mask.accepts and not _is_too_short(request)
    # A stop token that is also text may be the only token that the grammar allows. It is then
    # chosen, and ends the output.
    return allowed if allowed.any() else mask.allowed


def _is_too_short(request: SamplingState) -> bool:
    return len(request.tokens) - request.num_prompt_tokens < request.params.min_tokens
