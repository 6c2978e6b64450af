"""Which of a model's layers share a pool, and a rank's part of each such group."""

from dataclasses import replace

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.sharding import ShardSpec


class CacheGroupLayout:
    def __init__(self, config: ModelConfig, page_size: int, kv_dtype: str) -> None:
        window = max(config.windows)
        self._slides = window < config.max_positions
        self._names = [self.name_of(kind) for kind in config.kinds]
        count, heads, dim = self._names.count, config.num_kv_heads, config.head_dim
        first = KVCacheSpec("full", count("full"), heads, dim, page_size, kv_dtype)
        groups = [first, replace(first, name="window", num_layers=count("window"), window=window)]
        if latent := config.latent:
            width = latent.token_width
            groups = [KVCacheSpec("latent", count("latent"), 1, width, page_size, kv_dtype)]
        if mamba := config.mamba:
            items = mamba.state_items
            groups += [KVCacheSpec("recurrent", count("recurrent"), 1, items, page_size, "float32")]
        self.whole = tuple(group for group in groups if group.num_layers)  # Side groups come last.

    def name_of(self, kind: str) -> str:
        """Of the group of such layers. Nothing leaves a window as long as the model's limit."""
        return "full" if kind == "window" and not self._slides else kind

    def index_of(self, layer: int, shard: ShardSpec) -> int:
        """In the rank's pool."""
        return self._names[shard.layers.start : layer].count(self._names[layer])

    def held_by(self, shard: ShardSpec) -> list[KVCacheSpec]:
        """The rank's part of each group of which it has layers."""
        parts = []
        for group in self.whole:
            heads = range(1) if group.name == "recurrent" else shard.kv_heads
            part = replace(
                group,
                first_layer=self._names[: shard.layers.start].count(group.name),
                num_layers=self._names[shard.layers.start : shard.layers.stop].count(group.name),
                first_head=heads.start,
                num_kv_heads=len(heads),
            )
            parts.append(part)
        return [part for part in parts if part.num_layers]
