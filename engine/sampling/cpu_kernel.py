"""Draws tokens with the C++ kernel, `kernels/cpu/csrc/sampling.cpp`."""

from functools import partial

import numpy as np
from torch import Tensor

from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.sampling.draw import Draw, sample, temperature_of
from kvrelay.engine.sampling.noise import noise_keys
from kvrelay.engine.sampling.params import SamplingParams


def draw_for(kernels: Kernels) -> Draw:
    """The C++ kernel's `Draw` if `kernels` are the C++ kernels, or else the reference."""
    return partial(_sample, kernels) if isinstance(kernels, CpuKernels) else sample


def _sample(
    kernels: CpuKernels, logits: Tensor, all_params: list[SamplingParams], positions: list[int]
) -> list[int]:
    if not len(logits) == len(all_params) == len(positions):
        raise ValueError("each row of logits needs its parameters and its position")
    logits = logits.float().contiguous()
    # The columns are those of `RowParams` in sampling.cpp.
    table = np.array([(temperature_of(p), p.top_k, p.top_p, p.min_p) for p in all_params], float)
    keys = noise_keys(
        [(p.seed, p.choice_index, at) for p, at in zip(all_params, positions, strict=True)]
    )
    tokens = np.empty(len(all_params), np.int64)
    addresses = logits.data_ptr(), table.ctypes.data, keys.ctypes.data, tokens.ctypes.data
    kernels.library.kv_sample(kernels.threads, *addresses, *logits.shape)
    token_ids: list[int] = tokens.tolist()
    return token_ids
