"""Refuses a model whose weights cannot fit, from its configuration, before any weight is read.

The sizes are lower bounds: they leave out norms, biases, activations, KV, and the scales of some
quantized formats. So a model that is refused here could not have been served.
"""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import has_gpu, largest_gpu_bytes, total_memory_bytes
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.gguf import weight_bits
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource
from kvrelay.common.model.weight_counts import layer_weights, replicated_weights, vocabulary_weights


class _Bits(NamedTuple):
    """The bits that one weight takes in memory, for each part of a model."""

    experts: float
    other_layers: float
    vocabulary: float


# For each value of --quantization. The block formats have a 16-bit scale for each 32 weights.
_BITS_AT_LOAD = {"q8_0": _Bits(8.5, 8.5, 8.5), "q4_0": _Bits(4.5, 4.5, 8.5), "fp8": _Bits(8, 8, 16)}


def check_fits_machine(source: ModelSource, settings: EngineSettings) -> None:
    """Raise if a whole worker cannot hold its weights on this machine. This needs no torch."""
    ranks = range(settings.num_ranks)
    if settings.device in ("cpu", "mlx") or (settings.device == "auto" and not has_gpu()):
        check_fits_host(source, settings, ranks)
    elif _may_use_cuda() and (gpu_bytes := largest_gpu_bytes()):
        for rank in ranks:
            check_fits_gpu(source, settings, rank, gpu_bytes)


def check_fits_host(source: ModelSource, settings: EngineSettings, ranks: Iterable[int]) -> None:
    """Raise if a CPU worker's `ranks` cannot all hold their weights on this machine.

    The limit is the total memory and not the free memory, since workers share their weights.
    """
    ranks = list(ranks)
    needed, limit = weight_bytes(source, settings, ranks, on_cpu=True), total_memory_bytes()
    if needed > limit:
        remedies = _smaller_formats(source, settings, ranks, limit, on_cpu=True)
        machines = math.ceil(
            weight_bytes(source, settings, range(settings.num_ranks), on_cpu=True) / limit
        )
        remedies.append(f"--multi-node with --pp-size, over at least {machines} such machines")
        sizes = f"{_gb(needed)} on this machine, which has {_gb(limit)}"
        raise _too_large(source, sizes, remedies, on_cpu=True)


def check_fits_gpu(
    source: ModelSource, settings: EngineSettings, rank: int, gpu_bytes: int
) -> None:
    """Raise if a rank's weights do not fit in `gpu_bytes`, its share of a GPU's memory."""
    needed = weight_bytes(source, settings, [rank], on_cpu=False)
    # With --max-total-tokens, a rank may fill its GPU.
    limit = gpu_bytes * (1 if settings.max_total_tokens else settings.mem_fraction_static)
    if needed > limit:
        remedies = _smaller_formats(source, settings, [rank], limit, on_cpu=False)
        if needed < gpu_bytes:
            remedies.append(f"a --mem-fraction-static above {needed / gpu_bytes:.2f}")
        whole = weight_bytes(source, settings, range(settings.num_ranks), on_cpu=False)
        gpus = max(math.ceil(whole / limit), settings.num_ranks + 1)
        remedies.append(f"a --tp-size and --pp-size that multiply to at least {gpus} GPUs")
        sizes = f"{_gb(needed)} on rank {rank}, which may use {_gb(limit)} of its GPU"
        raise _too_large(source, sizes, remedies, on_cpu=False)


def weight_bytes(
    source: ModelSource, settings: EngineSettings, ranks: Iterable[int], *, on_cpu: bool
) -> float:
    """The least memory that the weights of a worker's `ranks` take together."""
    config, bits_by_layer = source.config, _bits_by_layer(source, settings, on_cpu=on_cpu)
    layers, total_bits = layer_weights(config), 0.0
    for rank in ranks:
        shard = shard_for_rank(config, settings, rank)
        for number in shard.layers:
            layer, replicated = layers[number], replicated_weights(config, number)
            divided, bits = layer.total - layer.experts - replicated, bits_by_layer[number]
            total_bits += layer.experts / shard.tp_size * bits.experts
            total_bits += (divided / shard.tp_size + replicated) * bits.other_layers
        # Rank 0 holds the embeddings. The output head is left out, as a prefill worker loads none.
        if rank == 0:
            total_bits += vocabulary_weights(config, with_head=False) * bits_by_layer[0].vocabulary
    return total_bits / 8


