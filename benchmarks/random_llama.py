"""Writes a Llama checkpoint with random bf16 weights, and counts the work of its steps."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from kvrelay.common.model.files import WEIGHTS_INDEX


@dataclass(frozen=True)
class Shape:
    """The dimensions of a Llama model."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each weight matrix of one layer."""
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (self.kv_width, self.hidden),
            "self_attn.v_proj": (self.kv_width, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.mlp, self.hidden),
            "mlp.up_proj": (self.mlp, self.hidden),
            "mlp.down_proj": (self.hidden, self.mlp),
        }

    @property
    def layer_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices.values())

    def prefill_operations(self, length: int) -> float:
        """The floating-point operations for each token of a prompt of `length` tokens.

        Causal attention sees half of the prompt on average. Of the last layer, a prefill needs only
        the keys and values.
        """
        whole_layer = 2 * self.layer_weights + 2 * self.hidden * length
        return (self.layers - 1) * whole_layer + 4 * self.kv_width * self.hidden

    def decode_bytes(self, batch: int, context: float) -> float:
        """The bytes that a decode step reads: the layers, the output head and every stream's KV."""
        kv = batch * context * 2 * self.kv_width
        return 2 * (self.layers * (self.layer_weights + kv) + self.vocabulary * self.hidden)


SHAPES = {"8b": Shape(32, 4096, 32, 8, 14336, 128256), "tiny": Shape(2, 128, 2, 1, 256, 512)}


def write_model(shape: Shape, positions: int, folder: Path, device: torch.device) -> None:
    """Write a checkpoint with a file for each layer, so that only one layer is ever in memory."""
    generator = torch.Generator(device).manual_seed(0)
    files: dict[str, str] = {}

    def write(name: str, matrices: dict[str, tuple[int, int]], norms: list[str]) -> None:
        tensors = {key: torch.ones(shape.hidden, dtype=torch.bfloat16) for key in norms}
        for key, size in matrices.items():
            matrix = torch.empty(size, dtype=torch.bfloat16, device=device)
            tensors[key] = matrix.normal_(0, 0.02, generator=generator).cpu()
        tensors = {f"{key}.weight": tensor for key, tensor in tensors.items()}
        save_file(tensors, folder / f"{name}.safetensors")
        files.update(dict.fromkeys(tensors, f"{name}.safetensors"))

    table = shape.vocabulary, shape.hidden
    write("ends", {"model.embed_tokens": table, "lm_head": table}, ["model.norm"])
    for layer in (f"model.layers.{number}" for number in range(shape.layers)):
        norms = [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        write(layer, {f"{layer}.{key}": size for key, size in shape.matrices.items()}, norms)
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.mlp,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": positions,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": files}))
