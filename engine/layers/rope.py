"""Computes the angles of rotary position embeddings (RoPE), for each type of RoPE scaling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class RotaryEmbedding:
    """Maps positions to RoPE's cosines and sines. The attention kernels apply the rotation."""

    def __init__(self, parameters: dict[str, Any], head_dim: int, device: torch.device) -> None:
        rotated = _rotated_dims(parameters, head_dim)
        self._unrotated_pairs = (head_dim - rotated) // 2
        # A partial RoPE's frequencies span the whole range, unless its type is "proportional".
        span = head_dim if parameters["rope_type"] == "proportional" else rotated
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / span
        frequencies = 1.0 / parameters["rope_theta"] ** exponents  # Radians per position.
        self.frequencies = (frequencies * _frequency_scale(parameters, frequencies)).to(device)
        self.magnitude = _magnitude(parameters)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos and sin, each float32 [rows][head_dim / 2]."""
        # Float32 cosines may differ in their last bit with a token's place in the batch.
        angles = (positions[:, None] * self.frequencies).double()
        cos, sin = (angles.cos() * self.magnitude).float(), (angles.sin() * self.magnitude).float()
        if unrotated := self._unrotated_pairs:
            return F.pad(cos, (0, unrotated), value=1), F.pad(sin, (0, unrotated))
        return cos, sin


def partial_rope_order(rope: dict[str, Any], head_dim: int) -> Tensor:
    """The order in which the attention kernels need the dimensions of a partly rotated head.

    A checkpoint's rotated dimensions come first, and pair up among themselves. The kernels pair
    dimension i with i + head_dim / 2.
    """
    rotated, others = torch.arange(head_dim).tensor_split([_rotated_dims(rope, head_dim)])
    return torch.cat([rotated.view(2, -1), others.view(2, len(others) // 2)], 1).flatten()


def _rotated_dims(rope: dict[str, Any], head_dim: int) -> int:
    return int(head_dim * rope.get("partial_rotary_factor", 1))


def _frequency_scale(rope: dict[str, Any], frequencies: Tensor) -> Tensor | float:
    """Return the factor by which the RoPE scaling multiplies each frequency."""
    trained, factor = rope["original_max_position_embeddings"], float(rope["factor"])
    match rope["rope_type"]:
        case "none":  # The model has no position embedding, so every angle is 0.
            return 0.0
        case "linear" | "proportional":
            return 1 / factor
        case "longrope":
            return torch.tensor(rope["short_factor"], dtype=torch.float32).reciprocal()
        case "llama3":
            turns = trained * frequencies / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            stretched: Tensor = (high - turns) / (high - low)
        case "yarn":
            pairs = len(frequencies)
            # Find the pairs of dimensions that make beta full turns over the trained length.
            first, last = (
                pairs * math.log(trained / (beta * math.tau), rope["rope_theta"])
                for beta in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
            )
            if rope.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            stretched = (torch.arange(pairs) - first) / ((last - first) or 1e-3)
        case _:
            return 1.0
    # Fast dimensions keep their frequency, slow ones are stretched, and the rest are blended.
    return 1 + stretched.clamp(0, 1) * (1 / factor - 1)


def _magnitude(rope: dict[str, Any]) -> float:
    """Return the factor on cos and sin, which transformers calls the attention factor."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + growth / math.log(rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((10 + rope["mscale"] * growth) / (10 + rope["mscale_all_dim"] * growth))
    return 1 + growth / 10
