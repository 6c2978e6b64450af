"""`ModelConfig`: a model's `config.json`, checked, in one shape for every supported family.

`storage/model_fingerprint.py` hashes these values into the keys of stored pages. Add a new field
there too, if the field changes what the model computes.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class HeadShape(NamedTuple):
    """The keys and values that an attention layer has for one token."""

    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentConfig:
    """The shape of multi-head latent attention and its indexer, named as in `config.json`."""

    q_lora_rank: int  # 0 if the queries come straight from the hidden state.
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    # All three are 0 in a model without an indexer, where a token attends to every earlier token.
    index_n_heads: int = 0
    index_head_dim: int = 0
    index_topk: int = 0

    @property
    def has_indexer(self) -> bool:
        return self.index_topk > 0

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
    width: int  # The intermediate size of one routed expert.
    shared_width: int = 0  # The intermediate size of the MLP that every token also passes through.
    # What turns the router's logits into scores. A token takes the experts that score best, and
    # their scores are its routing weights.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # Whether a token's routing weights are rescaled to sum to 1.
    scale: float = 1.0  # Multiplies the routing weights.
    # With sigmoid scoring, a token's experts all come from its best `groups_per_token` groups. A
    # group's score is the sum of its two best experts' scores.
    groups: int = 1
    groups_per_token: int = 1
    # An expert computes activation(gate) * up. gpt-oss's "clamped_swiglu" is instead
    # gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit.
    activation: Literal["silu", "gelu", "clamped_swiglu"] = "silu"
    swiglu_alpha: float = 0.0
    swiglu_limit: float = 0.0


@dataclass(frozen=True)
class RecurrentConfig:
    """The shape of a hybrid model's recurrent layers, which are Mamba-2 or Gated DeltaNet.

    In both, a head's state is a matrix [state_size][head_dim]. A token writes to the state with a
    *key* (Mamba's B) and reads from it with a *query* (Mamba's C), each of `state_size` items.
    """

    layers: tuple[int, ...]  # The layers that have a recurrent mixer in place of attention.
    heads: int
    head_dim: int
    groups: int  # The heads of one group share a key and a query.
    state_size: int
    taps: int  # The convolution's kernel size, in tokens.
    time_step_limit: tuple[float, float] = 0.0, math.inf  # Mamba-2 clamps a time step to this.
    kind: Literal["mamba2", "delta_net"] = "mamba2"
    # Whether head h is in the group h % groups, as in the GGUF files of DeltaNet models. Otherwise
    # a group's heads are adjacent.
    has_interleaved_groups: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of the convolution's input, which has the heads, the keys and the queries."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def conv_state_items(self) -> int:
        """The number of elements in the convolution's state: its inputs for the last few tokens."""
        return (self.taps - 1) * self.channels

    @property
    def state_items(self) -> int:
        """The number of elements in one layer's state for one sequence.

        The convolution's [earlier token][channel] comes first, then the heads'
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
    logit_cap: float = 0.0  # Unless 0, the logits become cap * tanh(logits / cap).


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
    window_heads: HeadShape | None = None  # Set if sliding-window layers have their own shape.
    recurrent: RecurrentConfig | None = None
    scales: ScaleFactors = ScaleFactors()
    # Whether each head has a *sink*: a logit that joins attention's softmax but has no value.
    has_attention_sinks: bool = False
    # Whether a full-attention layer takes its values from its key projection.
    keys_are_values: bool = False
    # The last few layers may have no KV of their own, and attend to an earlier layer's.
    num_kv_shared_layers: int = 0
    kv_shared_mlp_factor: int = 1  # How many times wider the MLP of a layer without KV is.
    # The width of a second embedding that each layer gets of each token, or 0 for none.
    per_layer_input_size: int = 0
    # Layers for multi-token prediction. They follow the others in the checkpoint, and are not run.
    num_mtp_layers: int = 0
    # Whether `max_positions` already includes the factor of a linear RoPE scaling.
    max_positions_is_scaled: bool = False
    # Of safetensors weights. The weights' revision covers this field, and the fingerprint does not.
    quantization: QuantizationConfig | None = None
    # The tokens whose logits are minus infinity, from `generation_config.json`. KV is unchanged.
    suppressed_tokens: tuple[int, ...] = ()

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
        recurrent = self.recurrent.layers if self.recurrent else ()
        return tuple(
            "recurrent" if layer in recurrent else "window" if window else without_window
            for layer, window in enumerate(self.windows)
        )

    def head_shape(self, layer_kind: str) -> HeadShape:
        """The KV heads of a kind of attention layer, as `layer_kinds` names the kinds."""
        if layer_kind == "window" and self.window_heads:
            return self.window_heads
        return HeadShape(self.num_kv_heads, self.head_dim)

    def kv_source(self, layer: int) -> int:
        """The layer whose KV `layer` attends to: the last one of its kind that has KV so far."""
        kinds, last = self.layer_kinds, min(layer, self.num_layers - self.num_kv_shared_layers - 1)
        return next(source for source in range(last, -1, -1) if kinds[source] == kinds[layer])
