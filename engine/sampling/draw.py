"""Draws tokens with numpy and torch.

This is the reference for the C++ and Triton kernels, and what a CPU without a compiler uses.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.sampling.noise import noise_keys, token_noise
from kvrelay.engine.sampling.params import NO_TOKEN, SamplingParams

# A function that does what `sample` does.
Draw = Callable[[Tensor, list[SamplingParams], list[int]], list[int]]

_GREEDY_BELOW = 1e-5  # A lower temperature is treated as 0.
# An infinite temperature would turn a forbidden token's logit, minus infinity, into NaN.
_MAX_TEMPERATURE = 1e30
# Top-p first sorts only this many of the likeliest tokens, which is nearly always enough.
_LIKELY_TOKENS = 256


def temperature_of(params: SamplingParams) -> float:
    """The temperature to divide by, or 0 for greedy."""
    return min(params.temperature, _MAX_TEMPERATURE) if params.temperature >= _GREEDY_BELOW else 0.0


def sample(logits: Tensor, all_params: list[SamplingParams], positions: list[int]) -> list[int]:
    """One token for each row of `logits`. `positions` are those of the new tokens.

    A row gives `NO_TOKEN` if it holds NaN, or if its largest logit is infinite.
    """
    tokens: list[int] = logits.numpy().argmax(-1).tolist()  # Far faster than torch's argmax.
    finite = logits[range(len(tokens)), tokens].isfinite().tolist()  # argmax stops at a NaN.
    for row, params in enumerate(all_params):
        if not finite[row]:
            tokens[row] = NO_TOKEN
        elif temperature_of(params):
            tokens[row] = _draw(logits[row], params, positions[row])
    return tokens


def _draw(logits: Tensor, params: SamplingParams, position: int) -> int:
    """Of the tokens that the filters keep, the one with the largest probability over its noise."""
    probs = (logits.float() / temperature_of(params)).softmax(-1).numpy()
    threshold = np.float32(params.min_p) * probs.max() if params.min_p else 0.0
    top_k = params.top_k if params.top_k < len(probs) else 0
    if top_k or params.top_p < 1:
        threshold = max(threshold, _least_kept(probs, top_k, params.top_p))
    kept = np.flatnonzero(probs >= threshold)
    [key] = noise_keys([(params.seed, params.choice_index, position)])
    return int(kept[(probs[kept] / token_noise(key, kept.astype(np.uint32))).argmax()])


def _least_kept(probs: NDArray[np.float32], top_k: int, top_p: float) -> float:
    """The smallest probability that top-k, and then top-p of what is left, keeps."""
    width = top_k or _LIKELY_TOKENS
    while True:
        best = np.partition(probs, -width)[-width:] if width < len(probs) else probs
        best = np.sort(best)[::-1]
        mass = best.cumsum(dtype=np.float64)
        wanted = top_p * mass[-1] if top_k else top_p
        if mass[-1] >= wanted or width >= len(probs):
            return float(best[min(int(mass.searchsorted(wanted)), len(best) - 1)])
        width *= 16
