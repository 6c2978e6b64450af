"""Loads a rank's part of a model: settles each `auto`, reads the weights and makes the pools."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.common.config.settings import NO_COLOCATION, ColocatedRanks, EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import usable_cores
from kvrelay.common.model.files import fetch_weights
from kvrelay.common.model.hisparse import HiSparseConfig, resolve_hisparse_config
from kvrelay.common.model.registry import GEMMA
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.backends.choose import backend_for
from kvrelay.engine.device.devices import choose_device
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.hisparse.kv_access import HiSparseKV
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.layers.decoder import DecoderLayer, EmbeddingAndHead, attention_of
from kvrelay.engine.layers.paged_kv import KVAccess, PagedKV, ResidentKV
from kvrelay.engine.layers.rope import RotaryEmbedding
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.memory.page_tables import DevicePageTables
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.memory.sizing import PoolProportions, count_device_pages, count_host_pages
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.parallel.cores import share_cores
from kvrelay.engine.quantization.choose import linear_method, quantized_revision
from kvrelay.engine.runner.cuda_graphs import can_capture
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.runner.warm_up import dummy_span, warm_up
from kvrelay.engine.weights.checkpoint import Checkpoint
from kvrelay.engine.weights.loader import WeightLoader
from kvrelay.storage.model_fingerprint import model_fingerprint

logger = logging.getLogger(__name__)

_ONE_RANK = Communicator()
_POOL_NAMES = {"window": "window", "recurrent": "state"}  # In the log, by group.


@dataclass(frozen=True)
class LoadedRank:
    stage: PipelineStage
    embedding_and_head: EmbeddingAndHead | None  # On the first rank.
    # By group, for those of which this rank has layers: the cache's pages, and so the transfers'.
    pools: dict[str, KVPool]
    num_pages: dict[str, int]  # Of each group's pool, on every rank that has one.
    num_device_pages: int
    sparsity: HiSparseConfig | None
    info: EngineInfo
    colocated_ranks: ColocatedRanks
    backend: DeviceBackend


def load_rank(
    source: ModelSource,
    settings: EngineSettings,
    colocated_ranks: ColocatedRanks = NO_COLOCATION,
    communicator: Communicator = _ONE_RANK,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
    backend: DeviceBackend | None = None,
) -> LoadedRank:
    """All ranks call this together.

    A `prefill_only` worker has no output head and no HiSparse. A `shared_pool` can be mapped again.
    Without a `backend`, `settings.device` chooses one.
    """
    backend = backend or backend_for(choose_device(settings.device))
    config, device = source.config, backend.device
    shard = shard_for_rank(config, settings, communicator.rank)
    sparsity = None if prefill_only else resolve_hisparse_config(config, settings)
    settings = replace(settings, enable_hisparse=sparsity is not None)
    dtype = config.dtype if settings.dtype == "auto" else settings.dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"the checkpoint's dtype {dtype} is not supported. Pass --dtype.")
    grouping = CacheGroupLayout(
        config, settings.page_size, backend.kv_dtype(config, settings, dtype)
    )
    fetch_weights(source.name, source.folder)
    checkpoint = Checkpoint(source.folder, getattr(torch, dtype), device)
    threads = settings.threads or max(usable_cores() // colocated_ranks.on_host, 1)
    kernels = backend.kernels(settings, dtype, threads)
    if config.family == GEMMA and dtype == "float16" and not isinstance(kernels, CpuKernels):
        raise ConfigError("Gemma's activations overflow float16. Pass --dtype bfloat16.")
    method = linear_method(settings.quantization, kernels, device)
    model = WeightLoader(config, shard, checkpoint, kernels, method)
    embedding_and_head = (
        EmbeddingAndHead(model, with_head=not prefill_only) if communicator.rank == 0 else None
    )
    layers = [
        DecoderLayer(model, n, grouping.index_of(n, shard), communicator) for n in shard.layers
    ]
    checkpoint.close()
    revision = quantized_revision(checkpoint.revision, settings.quantization)
    communicator.check_same(
        "model", f"{model_fingerprint(config)} with weights revision {revision}"
    )
    logger.info(
        "loaded %s in %s on %s, with the %s kernels and %d CPU thread(s)",
        *(source.name, dtype, device.type, kernels.name, threads),
    )

    # A page has one number on all ranks.
    own, proportions = grouping.held_by(shard), PoolProportions(grouping.whole, settings, device)
    device_pages = communicator.least(
        "device pages", count_device_pages(proportions, own, colocated_ranks)
    )
    counts, watchdog = proportions.pages(device_pages), Watchdog()
    pools = {}
    for group in own:
        _announce(_POOL_NAMES.get(group.name, "KV"), group, counts[group.name])
        is_shared = shared_pool and not sparsity
        pools[group.name] = backend.pool(group, counts[group.name], shared=is_shared)
    max_running, context_length = settings.max_running_requests, source.context_length
    paged_kv = partial(_paged_kv, model, max_running, context_length)
    kinds = dict.fromkeys(config.kinds[n] for n in shard.layers if config.kinds[n] != "recurrent")
    paged = {kind: paged_kv(kind, pools[grouping.name_of(kind)]) for kind in kinds}
    kv: KVAccess = ResidentKV(paged)
    if sparsity:
        [group] = own
        count = count_host_pages(group, settings, device_pages, colocated_ranks)
        counts[group.name] = count = communicator.least("host pages", count)
        _announce("host", group, count)
        pools[group.name] = backend.host_pool(group, count, shared=shared_pool)
        host = paged_kv(group.name, pools[group.name])
        kv = HiSparseKV(model, sparsity, paged[group.name], host, max_running, watchdog)
    cores = share_cores(kernels, settings, colocated_ranks)
    stage = PipelineStage(
        model, layers, kv, pools.get("recurrent"), communicator, device, watchdog, cores
    )
    max_rows = min(settings.chunk_size(device.type) + max_running, context_length)
    warm_up(stage, grouping.whole, backend.warm_up_rows(max_rows), hisparse=sparsity is not None)
    if backend.capture and not prefill_only and can_capture(config, settings):
        span = dummy_span(grouping.whole, 1)
        stage.capture_graphs(span, max_running, context_length, backend.capture)
    watchdog.pause()
    cores.release()
    info = EngineInfo(
        model=model_fingerprint(config),
        weights_revision=revision,
        files_revision=quantized_revision(checkpoint.files_revision, settings.quantization),
        vocab_size=config.vocab_size,
        context_length=source.context_length,
        device=device.type,
        dtype=dtype,
        kernels=kernels.name,
        groups=grouping.whole,
    )
    return LoadedRank(
        stage,
        embedding_and_head,
        pools,
        counts,
        device_pages,
        sparsity,
        info,
        colocated_ranks,
        backend,
    )


def _announce(name: str, group: KVCacheSpec, num_pages: int) -> None:
    is_state = group.name == "recurrent"
    content = f"{num_pages} states" if is_state else f"{num_pages * group.page_size} tokens"
    logger.info("the %s pool holds %s (%d MiB)", name, content, num_pages * group.page_bytes >> 20)


def _paged_kv(
    model: WeightLoader, num_slots: int, context_length: int, kind: str, pool: KVPool
) -> PagedKV:
    config = model.config
    parameters = config.window_rope if kind == "window" and config.window_rope else config.rope
    rope = RotaryEmbedding(parameters, config.head_dim, pool.tensor.device)
    max_pages = pages_for(context_length, pool.group.page_size)
    tables = DevicePageTables(num_slots, max_pages, pool.tensor.device)
    return PagedKV(pool, tables, len(model.shard.heads), rope, attention_of(config, model.kernels))
