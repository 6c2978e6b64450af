"""Draws tokens on a CPU, and defines the *noise*: the random numbers that every sampler uses.

No random state is kept, so any worker can continue a request and get the same tokens.
"""

import struct
from collections.abc import Iterable
from hashlib import sha256
from itertools import starmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.sampling.params import NO_TOKEN, SamplingParams

_NOISE_KEY = struct.Struct("<3Q")
_GREEDY_BELOW = 1e-5  # A lower temperature is treated as 0.
# An infinite temperature would turn a forbidden token's logit, minus infinity, into NaN.
_MAX_TEMPERATURE = 1e30
# Top-p first sorts only this many of the likeliest tokens, which is nearly always enough.
_LIKELY_TOKENS = 256


def noise(keys: Iterable[tuple[int, int, int]]) -> NDArray[np.float64]:
    """For each (seed, choice index, position), the number in [0, 1) that chooses the token there.

    The number is 53 bits of a hash of its key, so it depends on nothing else.
    """
    digests = b"".join([sha256(packed).digest() for packed in starmap(_NOISE_KEY.pack, keys)])
    first_words = np.frombuffer(digests, "<u8")[::4]
    uniform: NDArray[np.float64] = (first_words >> np.uint64(11)) / 2.0**53
    return uniform


def temperature_of(params: SamplingParams) -> float:
    """The temperature to divide by, or 0 for greedy."""
    return min(params.temperature, _MAX_TEMPERATURE) if params.temperature >= _GREEDY_BELOW else 0.0


def sample(logits: Tensor, all_params: list[SamplingParams], positions: list[int]) -> list[int]:
    """One token for each row of `logits`. `positions` are those of the new tokens.

    A row that holds NaN or infinity gives `NO_TOKEN`.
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
    """Draws a token from one row of logits, by the inverse of the cumulative distribution.

    Rows go one at a time, because a row fits in the CPU's cache, and the tokens that the filters
    drop can then be left out of the sums.
    """
    probs = (logits.float() / temperature_of(params)).softmax(-1)
    values, kept = probs.numpy(), None
    threshold = np.float32(params.min_p) * values.max() if params.min_p else 0.0
    top_k = params.top_k if params.top_k < len(values) else 0
    if top_k or params.top_p < 1:
        threshold = max(threshold, _least_kept(values, top_k, params.top_p))
    if threshold:
        kept = np.flatnonzero(values >= threshold)
        probs = torch.from_numpy(values[kept])
    cumulative = probs.cumsum(-1, dtype=torch.float64).numpy()
    point = noise([(params.seed, params.choice_index, position)])[0] * cumulative[-1]
    index = min(int(cumulative.searchsorted(point, "right")), len(cumulative) - 1)
    return index if kept is None else int(kept[index])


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
