"""Rotary position embeddings: the angles for each position, under each kind of scaling."""

import math
from typing import Any

import torch
from torch import Tensor


class RotaryEmbedding:
    def __init__(self, parameters: dict[str, Any], head_dim: int, device: torch.device) -> None:
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = 1.0 / parameters["rope_theta"] ** exponents  # Radians per position.
        self._frequencies = (frequencies * _slowdown(parameters, frequencies)).to(device)
        self._magnitude = _magnitude(parameters)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, each float32 [rows][head_dim / 2]."""
        # Float32 cosines may differ in their last bit with a row's place in the batch.
        angles = (positions[:, None] * self._frequencies).double()
        return (angles.cos() * self._magnitude).float(), (angles.sin() * self._magnitude).float()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [rows][head][dim]. Item i turns with item i + dim / 2."""
    cos, sin = cos[:, None], sin[:, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _slowdown(rope: dict[str, Any], frequencies: Tensor) -> Tensor | float:
    """What each frequency is multiplied by."""
    trained, factor = rope["original_max_position_embeddings"], float(rope["factor"])
    match rope["rope_type"]:
        case "none":
            return 0.0
        case "linear":
            return 1 / factor
        case "longrope":
            return torch.tensor(rope["short_factor"], dtype=torch.float32).reciprocal()
        case "llama3":
            turns = trained * frequencies / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            stretched: Tensor = (high - turns) / (high - low)
        case "yarn":
            pairs = len(frequencies)
            # The pairs of dimensions that turn beta times over the trained length.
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
