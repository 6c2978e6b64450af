"""Loads a rank's part of a model: settles each `auto`, reads the weights and makes the pools."""

import logging
from dataclasses import dataclass, replace

import torch

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import usable_cores
from kvrelay.common.model_config import ModelSource
from kvrelay.common.pulse import Pulse
from kvrelay.common.settings import ALONE, EngineSettings, Neighbours
from kvrelay.common.sharding import share_of
from kvrelay.common.sparsity import Sparsity, sparsity_of
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.hisparse.buffers import HotBuffers
from kvrelay.engine.kernels.choose import cpu_kernels, cuda_kernels
from kvrelay.engine.mesh import Mesh
from kvrelay.engine.models.decoder import Ends, Layer, attention_of, cache_group
from kvrelay.engine.models.parts import Parts
from kvrelay.engine.paging import InPlace, KVAccess, PagedKV
from kvrelay.engine.pool import DevicePool, HostPool, KVPool, PinnedPool
from kvrelay.engine.rope import Rope
from kvrelay.engine.sizing import count_device_pages, count_host_pages
from kvrelay.engine.stage import Stage
from kvrelay.engine.step import HotBuffer, Span, Staging
from kvrelay.engine.weights import Checkpoint

logger = logging.getLogger(__name__)

_ONE_RANK = Mesh()


@dataclass(frozen=True)
class LoadedRank:
    stage: Stage
    ends: Ends | None  # On the first rank.
    # By group, for those of which this rank has layers: the cache's pages, and so the transfers'.
    pools: dict[str, KVPool]
    num_pages: dict[str, int]  # Of each group's pool, on every rank that has one.
    num_device_pages: int
    sparsity: Sparsity | None
    info: EngineInfo


def load_rank(
    source: ModelSource,
    settings: EngineSettings,
    neighbours: Neighbours = ALONE,
    mesh: Mesh = _ONE_RANK,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
) -> LoadedRank:
    """All ranks call this together.

    A `prefill_only` worker has no output head and no HiSparse. A `shared_pool` can be mapped again.
    """
    config, device = source.config, choose_device(settings.device)
    share = share_of(config, settings, mesh.rank)
    sparsity = None if prefill_only else sparsity_of(config, settings)
    settings = replace(settings, enable_hisparse=sparsity is not None)
    dtype = config.dtype if settings.dtype == "auto" else settings.dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"the checkpoint's dtype {dtype} is not supported. Pass --dtype.")
    fetch_weights(source.name, source.folder)
    checkpoint = Checkpoint(source.folder, getattr(torch, dtype), device)
    threads = settings.threads or max(usable_cores() // neighbours.on_host, 1)
    on_cpu = device.type == "cpu"
    if on_cpu:
        kernels = cpu_kernels(settings.cpu_kernels, threads)
    else:
        kernels = cuda_kernels(getattr(torch, dtype))
    model = Parts(config, share, checkpoint, kernels)
    ends = Ends(model, with_head=not prefill_only) if mesh.rank == 0 else None
    layers = [Layer(model, number, mesh) for number in share.layers]
    logger.info(
        "loaded %s in %s on %s, with the %s kernels and %d CPU thread(s)",
        *(source.name, dtype, device.type, kernels.name, threads),
    )

    # On a CPU, float16 KV costs the same as bfloat16 and is eight times as precise.
    whole = cache_group(
        config, settings.page_size, "float16" if on_cpu and dtype == "bfloat16" else dtype
    )
    group = replace(
        whole,
        first_layer=share.layers.start,
        num_layers=len(share.layers),
        first_head=share.kv_heads.start,
        num_kv_heads=len(share.kv_heads),
    )
    pools = _make_pools(group, settings, device, neighbours, mesh, shared_pool)
    rope, pulse = Rope(config.rope, config.head_dim, device), Pulse()
    paged = [PagedKV(pool, len(share.heads), rope, attention_of(config, kernels)) for pool in pools]
    kv: KVAccess = InPlace({layer.kind: paged[0] for layer in layers})
    if sparsity:
        kv = HotBuffers(model, sparsity, paged[0], paged[1], settings.max_running_requests, pulse)
    stage = Stage(model, layers, kv, mesh, device, pulse)
    _warm_up(stage, sparse=sparsity is not None)
    info = EngineInfo(
        model=config.fingerprint,
        weights_revision=checkpoint.revision(),
        vocab_size=config.vocab_size,
        context_length=source.context_length,
        device=device.type,
        dtype=dtype,
        kernels=kernels.name,
        groups=(whole,),
    )
    cached, counts = {group.name: pools[-1]}, {group.name: len(pools[-1].tensor)}
    return LoadedRank(stage, ends, cached, counts, len(pools[0].tensor), sparsity, info)


def choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if wanted == "cuda":
        raise ConfigError(f"--device cuda was asked for, but torch {torch.__version__} sees no GPU")
    return torch.device("cpu")


def _make_pools(
    group: CacheGroup,
    settings: EngineSettings,
    device: torch.device,
    neighbours: Neighbours,
    mesh: Mesh,
    shared: bool,
) -> list[KVPool]:
    """The device's, and then HiSparse's in host memory. A page has one number on all ranks."""
    on_cpu, sparse = device.type == "cpu", settings.enable_hisparse
    count = mesh.least("device pages", count_device_pages(group, settings, device, neighbours))
    pools: list[KVPool] = [
        HostPool(group, count, shared=shared and not sparse)
        if on_cpu
        else DevicePool(group, count, device)
    ]
    if sparse:
        count = mesh.least("host pages", count_host_pages(group, settings, count, neighbours))
        pools.append(
            HostPool(group, count, shared=shared)
            if on_cpu
            else PinnedPool(group, count, device, shared=shared)
        )
    for name, pool in zip(("KV pool", "host pool"), pools, strict=False):
        num_tokens = len(pool.tensor) * group.page_size
        logger.info("the %s holds %d tokens (%d MiB)", name, num_tokens, pool.num_bytes >> 20)
    return pools


def _warm_up(stage: Stage, *, sparse: bool) -> None:
    """Has Triton compile its kernels and NCCL connect now, and not under the first request."""
    pages = [0, 0]
    staging = Staging(pages, is_new=False) if sparse else None
    stage.run([Span("warm-up", 0, 2, pages, samples=True, staging=staging)])
    hot = HotBuffer(0, 0, pages, pages) if sparse else None
    stage.run([Span("warm-up", 0, 1, pages, samples=True, hot=hot)])
    stage.pulse.rest()
