"""The layers of Gemma 4: norms around both halves, and optional experts and per-layer inputs."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.attention.normed_values import NormedValueProjections
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import LayerIndex, StepCaches
from kvrelay.engine.layers.mlp import load_gated_mlp
from kvrelay.engine.layers.moe import load_experts, load_router
from kvrelay.engine.layers.per_layer_embedding import PerLayerInput
from kvrelay.engine.models.base import FamilyLayers
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config, hidden = loader.config, loader.config.hidden_size
    projections = NormedValueProjections(loader.at("self_attn"), index.in_model)
    has_kv = config.kv_source(index.in_model) == index.in_model
    width = config.intermediate_size * (1 if has_kv else config.kv_shared_mlp_factor)
    layer = LayerModules(
        mixer_norm=loader.rms_norm("input_layernorm", hidden),
        mixer=AttentionMixer(projections, config, index),
        after_mixer=loader.rms_norm("post_attention_layernorm", hidden),
        mlp_norm=loader.rms_norm("pre_feedforward_layernorm", hidden),
        mlp=load_gated_mlp(loader.at("mlp"), width, loader.kernels.gelu_mul),
        after_mlp=loader.rms_norm("post_feedforward_layernorm", hidden),
        after_layer=_LayerEnd(loader, index.in_model),
    )
    return _with_experts(layer, loader) if config.experts else layer


class _LayerEnd:
    """Adds the layer's per-layer input, if the model has those, and scales the layer's output."""

    def __init__(self, loader: WeightLoader, layer: int) -> None:
        self._add_input = (
            PerLayerInput(loader, layer) if loader.config.per_layer_input_size else None
        )
        self._scale = float(loader.read("layer_scalar", 1, as_float32=True))

    def __call__(self, x: Tensor, caches: StepCaches) -> Tensor:
        if self._add_input:
            assert caches.per_layer_inputs is not None
            x = self._add_input(x, caches.per_layer_inputs)
        return x.mul_(self._scale)


def _with_experts(dense: LayerModules, loader: WeightLoader) -> LayerModules:
    """Add routed experts beside the dense MLP. Both have norms of their own, before and after."""
    config, hidden, after_both = loader.config, loader.config.hidden_size, dense.after_mlp
    assert after_both is not None
    router_scale = loader.read("router.scale", hidden, as_float32=True) * hidden**-0.5
    router_norm = partial(loader.kernels.rms_norm, weight=router_scale, eps=config.norm_eps)
    router = load_router(loader, "router.proj")
    experts = load_experts(loader, expert_scales="router.per_expert_scale")
    before_experts = loader.rms_norm("pre_feedforward_layernorm_2", hidden)
    after_dense, after_experts = (
        loader.rms_norm(f"post_feedforward_layernorm_{n}", hidden) for n in (1, 2)
    )

    def side_by_side(x: Tensor, _: Tensor | None) -> Tensor:
        """Return both partial outputs in one tensor, so that one all-reduce sums both."""
        routed = experts(before_experts(x), router(router_norm(x)), None)
        return torch.cat([dense.mlp(dense.mlp_norm(x), None), routed], 1)

    def join(both: Tensor) -> Tensor:
        first, second = (half.contiguous() for half in both.chunk(2, 1))
        return after_both(after_dense(first).add_(after_experts(second)))

    return replace(dense, mlp_norm=lambda x: x, mlp=side_by_side, after_mlp=join)


LAYERS = FamilyLayers(
    load_layer, float16_error="Gemma's activations overflow float16. Pass --dtype bfloat16."
)
