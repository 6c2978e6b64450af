"""Divides a model's layers into cache groups: layers that share a KV pool and a page table."""

from dataclasses import replace

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.sharding import ShardSpec


class CacheGroupLayout:
    """The `KVCacheSpec` of each cache group, for the whole model and for any one rank."""

    def __init__(self, config: ModelConfig, page_size: int, kv_dtype: str) -> None:
        window = max(config.windows)
        self._has_window_group = window < config.max_positions or config.head_shape(
            "window"
        ) != config.head_shape("full")
        # The group of each layer that has KV. The layers without KV are the model's last.
        kinds = config.layer_kinds[: config.num_layers - config.num_kv_shared_layers]
        self._layer_groups = [self.group_name(kind) for kind in kinds]
        self._kv_source = config.kv_source

        def spec(name: str, heads: int, head_dim: int, dtype: str = kv_dtype) -> KVCacheSpec:
            num_layers = self._layer_groups.count(name)
            return KVCacheSpec(name, num_layers, heads, head_dim, page_size, dtype)

        if config.latent:
            specs = [spec("latent", 1, config.latent.token_width)]
        else:
            specs = [
                spec("full", *config.head_shape("full")),
                replace(spec("window", *config.head_shape("window")), window=window),
            ]
        if config.recurrent:
            specs.append(spec("recurrent", 1, config.recurrent.state_items, "float32"))
        # "window" and "recurrent", the *auxiliary* groups that keep only some pages, come last.
        self.model_groups = tuple(each for each in specs if each.num_layers)

    def group_name(self, layer_kind: str) -> str:
        """The cache group of a kind of layer, as `ModelConfig.layer_kinds` names the kinds.

        If the sliding window is as long as the model's context, no token ever leaves it. Such a
        layer is in the group "full", unless its heads have another shape.
        """
        return "full" if layer_kind == "window" and not self._has_window_group else layer_kind

    def index_in_pool(self, layer: int, shard: ShardSpec) -> int:
        """Where the layer's KV is, among that of the rank's layers in the same group."""
        layer = self._kv_source(layer)
        return self._layer_groups[shard.layers.start : layer].count(self._layer_groups[layer])

    def rank_groups(self, shard: ShardSpec) -> list[KVCacheSpec]:
        """Each group in which the rank has layers, with only the rank's layers and KV heads."""
        earlier_layers = self._layer_groups[: shard.layers.start]
        own_layers = self._layer_groups[shard.layers.start : shard.layers.stop]
        specs = []
        for group in self.model_groups:
            heads = range(1) if group.name == "recurrent" else shard.kv_heads_of(group.name)
            spec = replace(
                group,
                first_layer=earlier_layers.count(group.name),
                num_layers=own_layers.count(group.name),
                first_head=heads.start,
                num_kv_heads=len(heads),
            )
            specs.append(spec)
        return [spec for spec in specs if spec.num_layers]
