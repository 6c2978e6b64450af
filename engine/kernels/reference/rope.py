"""Applies rotary position embeddings (RoPE). `engine/layers/rope.py` computes the angles."""

import torch
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `heads`, which is [rows][head][dim]. Item i is paired with item i + dim / 2."""
    cos, sin = cos[:, None], sin[:, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
