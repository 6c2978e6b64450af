"""Builds a model's weight loader, layers and paged KV, for `loading.py` and `draft_loading.py`."""

from collections.abc import Callable
from functools import partial

import torch

from kvrelay.cache.layout import pages_for
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.sharding import ShardSpec
from kvrelay.engine.device.host_memory import release_freed_memory
from kvrelay.engine.kernels.base import Attention, AttentionInputs
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.layers.attention.latent import LatentAttention
from kvrelay.engine.layers.decoder import DecoderLayer
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.paged_kv import PagedKV
from kvrelay.engine.layers.rope import RotaryEmbedding
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.memory.page_tables import DevicePageTables
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.models.base import family_layers
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.quantization.choose import linear_method
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.loader import WeightLoader


def weight_loader(
    config: ModelConfig,
    shard: ShardSpec,
    checkpoint: Checkpoint,
    dense: DenseMethod,
    quantization: str | None,
) -> WeightLoader:
    """A loader that applies `quantization`, and uses the kernels, dtype and device of `dense`."""
    kernels, family = dense.kernels, family_layers(config)
    # The C++ kernels keep activations in float32, whatever the weights' dtype.
    if (
        family.float16_error
        and dense.dtype == torch.float16
        and not isinstance(kernels, CpuKernels)
    ):
        raise ConfigError(family.float16_error)
    method = linear_method(quantization, dense)
    return WeightLoader(config, shard, checkpoint, kernels, method, family.zero_centered_norms)


def load_layers(
    loader: WeightLoader, layout: CacheGroupLayout, communicator: Communicator
) -> list[DecoderLayer]:
    family, shard, layers = family_layers(loader.config), loader.shard, []
    for number in shard.layers:
        index = LayerIndex(number, layout.index_in_pool(number, shard))
        modules = family.load_layer(loader.at(f"layers.{number}"), index)
        layers.append(DecoderLayer(modules, communicator, shard.tp_rank))
        release_freed_memory()
    return layers


def paged_kv(
    loader: WeightLoader, num_slots: int, context_length: int, layer_kind: str, pool: KVPool
) -> PagedKV:
    """Set up the page tables, the RoPE and the attention kernel for one kind of layer."""
    config, kernels, device = loader.config, loader.kernels, pool.tensor.device
    window_rope = config.window_rope if layer_kind == "window" else None
    rope = RotaryEmbedding(
        window_rope or config.rope, config.head_shape(layer_kind).head_dim, device
    )
    tables = DevicePageTables(num_slots, pages_for(context_length, pool.group.page_size), device)
    attention: Callable[[AttentionInputs], Attention] = kernels.attention
    if config.latent:
        attention = partial(LatentAttention, config.latent, kernels.sparse)
    return PagedKV(pool, tables, len(loader.shard.heads), rope, attention)
