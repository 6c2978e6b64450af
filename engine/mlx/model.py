"""Llama, Mistral, Qwen2 and Qwen3 in MLX. Every method here only builds a lazy computation.

A *row* is one token that a step computes. The rows of all requests pass through the matrices
together, and the caller's `attend` gives each request its own attention.
"""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import torch

from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.layers.embedding import check_num_layers, has_tied_head, read_table
from kvrelay.engine.layers.rope import RotaryEmbedding
from kvrelay.engine.mlx.arrays import to_mlx
from kvrelay.engine.mlx.linear import to_mlx_matrix
from kvrelay.engine.weights.base import Checkpoint

# `attend(layer, queries, keys, values)`. The arrays and the result are [rows][heads][head_dim].
Attend = Callable[[int, mx.array, mx.array, mx.array], mx.array]
_Transform = Callable[[mx.array], mx.array]


class MlxModel:
    """The embedding, the layers and the output head."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, dtype: torch.dtype, *, with_head: bool
    ) -> None:
        check_num_layers(config, checkpoint)
        reader = _ModuleReader(config, checkpoint, dtype)
        self._embedding = to_mlx_matrix(read_table(config, checkpoint, "model.embed_tokens"), dtype)
        self._layers = [_Layer(config, reader, number) for number in range(config.num_layers)]
        self._norm = reader.rms_norm("model.norm", config.hidden_size)
        self._config, self._dtype = config, dtype
        self._head = self._embedding if has_tied_head(config, checkpoint) else None
        if with_head and not self.has_head:
            self.load_head(checkpoint)
        rope = RotaryEmbedding(config.rope, config.head_dim, torch.device("cpu"))
        # MLX divides a position by what it calls `freqs`.
        self._rope_divisors, self._rope_magnitude = to_mlx(1 / rope.frequencies), rope.magnitude

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def load_head(self, checkpoint: Checkpoint) -> None:
        self._head = to_mlx_matrix(read_table(self._config, checkpoint, "lm_head"), self._dtype)

    def forward(self, token_ids: mx.array, positions: mx.array, attend: Attend) -> mx.array:
        """Return the hidden states of the last layer, as [rows][hidden_size]."""
        x, rotate = self._embedding.rows(token_ids), partial(self._rotate, positions)
        for layer in self._layers:
            x = layer(x, rotate, attend)
        return x

    def logits(self, hidden: mx.array) -> mx.array:
        """Return float32 [rows][vocab_size]."""
        if self._head is None:
            raise RuntimeError("logits were asked of a model that was loaded without its head")
        logits = self._head(self._norm(hidden)).astype(mx.float32)
        if suppressed := self._config.suppressed_tokens:
            logits[:, mx.array(suppressed)] = -mx.inf
        return logits

    def _rotate(self, positions: mx.array, heads: mx.array) -> mx.array:
        """Apply RoPE. To MLX, each row is a sequence of one token, with an offset of its own."""
        rotated = mx.fast.rope(
            mx.expand_dims(heads, 2),
            heads.shape[-1],
            traditional=False,
            base=None,
            scale=1.0,
            offset=positions,
            freqs=self._rope_divisors,
        ).squeeze(2)
        return rotated if self._rope_magnitude == 1 else rotated * self._rope_magnitude


class _ModuleReader:
    """Turns a checkpoint's modules, such as "model.norm", into functions of MLX arrays."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._eps, self._checkpoint, self._dtype = config.norm_eps, checkpoint, dtype

    def rms_norm(self, name: str, width: int) -> _Transform:
        weight = to_mlx(self._checkpoint.read(f"{name}.weight", width))
        return partial(mx.fast.rms_norm, weight=weight, eps=self._eps)

    def linear(self, name: str, outputs: int, inputs: int) -> _Transform:
        checkpoint, located = self._checkpoint, (f"{name}.weight", outputs, inputs)
        stored = checkpoint.read_quantized(*located) or checkpoint.read(*located)
        matrix = to_mlx_matrix(stored, self._dtype)
        if f"{name}.bias" not in checkpoint:
            return matrix
        bias = to_mlx(checkpoint.read(f"{name}.bias", outputs))
        return lambda x: matrix(x) + bias


class _Layer:
    """Grouped-query attention and a SiLU-gated MLP, each added to the residual."""

    def __init__(self, config: ModelConfig, reader: _ModuleReader, number: int) -> None:
        self._number, self._head_dim = number, config.head_dim
        layer, hidden, inner = (
            f"model.layers.{number}",
            config.hidden_size,
            config.intermediate_size,
        )
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self._attention_norm = reader.rms_norm(f"{layer}.input_layernorm", hidden)
        self._q_proj = reader.linear(f"{layer}.self_attn.q_proj", q_size, hidden)
        self._k_proj = reader.linear(f"{layer}.self_attn.k_proj", kv_size, hidden)
        self._v_proj = reader.linear(f"{layer}.self_attn.v_proj", kv_size, hidden)
        self._o_proj = reader.linear(f"{layer}.self_attn.o_proj", hidden, q_size)
        self._head_norms = None
        if config.family == "qwen3":
            self._head_norms = (
                reader.rms_norm(f"{layer}.self_attn.q_norm", config.head_dim),
                reader.rms_norm(f"{layer}.self_attn.k_norm", config.head_dim),
            )
        self._mlp_norm = reader.rms_norm(f"{layer}.post_attention_layernorm", hidden)
        self._gate_proj = reader.linear(f"{layer}.mlp.gate_proj", inner, hidden)
        self._up_proj = reader.linear(f"{layer}.mlp.up_proj", inner, hidden)
        self._down_proj = reader.linear(f"{layer}.mlp.down_proj", hidden, inner)

    def __call__(self, x: mx.array, rotate: _Transform, attend: Attend) -> mx.array:
        normed, num_rows = self._attention_norm(x), x.shape[0]
        queries, keys, values = (
            project(normed).reshape(num_rows, -1, self._head_dim)
            for project in (self._q_proj, self._k_proj, self._v_proj)
        )
        if self._head_norms:
            q_norm, k_norm = self._head_norms
            queries, keys = q_norm(queries), k_norm(keys)
        attended = attend(self._number, rotate(queries), rotate(keys), values)
        x = x + self._o_proj(attended.reshape(num_rows, -1))
        normed = self._mlp_norm(x)
        gate = self._gate_proj(normed)
        return x + self._down_proj(gate * mx.sigmoid(gate) * self._up_proj(normed))
