"""Chooses tokens from logits. No random state is kept, so any worker can continue a stream."""

import hashlib
import struct

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.request import NO_TOKEN, Generation

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # Finite in float32, or a forbidden token's logit would become NaN.
_ROWS_AT_ONCE = 16  # Bounds the float64 copies of the vocabulary.
_LIKELY_TOKENS = 256  # Sorting these few is nearly always enough to find the top-p cut.


def noise(seed: int, choice_index: int, position: int) -> float:
    """Uniform in [0, 1), and a function of these three alone."""
    digest = hashlib.sha256(struct.pack("<3Q", seed, choice_index, position)).digest()
    return (int.from_bytes(digest[:8], "little") >> 11) / 2**53


def sample(logits: Tensor, generations: list[Generation], positions: list[int]) -> list[int]:
    """One token for each row of `logits`. `positions` are those of the new tokens.

    A row that holds NaN or infinity gives `NO_TOKEN`.
    """
    # On a CPU, numpy's argmax is many times faster than torch's.
    tokens: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    finite = logits[range(len(tokens)), tokens].isfinite().tolist()  # argmax stops at a NaN.
    tokens = [token if ok else NO_TOKEN for token, ok in zip(tokens, finite, strict=True)]
    random = [
        r for r, how in enumerate(generations) if how.temperature >= _GREEDY_BELOW and finite[r]
    ]
    if logits.is_cpu:
        for row in random:
            tokens[row] = _draw_on_cpu(logits[row], generations[row], positions[row])
        return tokens
    for first in range(0, len(random), _ROWS_AT_ONCE):
        rows = random[first : first + _ROWS_AT_ONCE]
        drawn = _draw(logits[rows], [generations[r] for r in rows], [positions[r] for r in rows])
        for row, token in zip(rows, drawn, strict=True):
            tokens[row] = token
    return tokens


def _draw_on_cpu(logits: Tensor, how: Generation, position: int) -> int:
    """Gives what `_draw` would. A row stays in the CPU's cache, and dropped tokens cost nothing."""
    probs = (logits.float() / min(how.temperature, _HOTTEST)).softmax(-1)
    values, kept = probs.numpy(), None
    least = np.float32(how.min_p) * values.max() if how.min_p else 0.0
    top_k = how.top_k if how.top_k < len(values) else 0
    if top_k or how.top_p < 1:
        least = max(least, _least_kept_on_cpu(values, top_k, how.top_p))
    if least:
        kept = np.flatnonzero(values >= least)
        probs = torch.from_numpy(values[kept])
    cumulative = probs.cumsum(-1, dtype=torch.float64).numpy()
    point = noise(how.seed, how.choice_index, position) * cumulative[-1]
    index = min(int(cumulative.searchsorted(point, "right")), len(cumulative) - 1)
    return index if kept is None else int(kept[index])


def _least_kept_on_cpu(probs: NDArray[np.float32], top_k: int, top_p: float) -> float:
    width = top_k or _LIKELY_TOKENS
    while True:
        best = np.partition(probs, -width)[-width:] if width < len(probs) else probs
        best = np.sort(best)[::-1]
        mass = best.cumsum(dtype=np.float64)
        wanted = top_p * mass[-1] if top_k else top_p
        if mass[-1] >= wanted or width >= len(probs):
            return float(best[min(int(mass.searchsorted(wanted)), len(best) - 1)])
        width *= 16


def _draw(logits: Tensor, generations: list[Generation], positions: list[int]) -> list[int]:
    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=logits.device)[:, None]

    vocab_size = logits.shape[1]
    temperature = column([min(how.temperature, _HOTTEST) for how in generations]).float()
    probs = (logits.float() / temperature).softmax(-1)
    top_k = [how.top_k if how.top_k < vocab_size else 0 for how in generations]
    top_p = [how.top_p for how in generations]
    if any(top_k) or min(top_p) < 1:
        probs *= probs >= _least_kept(probs, column([*top_k]).long(), column(top_p))
    if any(min_p := [how.min_p for how in generations]):
        probs *= probs >= column(min_p).float() * probs.amax(-1, keepdim=True)
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    noises = [
        noise(how.seed, how.choice_index, position)
        for how, position in zip(generations, positions, strict=True)
    ]
    tokens = torch.searchsorted(cumulative, column(noises) * cumulative[:, -1:], right=True)
    return tokens[:, 0].clamp(max=vocab_size - 1).tolist()


def _least_kept(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's smallest probability that top-k, and then top-p of what is left, keeps."""
    vocab_size = probs.shape[1]
    unfiltered = (top_k == 0) & (top_p >= 1)
    width = max(int(top_k.max()), _LIKELY_TOKENS)
    while True:
        best = probs.topk(min(width, vocab_size)).values
        mass = best.cumsum(-1, dtype=torch.float64)
        wanted = top_p * torch.where(top_k > 0, mass.gather(1, (top_k - 1).clamp(min=0)), 1.0)
        if width >= vocab_size or ((mass[:, -1:] >= wanted) | unfiltered).all():
            last = torch.searchsorted(mass, wanted).clamp(max=best.shape[1] - 1)
            return best.gather(1, last).masked_fill(unfiltered, 0)
        width *= 16