def _may_use_cuda() -> bool:
    """False where torch's CPU build or a hidden GPU makes `--device auto` choose the CPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and not version("torch").endswith("+cpu")


def _bits_by_layer(source: ModelSource, settings: EngineSettings, *, on_cpu: bool) -> list[_Bits]:
    config, gguf = source.config, source.gguf
    is_quantized = settings.quantization or config.quantization or (gguf and gguf.quantization)
    if settings.dtype == "float32" and (on_cpu or not is_quantized):  # A CPU dequantizes them all.
        return [_Bits(32, 32, 32)] * config.num_layers
    if settings.quantization:
        return [_BITS_AT_LOAD[settings.quantization]] * config.num_layers
    if not (gguf and gguf.quantization):
        return [_stored_bits(config, settings, on_cpu=on_cpu)] * config.num_layers
    bits = weight_bits.bits_by_part(gguf, _kept_gguf_types(on_cpu=on_cpu))
    return [
        _Bits(bits.get((number, True), 0), bits.get((number, False), 0), bits.get(None, 0))
        for number in range(config.num_layers)
    ]


def _kept_gguf_types(*, on_cpu: bool) -> tuple[str, ...]:
    return weight_bits.CPU_TYPES if on_cpu else weight_bits.GPU_TYPES


def _stored_bits(config: ModelConfig, settings: EngineSettings, *, on_cpu: bool) -> _Bits:
    """The bits of unquantized weights, or of those of a quantized safetensors checkpoint."""
    stored = config.quantization
    if stored is None:
        return _Bits(*[32 if settings.dtype == "auto" and config.dtype == "float32" else 16] * 3)
    if stored.method == "mxfp4":
        return _Bits(4.25, 16, 16)
    schemes = [*stored.by_name.values(), *(scheme for _, scheme in stored.by_pattern)]
    # A CPU has no FP8 kernels, so it holds such weights in 16 bits.
    least = min((16 if on_cpu and s.layout == "fp8" else s.bits for s in schemes), default=16)
    return _Bits(least, least, least)


def _smaller_formats(
    source: ModelSource, settings: EngineSettings, ranks: list[int], limit: float, *, on_cpu: bool
) -> list[str]:
    """The flags that shrink the weights of `ranks` to within `limit`, each with the new size."""
    options = {"--dtype bfloat16": replace(settings, dtype="bfloat16")}
    if not (source.config.quantization or (source.gguf and source.gguf.quantization)):
        for name in "q8_0" if on_cpu else "fp8", "q4_0":
            options[f"--quantization {name}"] = replace(settings, dtype="auto", quantization=name)
    sizes = {
        flag: weight_bytes(source, changed, ranks, on_cpu=on_cpu)
        for flag, changed in options.items()
    }
    return [f"{flag} ({_gb(size)})" for flag, size in sizes.items() if size <= limit]


def _too_large(
    source: ModelSource, sizes: str, remedies: list[str], *, on_cpu: bool
) -> ConfigError:
    advice = "A checkpoint with fewer bits for each weight helps too."
    kept = _kept_gguf_types(on_cpu=on_cpu)
    if source.gguf and (others := weight_bits.dequantized_types(source.gguf, kept)):
        advice = (
            f"The file's {', '.join(others)} tensors would be dequantized to 16 bits. "
            f"A file of {', '.join(kept)} tensors stays quantized."
        )
    return ConfigError(
        f"{source.name} does not fit: its weights need at least {sizes}. "
        f"Use {', or '.join(remedies)}. {advice}"
    )


def _gb(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB"
