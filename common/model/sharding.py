"""Divides a model among a worker's ranks: layers by pipeline stage, heads by tensor parallelism.

A rank's number is `stage * tp_size + tp_rank`.
"""

from dataclasses import dataclass

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig


def split(count: int, parts: int, index: int) -> range:
    """Split `range(count)` into nearly equal parts, and return the part at `index`.

    The first part is never larger than another, because rank 0 also runs the output head.
    """
    return range(count * index // parts, count * (index + 1) // parts)


@dataclass(frozen=True)
class ShardSpec:
    """The part of a model that one rank holds."""

    layers: range
    heads: range  # Query heads.
    kv_heads: range
    tp_rank: int
    tp_size: int

    def tp_range(self, count: int) -> range:
        """This rank's part of a dimension that is split evenly, such as the MLP's width."""
        return split(count, self.tp_size, self.tp_rank)


def shard_for_rank(config: ModelConfig, settings: EngineSettings, rank: int) -> ShardSpec:
    """Return a rank's shard. Raises on every rank if the flags cannot divide the model."""
    stage, tp_rank = divmod(rank, tp_size := settings.tp_size)
    num_kv_heads = config.num_kv_heads
    per_kv_head = config.num_heads // num_kv_heads  # The query heads that share one KV head.
    if tp_size <= num_kv_heads:
        kv_heads = split(num_kv_heads, tp_size, tp_rank)
        heads = range(kv_heads.start * per_kv_head, kv_heads.stop * per_kv_head)
    elif tp_size % num_kv_heads or tp_size > config.num_heads:
        raise ConfigError(
            f"--tp-size {tp_size} must be at most the model's {num_kv_heads} KV heads, or a "
            f"multiple of that up to its {config.num_heads} query heads"
        )
    else:  # Adjacent ranks each hold a copy of one KV head, and divide its query heads.
        num_copies = tp_size // num_kv_heads
        kv_head, copy_index = divmod(tp_rank, num_copies)
        kv_heads, part = range(kv_head, kv_head + 1), split(per_kv_head, num_copies, copy_index)
        heads = range(kv_head * per_kv_head + part.start, kv_head * per_kv_head + part.stop)
    counts = _layers_per_stage(config.num_layers, settings)
    layers = range(sum(counts[:stage]), sum(counts[: stage + 1]))
    return ShardSpec(layers, heads, kv_heads, tp_rank, tp_size)


def _layers_per_stage(num_layers: int, settings: EngineSettings) -> list[int]:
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
