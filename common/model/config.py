"""The shape of a hybrid model's Mamba-2 layers."""

import math
from dataclasses import dataclass
from typing import Any

from kvrelay.common.model.config_values import count
from kvrelay.common.model.registry import layer_types


@dataclass(frozen=True)
class MambaConfig:
    layers: tuple[int, ...]  # Those that have it in place of attention.
    heads: int
    head_dim: int
    groups: int  # Of heads that share B and C.
    state_size: int
    taps: int  # Of the convolution.
    time_step_limit: tuple[float, float]

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """What the convolution mixes over time: x, B and C."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def tail_items(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def state_items(self) -> int:
        """The convolution's [earlier token][channel], then the SSM's [head][state][head_dim]."""
        return self.tail_items + self.width * self.state_size


def read_mamba(raw: dict[str, Any]) -> MambaConfig:
    kinds = layer_types(raw, "linear_attention", "full_attention")
    heads, groups = count(raw, "mamba_n_heads"), count(raw, "mamba_n_groups")
    head_dim, rest = divmod(count(raw, "mamba_expand") * count(raw, "hidden_size"), heads)
    if rest or raw.get("mamba_d_head", "auto") not in ("auto", head_dim):
        raise ValueError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
    if heads % groups:
        raise ValueError("mamba_n_groups must divide mamba_n_heads")
    # JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
    limits = [
        float(limit.get("__float__", "nan") if isinstance(limit, dict) else limit)
        for limit in raw.get("time_step_limit") or (0, math.inf)
    ]
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
        raise ValueError(f"time_step_limit must be a least and a greatest step, not {limits}")
    return MambaConfig(
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_size=count(raw, "mamba_d_state"),
        taps=count(raw, "mamba_d_conv"),
        time_step_limit=(limits[0], limits[1]),
    )
