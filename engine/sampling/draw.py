"""Draws tokens on a CPU. No random state is kept, so any worker can continue a stream."""

import hashlib
import struct

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.scheduler.request import NO_TOKEN, SamplingParams

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # Finite in float32, or a forbidden token's logit would become NaN.
_LIKELY_TOKENS = 256  # Sorting these few is nearly always enough to find the top-p cut.


def noise(seed: int, choice_index: int, position: int) -> float:
    """Uniform in [0, 1), and a function of these three alone."""
    digest = hashlib.sha256(struct.pack("<3Q", seed, choice_index, position)).digest()
    return (int.from_bytes(digest[:8], "little") >> 11) / 2**53


def temperature_of(params: SamplingParams) -> float:
    """The temperature to divide by, or 0 for greedy."""
    return min(params.temperature, _HOTTEST) if params.temperature >= _GREEDY_BELOW else 0.0


def sample(logits: Tensor, generations: list[SamplingParams], positions: list[int]) -> list[int]:
    """One token for each row of `logits`. `positions` are those of the new tokens.

    A row that holds NaN or infinity gives `NO_TOKEN`.
    """
    tokens: list[int] = logits.numpy().argmax(-1).tolist()  # Many times faster than torch's.
    finite = logits[range(len(tokens)), tokens].isfinite().tolist()  # argmax stops at a NaN.
    for row, params in enumerate(generations):
        if not finite[row]:
            tokens[row] = NO_TOKEN
        elif temperature_of(params):
            tokens[row] = _draw(logits[row], params, positions[row])
    return tokens


def _draw(logits: Tensor, params: SamplingParams, position: int) -> int:
    """One row at a time stays in the CPU's cache, and dropped tokens then cost nothing."""
    probs = (logits.float() / temperature_of(params)).softmax(-1)
    values, kept = probs.numpy(), None
    least = np.float32(params.min_p) * values.max() if params.min_p else 0.0
    top_k = params.top_k if params.top_k < len(values) else 0
    if top_k or params.top_p < 1:
        least = max(least, _least_kept(values, top_k, params.top_p))
    if least:
        kept = np.flatnonzero(values >= least)
        probs = torch.from_numpy(values[kept])
    cumulative = probs.cumsum(-1, dtype=torch.float64).numpy()
    point = noise(params.seed, params.choice_index, position) * cumulative[-1]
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
