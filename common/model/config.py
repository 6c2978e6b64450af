"""The shape of a hybrid model's Mamba-2 layers."""

import math
from dataclasses import dataclass
from typing import Any

from kvrelay.common.model.config_values import count
from kvrelay.common.model.registry import GEMMA, layer_types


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


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention and its indexer, under the names of `config.json`."""

    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int

    @property
    def key_width(self) -> int:
        """What attention reads of a token. The indexer's key follows it in the cache."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def token_width(self) -> int:
        return self.key_width + self.index_head_dim


@dataclass(frozen=True)
class ExpertsConfig:
    layers: tuple[int, ...]  # Those that have experts.
    count: int
    per_token: int
    shared: int
    width: int
    groups: int
    groups_per_token: int
    normalize: bool
    scale: float


@dataclass(frozen=True)
class ScaleFactors:
    """Constant factors that Llama does not have."""

    embedding: float = 1.0
    query: float = 1.0  # On top of 1 / sqrt(head_dim).
    branch: float = 1.0  # Of what a layer adds to the residual.
    logits: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # With latent attention, the part that RoPE turns.
    windows: tuple[int, ...]  # For each layer, the tokens that a query sees; 0 for all.
    norm_eps: float
    tied_embeddings: bool
    rope: dict[str, Any]
    max_positions: int
    dtype: str
    latent: LatentConfig | None = None
    experts: ExpertsConfig | None = None
    window_rope: dict[str, Any] | None = None  # If layers with a window have their own.
    mamba: MambaConfig | None = None
    scales: ScaleFactors = ScaleFactors()
    num_mtp_layers: int = 0  # For multi-token prediction. They follow the others, and are not run.

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def max_context(self) -> int:
        """The longest sequence that the model supports.

        Linear RoPE scaling stretches `max_positions` by its factor. Gemma's `max_positions` is
        stretched already.
        """
        if self.rope["rope_type"] != "linear" or self.family == GEMMA:
            return self.max_positions
        stretched = int(self.rope["original_max_position_embeddings"] * self.rope["factor"])
        return max(self.max_positions, stretched)

    @property
    def kinds(self) -> tuple[str, ...]:
        """For each layer, what it keeps of a sequence."""
        whole = "latent" if self.latent else "full"
        recurrent = self.mamba.layers if self.mamba else ()
        return tuple(
            "recurrent" if layer in recurrent else "window" if window else whole
            for layer, window in enumerate(self.windows)
        )
