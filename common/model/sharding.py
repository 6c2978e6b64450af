"""Which part of a model each rank of a worker holds. Rank = stage * tp_size + TP rank."""

from dataclasses import dataclass

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig


def split(count: int, parts: int, index: int) -> range:
    """As even as can be. The first part is never the larger, since rank 0 has the output head."""
    return range(count * index // parts, count * (index + 1) // parts)


@dataclass(frozen=True)
class ShardSpec:
    layers: range
    heads: range
    kv_heads: range
    tp_rank: int
    tp_size: int

    def of(self, count: int) -> range:
        """This rank's part of any other dimension."""
        return split(count, self.tp_size, self.tp_rank)


def shard_for_rank(config: ModelConfig, settings: EngineSettings, rank: int) -> ShardSpec:
    """Raises, for any rank, if the model cannot be cut to this shape."""
    stage, tp_rank = divmod(rank, tp_size := settings.tp_size)
    kv_heads, group = config.num_kv_heads, config.num_heads // config.num_kv_heads
    if tp_size <= kv_heads:
        own = split(kv_heads, tp_size, tp_rank)
        heads = range(own.start * group, own.stop * group)
    elif tp_size % kv_heads or tp_size > config.num_heads:
        raise ConfigError(
            f"--tp-size {tp_size} must be at most the model's {kv_heads} KV heads, or a multiple "
            f"of that up to its {config.num_heads} query heads"
        )
    else:  # Neighbours hold the same KV head, and divide its query heads.
        head, twin = divmod(tp_rank, tp_size // kv_heads)
        own, part = range(head, head + 1), split(group, tp_size // kv_heads, twin)
        heads = range(head * group + part.start, head * group + part.stop)
    counts = _layer_counts(config.num_layers, settings)
    layers = range(sum(counts[:stage]), sum(counts[: stage + 1]))
    return ShardSpec(layers, heads, own, tp_rank, tp_size)


def _layer_counts(num_layers: int, settings: EngineSettings) -> list[int]:
    stages, given = settings.pp_size, settings.pp_layer_partition
    if stages > num_layers:
        raise ConfigError(f"--pp-size {stages} is more than the model's {num_layers} layers")
    if given is None:
        return [len(split(num_layers, stages, stage)) for stage in range(stages)]
    counts = [int(word) if word.strip().isdecimal() else 0 for word in given.split(",")]
    if len(counts) != stages or sum(counts) != num_layers or not all(counts):
        raise ConfigError(
            f"--pp-layer-partition {given} must be {stages} positive numbers (--pp-size) "
            f"that add up to the model's {num_layers} layers"
        )
    return counts
