"""Estimates a worker's costs from a model's configuration and a GPU's published rates.

The estimate assumes 16-bit weights and KV. It has never been compared with kvrelay on a GPU.
"""

from typing import NamedTuple

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.registry import read_model_config
from kvrelay.common.model.weight_counts import active_weights, layer_weights, vocabulary_weights
from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.drills.simulator.costs import CostModel


class Gpu(NamedTuple):
    """A GPU's published figures."""

    tflops: float  # In bfloat16, without sparsity.
    memory_gb_per_s: float
    memory_gb: float


GPUS = {
    "A10": Gpu(125, 600, 24),
    "A100-40GB": Gpu(312, 1555, 40),
    "A100": Gpu(312, 2039, 80),
    "L4": Gpu(121, 300, 24),
    "L40S": Gpu(362, 864, 48),
    "H20": Gpu(148, 4000, 96),
    "H100": Gpu(989, 3350, 80),
    "H200": Gpu(989, 4800, 141),
    "B200": Gpu(2250, 8000, 192),
}
# The shares of the published rates that a step is assumed to reach.
COMPUTE_SHARE, BANDWIDTH_SHARE = 0.5, 0.75
_TENSOR_PARALLEL_SHARE = 0.85  # A further factor on both rates, for the time of all-reduces.
_STEP_OVERHEAD_S, _REQUEST_S = 0.001, 0.02
_ITEM_BYTES = 2


def llama_8b() -> ModelConfig:
    """The shape of Llama 3.1 8B, for a plan that names no model."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
    return read_model_config(config)


def estimate_costs(model: ModelConfig, gpu_name: str, tp_size: int = 1) -> CostModel:
    """The costs of a worker that has `tp_size` GPUs. Raises if the model does not fit them."""
    gpu, kinds = GPUS[gpu_name], model.layer_kinds
    num_gpus = tp_size * (_TENSOR_PARALLEL_SHARE if tp_size > 1 else 1)
    flops = gpu.tflops * 1e12 * COMPUTE_SHARE * num_gpus
    bytes_per_s = gpu.memory_gb_per_s * 1e9 * BANDWIDTH_SHARE * num_gpus
    num_weights = sum(layer.total for layer in layer_weights(model))
    num_active = active_weights(model)
    head = model.vocab_size * model.hidden_size
    if latent := model.latent:
        token_bytes = latent.token_width * _ITEM_BYTES * tp_size  # Each GPU keeps a whole copy.
        pair_items = latent.qk_nope_head_dim + latent.qk_rope_head_dim + latent.v_head_dim
    else:
        token_bytes = 2 * max(model.num_kv_heads, tp_size) * model.head_dim * _ITEM_BYTES
        pair_items = 2 * model.head_dim
    pair_s = 2 * model.num_heads * pair_items / flops
    # A sliding-window layer is counted as if its window were always full.
    num_full, window_tokens = kinds.count("full") + kinds.count("latent"), sum(model.windows)
    weight_bytes = (num_weights + vocabulary_weights(model, with_head=True)) * _ITEM_BYTES
    memory_bytes = gpu.memory_gb * 1e9 * tp_size * EngineSettings.mem_fraction_static
    block_bytes = BLOCK_TOKENS * token_bytes * max(num_full, 1)
    if (blocks := int((memory_bytes - weight_bytes) // block_bytes)) < 1:
        raise ConfigError(
            f"the model's {weight_bytes / 1e9:.0f} GB of weights leave no room for KV on "
            f"{tp_size} {gpu_name}. Raise --tp-size, or name a larger --gpu."
        )
    return CostModel(
        request_s=_REQUEST_S,
        prefill_token_s=2 * num_active / flops + window_tokens * pair_s,
        attention_s=num_full * pair_s,
        # A step of many streams reads nearly every expert.
        step_s=(num_weights + head) * _ITEM_BYTES / bytes_per_s + _STEP_OVERHEAD_S,
        stream_s=2 * (num_active + head) / flops + window_tokens * token_bytes / bytes_per_s,
        context_token_s=num_full * token_bytes / bytes_per_s,
        blocks=blocks,
    )
