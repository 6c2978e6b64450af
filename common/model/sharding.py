"""Divides a model among a worker's ranks: layers by pipeline stage, heads by tensor parallelism.

A rank's number is `stage * tp_size + tp_rank`.
"""

from dataclasses import dataclass

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig

_QUANTIZED_BLOCK = 32  # The fewest adjacent inputs that share a scale in a quantized matrix.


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
    window_kv_heads: (
        range  # In sliding-window layers, which may have more KV heads than the others.
    )
    tp_rank: int = 0
    tp_size: int = 1
    # The tensor-parallel ranks form this many groups. Each group holds some of the routed experts,
    # and divides each of those experts among its ranks.
    ep_size: int = 1

    def kv_heads_of(self, layer_kind: str) -> range:
        return self.window_kv_heads if layer_kind == "window" else self.kv_heads

    def tp_range(self, count: int) -> range:
        """This rank's part of a dimension that is split evenly, such as the MLP's width."""
        return split(count, self.tp_size, self.tp_rank)

    def expert_range(self, num_experts: int) -> range:
        """The routed experts of which this rank holds a slice, or the whole."""
        return split(num_experts, self.ep_size, self.tp_rank // (self.tp_size // self.ep_size))

    def expert_slice(self, width: int) -> range:
        """This rank's part of the intermediate size of each expert in `expert_range`.

        A slice has whole blocks where it can. CUDA dequantizes a matrix whose blocks are cut.
        """
        num_slices = self.tp_size // self.ep_size
        has_blocks = width % _QUANTIZED_BLOCK == 0 and width >= _QUANTIZED_BLOCK * num_slices
        unit = _QUANTIZED_BLOCK if has_blocks else 1
        units = split(width // unit, num_slices, self.tp_rank % num_slices)
        return range(units.start * unit, units.stop * unit)


def shard_for_rank(config: ModelConfig, settings: EngineSettings, rank: int) -> ShardSpec:
    """Return a rank's shard. Raises on every rank if the flags cannot divide the model."""
    stage, tp_rank = divmod(rank, tp_size := settings.tp_size)
    _check_ep_size(config, settings)
    heads_by_rank = [_query_heads(config, tp_size, each) for each in range(tp_size)]
    kv_heads, window_kv_heads = (
        [_kv_heads(config, kind, heads, tp_size) for heads in heads_by_rank][tp_rank]
        for kind in ("full", "window")
    )
    counts = _layers_per_stage(config, settings)
    layers = range(sum(counts[:stage]), sum(counts[: stage + 1]))
    heads, ep_size = heads_by_rank[tp_rank], settings.ep_size
    return ShardSpec(layers, heads, kv_heads, window_kv_heads, tp_rank, tp_size, ep_size)


def _query_heads(config: ModelConfig, tp_size: int, tp_rank: int) -> range:
    num_kv_heads = config.num_kv_heads
    per_kv_head = config.num_heads // num_kv_heads  # The query heads that share one KV head.
    if tp_size <= num_kv_heads:
        kv_heads = split(num_kv_heads, tp_size, tp_rank)
        return range(kv_heads.start * per_kv_head, kv_heads.stop * per_kv_head)
    if tp_size % num_kv_heads or tp_size > config.num_heads:
        raise ConfigError(
            f"--tp-size {tp_size} must be at most the model's {num_kv_heads} KV heads, or a "
            f"multiple of that up to its {config.num_heads} query heads"
        )
    # Adjacent ranks each hold a copy of one KV head, and divide its query heads.
    num_copies = tp_size // num_kv_heads
    kv_head, copy_index = divmod(tp_rank, num_copies)
    part = split(per_kv_head, num_copies, copy_index)
    return range(kv_head * per_kv_head + part.start, kv_head * per_kv_head + part.stop)


def _kv_heads(config: ModelConfig, layer_kind: str, heads: range, tp_size: int) -> range:
    """The KV heads that the query `heads` read in a kind of layer."""
    num_kv_heads = config.head_shape(layer_kind).num_kv_heads
    per_kv_head = config.num_heads // num_kv_heads
    kv_heads = range(heads.start // per_kv_head, -(-heads.stop // per_kv_head))
    if len(kv_heads) > 1 and len(heads) != len(kv_heads) * per_kv_head:
        raise ConfigError(
            f"--tp-size {tp_size} cannot divide both the {config.num_kv_heads} KV heads of the "
            f"model's full-attention layers and the {num_kv_heads} of its sliding-window layers"
        )
    return kv_heads


def _check_ep_size(config: ModelConfig, settings: EngineSettings) -> None:
    if (ep_size := settings.ep_size) == 1:
        return
    if config.experts is None:
        raise ConfigError("--ep-size is for a model with routed experts. Leave the flag out.")
    if settings.tp_size % ep_size:
        raise ConfigError(
            f"--ep-size {ep_size} must divide --tp-size {settings.tp_size}, whose ranks it groups. "
            f"For whole experts on each of {ep_size} ranks, pass --tp-size {ep_size} too."
        )
    if ep_size > config.experts.count:
        raise ConfigError(
            f"--ep-size {ep_size} is more than the model's {config.experts.count} routed experts"
        )


def _layers_per_stage(config: ModelConfig, settings: EngineSettings) -> list[int]:
    stages, given, num_layers = settings.pp_size, settings.pp_layer_partition, config.num_layers
    if stages > num_layers:
        raise ConfigError(f"--pp-size {stages} is more than the model's {num_layers} layers")
    # Layers that share KV must be in one stage with the layers that they share it with.
    last_layers = range(num_layers - max(config.num_kv_shared_layers, 1), num_layers)
    min_last = num_layers - min(map(config.kv_source, last_layers))
    if given is None:
        counts = [len(split(num_layers, stages, stage)) for stage in range(stages)]
        if counts[-1] < min_last:
            counts = [len(split(num_layers - min_last, stages - 1, n)) for n in range(stages - 1)]
            counts.append(min_last)
    else:
        counts = [int(word) if word.strip().isdecimal() else 0 for word in given.split(",")]
        if len(counts) != stages or sum(counts) != num_layers or not all(counts):
            raise ConfigError(
                f"--pp-layer-partition {given} must be {stages} positive numbers (--pp-size) "
                f"that add up to the model's {num_layers} layers"
            )
    if counts[-1] < min_last or not all(counts):
        raise ConfigError(
            f"the model's last {min_last} of {num_layers} layers share KV, so they must all be in "
            "the last pipeline stage. Lower --pp-size, or change --pp-layer-partition."
        )
    return counts
