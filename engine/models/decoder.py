"""A decoder's layers, which the stages divide, and its two ends, which stay on the first rank."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.model_config import ModelConfig
from kvrelay.engine.kernels.base import Attention, AttentionInputs, Kernels
from kvrelay.engine.mesh import Mesh
from kvrelay.engine.models.experts import Experts
from kvrelay.engine.models.grouped import GroupedProjections
from kvrelay.engine.models.latent import LatentAttention, LatentProjections
from kvrelay.engine.models.parts import Mlp, Parts

logger = logging.getLogger(__name__)


class Projections(Protocol):
    def before(self, x: Tensor) -> Tensor:
        """What the family's `Attention` takes."""

    def after(self, attended: Tensor, residual: Tensor | None) -> Tensor: ...


class Layer:
    def __init__(self, model: Parts, number: int, mesh: Mesh) -> None:
        config, parts = model.config, model.at(f"layers.{number}")
        self._index = number - model.share.layers.start  # In this rank's pool.
        self.kind = config.kinds[number]
        self._window = config.windows[number]
        self._sum = mesh.sum
        self._adds_residual = model.share.tp_rank == 0
        self._attention_norm = parts.norm("input_layernorm", config.hidden_size)
        self._projections: Projections
        if config.latent:
            self._projections = LatentProjections(parts.at("self_attn"), config.latent)
        else:
            self._projections = GroupedProjections(parts.at("self_attn"))
        self._mlp_norm = parts.norm("post_attention_layernorm", config.hidden_size)
        self._mlp: Mlp
        if config.experts and number in config.experts.layers:
            self._mlp = Experts(parts.at("mlp"), config.experts)
        else:
            self._mlp = parts.at("mlp").mlp(config.intermediate_size)

    def store_kv(self, x: Tensor, attention: Attention) -> Tensor:
        """Computes and stores the layer's KV. Returns q, k and v for `finish`."""
        qkv = self._projections.before(self._attention_norm(x))
        attention.store(self._index, qkv)
        return qkv

    def finish(self, x: Tensor, qkv: Tensor, attention: Attention) -> Tensor:
        attended = attention.attend(self._index, qkv, self._window)
        x = self._sum(self._projections.after(attended, x if self._adds_residual else None))
        return self._sum(self._mlp(self._mlp_norm(x), x if self._adds_residual else None))


class Ends:
    """The embedding and the output head. Together, a tied model holds their weight once."""

    def __init__(self, model: Parts, *, with_head: bool) -> None:
        config, checkpoint, kernels = model.config, model.checkpoint, model.kernels

        def table(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", config.vocab_size, config.hidden_size)

        if f"model.layers.{config.num_layers}.input_layernorm.weight" in checkpoint:
            logger.warning(
                "the weights have more layers than the %d of config.json", config.num_layers
            )
        embedding = kernels.linear(table("model.embed_tokens"), None)
        self.embed = embedding.rows
        self._norm = model.norm("norm", config.hidden_size)
        self._head = None
        if with_head:
            # As in transformers, a head of its own in the weights overrules the configuration.
            tied = config.tied_embeddings and (
                "lm_head.weight" not in checkpoint
                or torch.equal(table("lm_head"), table("model.embed_tokens"))
            )
            self._head = embedding if tied else kernels.linear(table("lm_head"), None)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            raise RuntimeError("logits were asked of a model that was loaded without its head")
        return self._head(self._norm(hidden))


def cache_group(config: ModelConfig, page_size: int, dtype: str) -> CacheGroup:
    """Of the whole model. Layers with a window keep all their pages, so one group holds all."""
    if latent := config.latent:
        return CacheGroup("latent", config.num_layers, 1, latent.token_width, page_size, dtype)
    shape = config.num_layers, config.num_kv_heads, config.head_dim
    return CacheGroup("full", *shape, page_size, dtype)


def attention_of(config: ModelConfig, kernels: Kernels) -> Callable[[AttentionInputs], Attention]:
    if config.latent:
        return partial(LatentAttention, config.latent, kernels.sparse)
    return kernels.attention
