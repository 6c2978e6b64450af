"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.model_config import ModelConfig
from kvrelay.engine.kernels.base import Attention, Kernels, Linear
from kvrelay.engine.weights import Checkpoint

logger = logging.getLogger(__name__)


class Norm:
    def __init__(self, kernels: Kernels, weight: Tensor, eps: float) -> None:
        self._kernels = kernels
        self._weight = weight.to(torch.float32, copy=True)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)


class Layer:
    def __init__(
        self, index: int, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels
    ) -> None:
        self._index = index
        self._window = config.windows[index]
        self._head_dim = config.head_dim
        self._kernels = kernels
        prefix = f"model.layers.{index}"

        def norm(name: str, width: int) -> Norm:
            return Norm(kernels, checkpoint.read(f"{prefix}.{name}.weight", width), config.norm_eps)

        def linear(part: str, inputs: int, **outputs: int) -> Linear:
            """Projections of one input, fused into one product."""
            sizes = {f"{prefix}.{part}.{name}_proj": size for name, size in outputs.items()}
            weights = [checkpoint.read(f"{at}.weight", size, inputs) for at, size in sizes.items()]
            bias = None
            if any(f"{at}.bias" in checkpoint for at in sizes):
                bias = torch.cat([checkpoint.read(f"{at}.bias", n) for at, n in sizes.items()])
            return kernels.linear(torch.cat(weights), bias)

        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self._attention_norm = norm("input_layernorm", hidden)
        self._qkv = linear("self_attn", hidden, q=q, k=kv, v=kv)
        self._head_norms: list[tuple[slice, Norm]] = []
        if config.family == "qwen3":
            self._head_norms = [
                (slice(0, q), norm("self_attn.q_norm", config.head_dim)),
                (slice(q, q + kv), norm("self_attn.k_norm", config.head_dim)),
            ]
        self._out = linear("self_attn", q, o=hidden)
        self._mlp_norm = norm("post_attention_layernorm", hidden)
        self._gate_up = linear("mlp", hidden, gate=inner, up=inner)
        self._down = linear("mlp", inner, down=hidden)

    def store_kv(self, x: Tensor, attention: Attention) -> Tensor:
        """Computes and stores the layer's KV. Returns q, k and v for `finish`."""
        qkv = self._qkv(self._attention_norm(x))
        for columns, norm in self._head_norms:
            heads = qkv[:, columns].contiguous().view(-1, self._head_dim)
            qkv[:, columns] = norm(heads).view(len(qkv), -1)
        attention.store(self._index, qkv)
        return qkv

    def finish(self, x: Tensor, qkv: Tensor, attention: Attention) -> Tensor:
        x = self._out(attention.attend(self._index, qkv, self._window), x)
        return self._down(self._kernels.silu_mul(self._gate_up(self._mlp_norm(x))), x)


class Transformer:
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, *, with_head: bool
    ) -> None:
        self.config = config

        def table(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", config.vocab_size, config.hidden_size)

        if f"model.layers.{config.num_layers}.input_layernorm.weight" in checkpoint:
            logger.warning(
                "the weights have more layers than the %d of config.json", config.num_layers
            )
        self._embedding = kernels.linear(table("model.embed_tokens"), None)
        self._layers = [Layer(i, config, checkpoint, kernels) for i in range(config.num_layers)]
        weight = checkpoint.read("model.norm.weight", config.hidden_size)
        self._norm = Norm(kernels, weight, config.norm_eps)
        self._head = None
        if with_head:
            # As in transformers, a head of its own in the weights overrules the configuration.
            tied = config.tied_embeddings and (
                "lm_head.weight" not in checkpoint
                or torch.equal(table("lm_head"), table("model.embed_tokens"))
            )
            self._head = self._embedding if tied else kernels.linear(table("lm_head"), None)

    def cache_group(self, page_size: int, dtype: str) -> CacheGroup:
        """Layers with a window keep all their pages too, so one group holds every layer."""
        config = self.config
        return CacheGroup(
            "full", config.num_layers, config.num_kv_heads, config.head_dim, page_size, dtype
        )

    def forward(
        self,
        token_ids: Tensor,
        attention: Attention,
        rows: list[int],
        after_layer: Callable[[], object],
    ) -> Tensor | None:
        """Stores the KV of every token. Returns the logits of `rows`, if there are any."""
        x = self._embedding.rows(token_ids)
        *layers, last = self._layers
        for layer in layers:
            x = layer.finish(x, layer.store_kv(x, attention), attention)
            after_layer()
        qkv = last.store_kv(x, attention)
        if not rows:
            return None  # Only logits need the rest of the last layer.
        if self._head is None:
            raise RuntimeError("logits were asked of a model that was loaded without its head")
        return self._head(self._norm(last.finish(x, qkv, attention)[rows]))
