"""Loads one rank for torch: reads its shard of the weights, makes its KV pools, and warms up.

A *rank* is one process of a worker. It has a *pool* of pages for each *cache group*, which is a set
of layers that share a page table: full attention, sliding window or recurrent. With *HiSparse*, the
KV lives in a second pool in host memory, and the device pool holds only what steps attend to.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvrelay.common.config.settings import NO_COLOCATION, ColocatedRanks, EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import usable_cores
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.draft import open_draft_model
from kvrelay.common.model.hisparse import resolve_hisparse_config
from kvrelay.common.model.memory_fit import check_fits_gpu, check_fits_host
from kvrelay.common.model.sharding import ShardSpec, shard_for_rank
from kvrelay.common.model.source import ModelSource
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.backends.choose import backend_for
from kvrelay.engine.device.devices import choose_device
from kvrelay.engine.draft_loading import DraftWeights
from kvrelay.engine.hisparse.kv_access import HiSparseKV
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.layers.embedding import EmbeddingAndHead
from kvrelay.engine.layers.paged_kv import KVAccess, PagedStates, ResidentKV
from kvrelay.engine.loaded_rank import LoadedRank, describe_engine, log_pool, resolve_dtype
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.memory.sizing import (
    PoolProportions,
    count_device_pages,
    count_host_pages,
    count_spare_pages,
)
from kvrelay.engine.model_parts import load_layers, paged_kv, weight_loader
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.parallel.cores import share_cores
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.runner.base import ModelRunner
from kvrelay.engine.runner.cuda_graphs import can_capture
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.runner.torch_runner import FollowerRanks, TorchRunner
from kvrelay.engine.runner.warm_up import dummy_span, warm_up
from kvrelay.engine.speculation.base import Drafter
from kvrelay.engine.step import SwapStats
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.loader import WeightLoader
from kvrelay.engine.weights.open import open_checkpoint

logger = logging.getLogger(__name__)

_SINGLE_RANK = Communicator()
_POOL_LABELS = {"window": "window", "recurrent": "state"}  # For the log, by cache group.


@dataclass(frozen=True)
class TorchRank(LoadedRank):
    """A rank on a CPU or on CUDA, which has been warmed up."""

    config: ModelConfig
    stage: PipelineStage
    embedding_and_head: EmbeddingAndHead | None  # Only the first rank has them.
    backend: DeviceBackend
    kernels: Kernels
    verifies_drafts = True

    def make_runner(self, followers: FollowerRanks | None, num_slots: int) -> TorchRunner:
        assert self.embedding_and_head is not None
        sampler = self.backend.sampler(self.kernels, self.info.vocab_size, num_slots)
        return TorchRunner(self.config, self.embedding_and_head, sampler, self.stage, followers)

    @property
    def has_head(self) -> bool:
        return self.embedding_and_head is not None and self.embedding_and_head.has_head

    def open_checkpoint(self, source: ModelSource) -> Checkpoint:
        return open_checkpoint(source, getattr(torch, self.info.dtype), self.backend.device)

    def load_head(self, checkpoint: Checkpoint) -> None:
        assert self.embedding_and_head is not None
        self.embedding_and_head.load_head(checkpoint)
        self.kernels.share_weights()

    def resize_sampler(self, runner: ModelRunner, num_slots: int) -> None:
        assert isinstance(runner, TorchRunner)
        runner.replace_sampler(self.backend.sampler(self.kernels, self.info.vocab_size, num_slots))

    def load_draft_model(
        self, draft: ModelSource, target: ModelSource, settings: EngineSettings
    ) -> Drafter:
        weights = DraftWeights(draft, target, settings, self.backend, self.kernels)
        affordable = count_spare_pages(
            weights.page_bytes, self.backend.device, self.colocated_ranks
        )
        num_pages = min(affordable, self.num_device_pages)
        return weights.make_drafter(num_pages, self.watchdog, self.stage.cores)

    def swap_stats(self) -> SwapStats:
        return self.stage.kv.swap_stats()

    def stop_computing(self) -> None:
        self.stage.cores.stop_computing()


def load_rank(
    source: ModelSource,
    settings: EngineSettings,
    colocated_ranks: ColocatedRanks = NO_COLOCATION,
    communicator: Communicator = _SINGLE_RANK,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
    backend: DeviceBackend | None = None,
) -> TorchRank:
    """Load one rank. All ranks of a worker must call this together, as they wait for each other.

    A `prefill_only` worker has no HiSparse, draft model or untied output head. With `shared_pool`,
    other processes can map the pools. Without a `backend`, `settings.device` chooses one.
    """
    backend = backend or backend_for(choose_device(settings.device))
    config, device = source.config, backend.device
    shard = shard_for_rank(config, settings, communicator.rank)
    if device.type == "cuda":
        gpu_bytes = torch.cuda.mem_get_info(device)[1] // colocated_ranks.on_gpu
        check_fits_gpu(source, settings, communicator.rank, gpu_bytes)
    else:
        check_fits_host(source, settings, [communicator.rank])
    sparsity = None if prefill_only else resolve_hisparse_config(config, settings)
    settings = replace(settings, enable_hisparse=sparsity is not None)
    dtype = resolve_dtype(source, settings)
    layout = CacheGroupLayout(config, settings.page_size, backend.kv_dtype(config, settings, dtype))
    num_threads = settings.threads or max(usable_cores() // colocated_ranks.on_host, 1)
    may_draft = communicator.rank == 0 and not prefill_only
    draft_source = open_draft_model(source, settings) if may_draft else None

    # Read the weights.
    loader = _open_weights(source, settings, shard, backend, dtype, num_threads)
    embedding_and_head = None
    if communicator.rank == 0:
        embedding_and_head = EmbeddingAndHead(loader, with_head=not prefill_only)
        loader.kernels.share_weights()  # So that the layers are shared whichever role has a head.
    layers = load_layers(loader, layout, communicator)
    loader.kernels.share_weights()
    loader.checkpoint.close()
    draft = None
    if draft_source:
        draft = DraftWeights(draft_source, source, settings, backend, loader.kernels)
    info = describe_engine(
        source, settings, loader.checkpoint, layout, device.type, dtype, kernels=loader.kernels.name
    )
    communicator.check_same("model", f"{info.model} with weights revision {info.weights_revision}")
    logger.info(
        "loaded %s in %s on %s, with the %s kernels and %d CPU thread(s)",
        *(source.name, dtype, device.type, info.kernels, num_threads),
    )

    # Make the pools. A page has the same id on every rank, so every rank uses the smallest pool
    # size that any rank can afford.
    own_groups = layout.rank_groups(shard)
    proportions = PoolProportions(layout.model_groups, settings, device)
    draft_page_bytes = draft.page_bytes if draft else 0
    affordable = count_device_pages(proportions, own_groups, colocated_ranks, draft_page_bytes)
    num_device_pages = communicator.minimum("device pages", affordable)
    num_pages = proportions.pages_by_group(num_device_pages)
    pools = {}
    for group in own_groups:
        log_pool(_POOL_LABELS.get(group.name, "KV"), group, num_pages[group.name])
        is_shared = shared_pool and not sparsity
        pools[group.name] = backend.pool(group, num_pages[group.name], shared=is_shared)

    # Connect the attention layers to the pools.
    max_running, context_length = settings.max_running_requests, source.context_length
    connect = partial(paged_kv, loader, max_running, context_length)
    kinds = dict.fromkeys(config.layer_kinds[shard.layers.start : shard.layers.stop])
    kinds.pop("recurrent", None)
    kv_by_kind = {kind: connect(kind, pools[layout.group_name(kind)]) for kind in kinds}
    kv: KVAccess = ResidentKV(kv_by_kind)
    watchdog = Watchdog()
    if sparsity:
        [group] = own_groups
        affordable = count_host_pages(group, settings, num_device_pages, colocated_ranks)
        num_pages[group.name] = num_host_pages = communicator.minimum("host pages", affordable)
        log_pool("host", group, num_host_pages)
        pools[group.name] = backend.host_pool(group, num_host_pages, shared=shared_pool)
        host_kv = connect(group.name, pools[group.name])
        kv = HiSparseKV(loader, sparsity, kv_by_kind[group.name], host_kv, max_running, watchdog)

    # Run a few steps, so that nothing is compiled or captured while the worker serves.
    cores = share_cores(loader.kernels, settings, colocated_ranks)
    states = PagedStates(pools["recurrent"], max_running) if "recurrent" in pools else None
    stage = PipelineStage(loader, layers, kv, states, communicator, device, watchdog, cores)
    max_rows = min(settings.chunk_size(device.type) + max_running, context_length)
    warm_up(stage, info.groups, backend.warm_up_rows(max_rows), hisparse=sparsity is not None)
    # A prefill worker replays no graph, but may switch to decode. A capture writes to page 0, so it
    # must come before that page holds any cached KV.
    if backend.capture and can_capture(config, settings):
        span = dummy_span(info.groups, 1)
        stage.capture_graphs(span, max_running, context_length, backend.capture)
    draft_model = draft.make_drafter(num_device_pages, watchdog, cores) if draft else None
    watchdog.pause()
    cores.stop_computing()
    return TorchRank(
        pools,
        num_pages,
        num_device_pages,
        sparsity,
        info,
        colocated_ranks,
        watchdog,
        config,
        stage,
        embedding_and_head,
        backend,
        loader.kernels,
        draft_model=draft_model,
    )


def _open_weights(
    source: ModelSource,
    settings: EngineSettings,
    shard: ShardSpec,
    backend: DeviceBackend,
    dtype: str,
    num_threads: int,
) -> WeightLoader:
    """Download and open the checkpoint, and choose the kernels and the weight format."""
    checkpoint = open_checkpoint(source, getattr(torch, dtype), backend.device)
    if settings.quantization and checkpoint.quantization:
        raise ConfigError(
            f"{source.name} is already quantized, as {checkpoint.quantization}. "
            "Leave out --quantization, which is for 16-bit checkpoints."
        )
    dense = DenseMethod(
        backend.kernels(settings, dtype, num_threads), getattr(torch, dtype), backend.device
    )
    return weight_loader(source.config, shard, checkpoint, dense, settings.quantization)
