"""Counts the weights in a model's matrices, from its configuration alone."""

from typing import NamedTuple

from kvrelay.common.model.config import ModelConfig


class LayerWeights(NamedTuple):
    """The weights in one layer's matrices. Norms, biases and the experts' router are left out."""

    mixer: int  # Attention, or the recurrent mixer that replaces it.
    dense_mlp: int  # The MLP that every token passes through. Beside experts, it is the shared one.
    experts: int = 0  # All routed experts.
    active_experts: int = 0  # The routed experts that one token passes through.

    @property
    def total(self) -> int:
        return self.mixer + self.dense_mlp + self.experts

    @property
    def active(self) -> int:
        """The weights that one token is multiplied by."""
        return self.mixer + self.dense_mlp + self.active_experts


def layer_weights(config: ModelConfig) -> list[LayerWeights]:
    """The weights of each layer."""
    per_width = 3 * config.hidden_size  # An MLP has a gate, an up and a down matrix.
    experts, counted = config.experts, []
    for layer, kind in enumerate(config.layer_kinds):
        shares_kv = layer >= config.num_layers - config.num_kv_shared_layers
        mixer = _mixer_weights(config, kind, shares_kv=shares_kv)
        factor = config.kv_shared_mlp_factor if shares_kv else 1
        if experts and layer in experts.layers:
            expert, shared = per_width * experts.width, per_width * experts.shared_width * factor
            routed = expert * experts.count, expert * experts.per_token
            counted.append(LayerWeights(mixer, shared, *routed))
        else:
            counted.append(LayerWeights(mixer, per_width * config.intermediate_size * factor))
    return counted


def active_weights(config: ModelConfig) -> int:
    """The weights that one token is multiplied by, over all layers."""
    return sum(layer.active for layer in layer_weights(config))


def replicated_weights(config: ModelConfig, layer: int) -> int:
    """How many of a layer's weights every tensor-parallel rank holds in full.

    Only a recurrent layer has such weights: those of its input projection.
    """
    if (shape := config.recurrent) and layer in shape.layers:
        return config.hidden_size * (shape.width + shape.channels)
    return 0


def vocabulary_weights(config: ModelConfig, *, with_head: bool) -> int:
    """The weights of the embeddings and, if asked for, of an output head that is not tied."""
    tables = 2 if with_head and not config.tied_embeddings else 1
    per_layer = config.num_layers * config.per_layer_input_size
    return config.vocab_size * (tables * config.hidden_size + per_layer)


def _mixer_weights(config: ModelConfig, kind: str, *, shares_kv: bool) -> int:
    hidden, heads = config.hidden_size, config.num_heads
    if kind == "recurrent" and (shape := config.recurrent):
        return hidden * (2 * shape.width + shape.channels + shape.heads)
    if not (latent := config.latent):
        num_kv_heads, head_dim = config.head_shape(kind)
        kv_matrices = 0 if shares_kv else 1 if kind == "full" and config.keys_are_values else 2
        return hidden * head_dim * (2 * heads + kv_matrices * num_kv_heads)
    query_width = heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim)
    query = latent.q_lora_rank * (hidden + query_width) or hidden * query_width
    expansion = latent.kv_lora_rank * heads * (latent.qk_nope_head_dim + latent.v_head_dim)
    return query + hidden * latent.key_width + expansion + heads * latent.v_head_dim * hidden
