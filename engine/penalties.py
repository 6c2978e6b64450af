"""Penalties, worked out from a request's tokens at each step, so any worker can continue it."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.request import Request


def penalize(logits: Tensor, requests: list[Request]) -> Tensor:
    """May change `logits`, which has a row for each request.

    Repetition is transformers', and counts the prompt. The other two are OpenAI's, and do not.
    """
    for row, request in enumerate(requests):
        how = request.generation
        assert how is not None
        if how.repetition_penalty != 1:
            logits = logits.float()
            seen = torch.from_numpy(np.unique(request.tokens)).to(logits.device)
            scores, by = logits[row, seen], how.repetition_penalty
            logits[row, seen] = torch.where(scores < 0, scores * by, scores / by)
        if (how.frequency_penalty or how.presence_penalty) and request.output_ids:
            logits = logits.float()
            made, counts = np.unique(request.output_ids, return_counts=True)
            amounts = torch.from_numpy(counts * how.frequency_penalty + how.presence_penalty)
            logits[row, torch.from_numpy(made).to(logits.device)] -= amounts.to(logits)
    return logits
