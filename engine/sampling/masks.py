"""Rules out the tokens that a grammar or `min_tokens` forbids. Some token always remains."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.scheduler.request import Request


def forbid(logits: Tensor, requests: list[Request]) -> None:
    """On a CPU. Changes `logits`, which has a row for each request."""
    for row, request in enumerate(requests):
        if request.matcher:
            logits[row].masked_fill_(torch.from_numpy(~allowed_by_grammar(request)), -math.inf)
        elif stop_tokens := premature_stop_tokens(request):
            logits[row, stop_tokens] = -math.inf


def premature_stop_tokens(request: Request) -> list[int]:
    """The request's stop tokens while it has fewer outputs than `min_tokens`, and then none."""
    assert request.generation is not None
    return list(request.generation.stop_token_ids) if _is_early(request) else []


def allowed_by_grammar(request: Request) -> NDArray[np.bool_]:
    """For each token, whether the request's grammar and `min_tokens` let the token come next."""
    matcher, params = request.matcher, request.generation
    assert matcher is not None
    assert params is not None
    allowed = matcher.allowed.copy()
    allowed[list(params.stop_token_ids)] = matcher.accepts and not _is_early(request)
    # A stop token that is also text may be the grammar's only way on. Then it ends the output.
    return allowed if allowed.any() else matcher.allowed


def _is_early(request: Request) -> bool:
    assert request.generation is not None
    return len(request.tokens) - request.num_prompt_tokens < request.generation.min_tokens
