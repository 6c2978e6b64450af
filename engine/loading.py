"""Loads a rank's part of a model: settles each `auto`, reads the weights and makes the pools."""

import logging
from dataclasses import dataclass, replace

import torch

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.families import GEMMA
from kvrelay.common.machine import usable_cores
from kvrelay.common.model_config import ModelSource
from kvrelay.common.pulse import Pulse
from kvrelay.common.settings import ALONE, EngineSettings, Neighbours
from kvrelay.common.sharding import share_of
from kvrelay.common.sparsity import Sparsity, sparsity_of
from kvrelay.engine.cores import share_cores
from kvrelay.engine.devices import choose_device
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.hisparse.buffers import HotBuffers
from kvrelay.engine.kernels.choose import cpu_kernels, cuda_kernels
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.mesh import Mesh
from kvrelay.engine.models.decoder import Ends, Layer, attention_of
from kvrelay.engine.models.groups import Grouping
from kvrelay.engine.models.parts import Parts
from kvrelay.engine.paging import InPlace, KVAccess, PagedKV
from kvrelay.engine.pool import DevicePool, HostPool, KVPool, PinnedPool
from kvrelay.engine.quantization.choose import linear_method, quantized_revision
from kvrelay.engine.rope import Rope
from kvrelay.engine.sizing import Proportions, count_device_pages, count_host_pages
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
    neighbours: Neighbours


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
    if config.family == GEMMA and dtype == "float16" and not isinstance(kernels, CpuKernels):
        raise ConfigError("Gemma's activations overflow float16. Pass --dtype bfloat16.")
    # On a CPU, float16 KV costs the same as bfloat16 and is eight times as precise. Keys and values
    # are made from normed inputs, so they fit even where the residual, as Gemma's, would not.
    kv_dtype = "float16" if on_cpu and dtype == "bfloat16" else dtype
    grouping = Grouping(config, settings.page_size, kv_dtype)
    method = linear_method(settings.quantization, kernels, device)
    model = Parts(config, share, checkpoint, kernels, method)
    ends = Ends(model, with_head=not prefill_only) if mesh.rank == 0 else None
    layers = [Layer(model, n, grouping.index_of(n, share), mesh) for n in share.layers]
    checkpoint.close()
    revision = quantized_revision(checkpoint.revision, settings.quantization)
    mesh.check_same("model", f"{config.fingerprint} with weights revision {revision}")
    logger.info(
        "loaded %s in %s on %s, with the %s kernels and %d CPU thread(s)",
        *(source.name, dtype, device.type, kernels.name, threads),
    )

    # A page has one number on all ranks.
    own, proportions = grouping.held_by(share), Proportions(grouping.whole, settings, device)
    device_pages = mesh.least("device pages", count_device_pages(proportions, own, neighbours))
    counts, pulse = proportions.pages(device_pages), Pulse()
    pools = {g.name: _pool(g, counts[g.name], device, shared_pool and not sparsity) for g in own}
    kinds = dict.fromkeys(config.kinds[n] for n in share.layers if config.kinds[n] != "recurrent")
    paged = {kind: _paged(model, kind, pools[grouping.name_of(kind)]) for kind in kinds}
    kv: KVAccess = InPlace(paged)
    if sparsity:
        [group] = own
        count = count_host_pages(group, settings, device_pages, neighbours)
        counts[group.name] = count = mesh.least("host pages", count)
        pools[group.name] = _host_pool(group, count, device, shared_pool)
        host = _paged(model, group.name, pools[group.name])
        max_running = settings.max_running_requests
        kv = HotBuffers(model, sparsity, paged[group.name], host, max_running, pulse)
    cores = share_cores(kernels, settings, neighbours)
    stage = Stage(model, layers, kv, pools.get("recurrent"), mesh, device, pulse, cores)
    _warm_up(stage, grouping.whole, sparse=sparsity is not None)
    info = EngineInfo(
        model=config.fingerprint,
        weights_revision=revision,
        files_revision=quantized_revision(checkpoint.files_revision, settings.quantization),
        vocab_size=config.vocab_size,
        context_length=source.context_length,
        device=device.type,
        dtype=dtype,
        kernels=kernels.name,
        groups=grouping.whole,
    )
    return LoadedRank(stage, ends, pools, counts, device_pages, sparsity, info, neighbours)


def _pool(group: CacheGroup, num_pages: int, device: torch.device, shared: bool) -> KVPool:
    _announce({"window": "window", "recurrent": "state"}.get(group.name, "KV"), group, num_pages)
    if device.type == "cpu":
        return HostPool(group, num_pages, shared=shared)
    return DevicePool(group, num_pages, device)


def _host_pool(group: CacheGroup, num_pages: int, device: torch.device, shared: bool) -> KVPool:
    """HiSparse's."""
    _announce("host", group, num_pages)
    if device.type == "cpu":
        return HostPool(group, num_pages, shared=shared)
    return PinnedPool(group, num_pages, device, shared=shared)


def _announce(name: str, group: CacheGroup, num_pages: int) -> None:
    is_state = group.name == "recurrent"
    content = f"{num_pages} states" if is_state else f"{num_pages * group.page_size} tokens"
    logger.info("the %s pool holds %s (%d MiB)", name, content, num_pages * group.page_bytes >> 20)


def _paged(model: Parts, kind: str, pool: KVPool) -> PagedKV:
    config = model.config
    parameters = config.window_rope if kind == "window" and config.window_rope else config.rope
    rope = Rope(parameters, config.head_dim, pool.tensor.device)
    return PagedKV(pool, len(model.share.heads), rope, attention_of(config, model.kernels))


def _warm_up(stage: Stage, groups: tuple[CacheGroup, ...], *, sparse: bool) -> None:
    """Has Triton compile its kernels and NCCL connect now, and not under the first request."""
    pages = [0, 0]
    sides = {group.name: pages for group in groups if group.reach}
    staging = Staging(pages, is_new=False) if sparse else None
    stage.run([Span("warm-up", 0, 2, pages, samples=True, staging=staging, sides=sides)])
    hot = HotBuffer(0, 0, pages, pages) if sparse else None
    stage.run([Span("warm-up", 0, 1, pages, samples=True, hot=hot, sides=sides)])
    stage.pulse.rest()
    stage.cores.release()
