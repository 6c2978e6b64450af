"""Loads a rank's part of a model: settles each `auto`, reads the weights and makes the pools."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvrelay.cache.layout import CacheGroup, pages_for
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.errors import ConfigError
from kvrelay.common.families import GEMMA
from kvrelay.common.machine import usable_cores
from kvrelay.common.model_config import ModelSource
from kvrelay.common.pulse import Pulse
from kvrelay.common.settings import ALONE, EngineSettings, Neighbours
from kvrelay.common.sharding import share_of
from kvrelay.common.sparsity import Sparsity, sparsity_of
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.backends.choose import backend_for
from kvrelay.engine.cores import share_cores
from kvrelay.engine.devices import choose_device
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.graphs import can_capture
from kvrelay.engine.hisparse.buffers import HotBuffers
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.mesh import Mesh
from kvrelay.engine.models.decoder import Ends, Layer, attention_of
from kvrelay.engine.models.groups import Grouping
from kvrelay.engine.models.parts import Parts
from kvrelay.engine.page_tables import DevicePageTables
from kvrelay.engine.paging import InPlace, KVAccess, PagedKV
from kvrelay.engine.pool import KVPool
from kvrelay.engine.quantization.choose import linear_method, quantized_revision
from kvrelay.engine.rope import Rope
from kvrelay.engine.sizing import Proportions, count_device_pages, count_host_pages
from kvrelay.engine.stage import Stage
from kvrelay.engine.warm_up import dummy_span, warm_up
from kvrelay.engine.weights import Checkpoint

logger = logging.getLogger(__name__)

_ONE_RANK = Mesh()
_POOL_NAMES = {"window": "window", "recurrent": "state"}  # In the log, by group.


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
    backend: DeviceBackend


def load_rank(
    source: ModelSource,
    settings: EngineSettings,
    neighbours: Neighbours = ALONE,
    mesh: Mesh = _ONE_RANK,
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
    share = share_of(config, settings, mesh.rank)
    sparsity = None if prefill_only else sparsity_of(config, settings)
    settings = replace(settings, enable_hisparse=sparsity is not None)
    dtype = config.dtype if settings.dtype == "auto" else settings.dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"the checkpoint's dtype {dtype} is not supported. Pass --dtype.")
    grouping = Grouping(config, settings.page_size, backend.kv_dtype(config, settings, dtype))
    fetch_weights(source.name, source.folder)
    checkpoint = Checkpoint(source.folder, getattr(torch, dtype), device)
    threads = settings.threads or max(usable_cores() // neighbours.on_host, 1)
    kernels = backend.kernels(settings, dtype, threads)
    if config.family == GEMMA and dtype == "float16" and not isinstance(kernels, CpuKernels):
        raise ConfigError("Gemma's activations overflow float16. Pass --dtype bfloat16.")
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
    pools = {}
    for group in own:
        _announce(_POOL_NAMES.get(group.name, "KV"), group, counts[group.name])
        is_shared = shared_pool and not sparsity
        pools[group.name] = backend.pool(group, counts[group.name], shared=is_shared)
    max_running, context_length = settings.max_running_requests, source.context_length
    paged_kv = partial(_paged_kv, model, max_running, context_length)
    kinds = dict.fromkeys(config.kinds[n] for n in share.layers if config.kinds[n] != "recurrent")
    paged = {kind: paged_kv(kind, pools[grouping.name_of(kind)]) for kind in kinds}
    kv: KVAccess = InPlace(paged)
    if sparsity:
        [group] = own
        count = count_host_pages(group, settings, device_pages, neighbours)
        counts[group.name] = count = mesh.least("host pages", count)
        _announce("host", group, count)
        pools[group.name] = backend.host_pool(group, count, shared=shared_pool)
        host = paged_kv(group.name, pools[group.name])
        kv = HotBuffers(model, sparsity, paged[group.name], host, max_running, pulse)
    cores = share_cores(kernels, settings, neighbours)
    stage = Stage(model, layers, kv, pools.get("recurrent"), mesh, device, pulse, cores)
    max_rows = min(settings.chunk_size(device.type) + max_running, context_length)
    warm_up(stage, grouping.whole, backend.warm_up_rows(max_rows), hisparse=sparsity is not None)
    if backend.capture and not prefill_only and can_capture(config, settings):
        span = dummy_span(grouping.whole, 1)
        stage.capture_graphs(span, max_running, context_length, backend.capture)
    pulse.rest()
    cores.release()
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
    return LoadedRank(stage, ends, pools, counts, device_pages, sparsity, info, neighbours, backend)


def _announce(name: str, group: CacheGroup, num_pages: int) -> None:
    is_state = group.name == "recurrent"
    content = f"{num_pages} states" if is_state else f"{num_pages * group.page_size} tokens"
    logger.info("the %s pool holds %s (%d MiB)", name, content, num_pages * group.page_bytes >> 20)


def _paged_kv(
    model: Parts, num_slots: int, context_length: int, kind: str, pool: KVPool
) -> PagedKV:
    config = model.config
    parameters = config.window_rope if kind == "window" and config.window_rope else config.rope
    rope = Rope(parameters, config.head_dim, pool.tensor.device)
    max_pages = pages_for(context_length, pool.group.page_size)
    tables = DevicePageTables(num_slots, max_pages, pool.tensor.device)
    return PagedKV(pool, tables, len(model.share.heads), rope, attention_of(config, model.kernels))
