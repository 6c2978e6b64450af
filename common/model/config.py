"""`ModelConfig`: a model's `config.json`, checked, in one shape for every supported family.

`storage/model_fingerprint.py` hashes these values into the keys of stored pages. Add a new field
there too, if the field changes what the model computes.
"""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LatentConfig:
    """The shape of multi-head latent attention and its indexer, named as in `config.json`."""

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
        """The elements of one token that attention reads: the latent vector and the RoPE key."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def token_width(self) -> int:
        """The elements that the cache stores for one token: attention's key, then the indexer's."""
        return self.key_width + self.index_head_dim


@dataclass(frozen=True)
class ExpertsConfig:
    """The shape and the routing rule of a mixture of experts."""

    layers: tuple[int, ...]  # The layers that have experts. The others have a dense MLP.
    count: int  # Routed experts in a layer.
    per_token: int  # Routed experts that one token passes through.
    shared: int  # Shared experts, which every token passes through.
    width: int  # The intermediate size of one expert.
    groups: int  # The routed experts are divided into this many groups.
    groups_per_token: int  # A token's experts all come from its best few groups.
    normalize: bool  # Whether a token's routing weights are rescaled to sum to 1.
    scale: float  # Multiplies the routing weights.


@dataclass(frozen=True)
class MambaConfig:
    """The shape of a hybrid model's Mamba-2 layers."""

    layers: tuple[int, ...]  # The layers that have Mamba-2 in place of attention.
    heads: int
    head_dim: int
    groups: int  # The heads of one group share the state space model's (SSM's) B and C.
    state_size: int
    taps: int  # The convolution's kernel size, in tokens.
    time_step_limit: tuple[float, float]  # The range to which a time step is clamped.

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of the convolution's input, which is x, B and C side by side."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def conv_state_items(self) -> int:
        """The number of elements in the convolution's state: its inputs for the last few tokens."""
        return (self.taps - 1) * self.channels

    @property
    def state_items(self) -> int:
        """The number of elements in one layer's state for one sequence.

        The convolution's [earlier token][channel] comes first, then the SSM's
        [head][state][head_dim].
        """
        return self.conv_state_items + self.width * self.state_size


@dataclass(frozen=True)
class ScaleFactors:
    """Constants by which some families multiply their activations. Llama's are all 1."""

    embedding: float = 1.0
    query: float = 1.0  # Applied on top of the usual 1 / sqrt(head_dim).
    branch: float = 1.0  # Applied to what attention or the MLP adds to the residual.
    logits: float = 1.0


@dataclass(frozen=True)
class WeightScheme:
    """How a quantized matrix is stored in safetensors. The weights' revision hashes the fields."""

    layout: str  # Names the reader, in `engine/quantization/checkpoints/registry.py`.
    bits: int
    group_size: int | None = None  # The inputs that share a scale, or None for a whole row.
    block_rows: int = 1  # The adjacent outputs that share a scale.
    has_zero_points: bool = False  # Set only in a layout where zero points are optional.
    has_group_indices: bool = False  # Whether a tensor must say which group each input is in.


@dataclass(frozen=True)
class QuantizationConfig:
    """A safetensors checkpoint's `quantization_config`, as `quantization.py` reads it."""

    method: str  # The `quant_method`, such as "awq".
    by_name: dict[str, WeightScheme]  # By a module's name, such as "model.layers.0.mlp.up_proj".
    # For all other modules. The first pattern that matches the start of a name applies.
    by_pattern: tuple[tuple[re.Pattern[str], WeightScheme], ...]


@dataclass(frozen=True)
class ModelConfig:
    """The architecture of a decoder-only model. A reader in `families/` builds it."""

    family: str  # The language model's `model_type`, and its key in `registry.FAMILIES`.
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # With latent attention, only the part of a head that RoPE rotates.
    windows: tuple[int, ...]  # Each layer's sliding window in tokens, or 0 for no window.
    norm_eps: float
    tied_embeddings: bool
    rope: dict[str, Any]  # RoPE's parameters, named as in transformers.
    max_positions: int
    dtype: str  # The checkpoint's dtype, which `--dtype auto` uses.
    latent: LatentConfig | None = None
    experts: ExpertsConfig | None = None
    window_rope: dict[str, Any] | None = None  # Set if sliding-window layers have their own RoPE.
    mamba: MambaConfig | None = None
    scales: ScaleFactors = ScaleFactors()
    # Layers for multi-token prediction. They follow the others in the checkpoint, and are not run.
    num_mtp_layers: int = 0
    # Whether `max_positions` already includes the factor of a linear RoPE scaling.
    max_positions_is_scaled: bool = False
    # Of safetensors weights. The weights' revision covers this field, and the fingerprint does not.
    quantization: QuantizationConfig | None = None

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def max_context(self) -> int:
        """The longest sequence that the model supports, after any linear RoPE scaling."""
        if self.rope["rope_type"] != "linear" or self.max_positions_is_scaled:
            return self.max_positions
        stretched = int(self.rope["original_max_position_embeddings"] * self.rope["factor"])
        return max(self.max_positions, stretched)

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        """What each layer caches of a sequence: "full", "latent", "window" or "recurrent"."""
        without_window = "latent" if self.latent else "full"
        recurrent = self.mamba.layers if self.mamba else ()
        return tuple(
            "recurrent" if layer in recurrent else "window" if window else without_window
            for layer, window in enumerate(self.windows)
        )
