"""Rules out the tokens that a grammar or `min_tokens` forbids. Some token always remains."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.grammar import Matcher
from kvrelay.engine.request import Request


def forbid(logits: Tensor, requests: list[Request]) -> None:
    """Changes `logits`, which has a row for each request."""
    for row, request in enumerate(requests):
        how = request.generation
        assert how is not None
        is_early = len(request.tokens) - request.num_prompt_tokens < how.min_tokens
        if request.matcher:
            allowed = _allowed(request.matcher, list(how.stop_token_ids), is_early)
            logits[row].masked_fill_(torch.from_numpy(~allowed).to(logits.device), -math.inf)
        elif is_early and how.stop_token_ids:
            logits[row, list(how.stop_token_ids)] = -math.inf


def _allowed(matcher: Matcher, stop_tokens: list[int], is_early: bool) -> NDArray[np.bool_]:
    allowed = matcher.allowed.copy()
    allowed[stop_tokens] = matcher.accepts and not is_early
    # A stop token that is also text may be the grammar's only way on. Then it ends the output.
    return allowed if allowed.any() else matcher.allowed
