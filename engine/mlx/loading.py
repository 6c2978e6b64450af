"""Loads a worker on MLX: reads the weights, and makes the KV pools in host memory."""

import logging
from dataclasses import dataclass, replace

import mlx.core as mx
import torch

from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.common.model.memory_fit import check_fits_host
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.loaded_rank import LoadedRank, describe_engine, log_pool, resolve_dtype
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.memory.sizing import PoolProportions, count_device_pages
from kvrelay.engine.mlx.attention import LayerCache
from kvrelay.engine.mlx.model import MlxModel
from kvrelay.engine.mlx.runner import MlxRunner
from kvrelay.engine.runner.torch_runner import FollowerRanks
from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.sampling.cpu_kernel import draw_for
from kvrelay.engine.weights.base import Checkpoint
from kvrelay.engine.weights.open import open_checkpoint

logger = logging.getLogger(__name__)

_HOST = torch.device("cpu")
# MLX keeps freed buffers for reuse, by default up to most of the memory that all workers share.
_MAX_FREED_BYTES = 1 << 30


@dataclass(frozen=True)
class MlxRank(LoadedRank):
    """The only rank of a worker on MLX."""

    model: MlxModel
    runner: MlxRunner

    def make_runner(self, followers: FollowerRanks | None, num_slots: int) -> MlxRunner:
        return self.runner

    @property
    def has_head(self) -> bool:
        return self.model.has_head

    def open_checkpoint(self, source: ModelSource) -> Checkpoint:
        return open_checkpoint(source, getattr(torch, self.info.dtype), _HOST)

    def load_head(self, checkpoint: Checkpoint) -> None:
        self.model.load_head(checkpoint)


def load_mlx_rank(
    source: ModelSource,
    settings: EngineSettings,
    colocated_ranks: ColocatedRanks,
    *,
    prefill_only: bool,
    shared_pool: bool,
) -> MlxRank:
    """Load a model for which `uses_mlx` is true. The arguments are those of `load_rank`."""
    check_fits_host(source, settings, [0])
    config, dtype = source.config, resolve_dtype(source, settings)
    settings = replace(settings, chunked_prefill_size=settings.chunk_size("mlx"))
    shard = shard_for_rank(config, settings, 0)
    mx.set_cache_limit(_MAX_FREED_BYTES)
    num_threads = settings.threads or 1  # The CPU only copies KV and samples.
    sampler = CpuSampler(draw_for(cpu_kernels("auto", num_threads)))
    torch.set_num_threads(num_threads)

    checkpoint = open_checkpoint(source, getattr(torch, dtype), _HOST)
    model = MlxModel(config, checkpoint, getattr(torch, dtype), with_head=not prefill_only)
    checkpoint.close()
    # The KV has the model's dtype, as on CUDA, so that a GPU's prefill worker pairs with this one.
    layout = CacheGroupLayout(config, settings.page_size, dtype)
    info = describe_engine(source, settings, checkpoint, layout, "mlx", dtype, kernels="mlx")
    logger.info("loaded %s in %s on MLX's %s", source.name, dtype, mx.default_device().type.name)

    groups = layout.rank_groups(shard)
    proportions = PoolProportions(layout.model_groups, settings, _HOST)
    # The page count of the first cache group. The other groups are sized from that count.
    num_first_pages = count_device_pages(proportions, groups, colocated_ranks)
    num_pages = proportions.pages_by_group(num_first_pages)
    pools = {}
    for group in groups:
        log_pool("window" if group.window else "KV", group, num_pages[group.name])
        pools[group.name] = HostPool(group, num_pages[group.name], shared=shared_pool)
    layers = [
        LayerCache(pools[layout.group_name(kind)], layout.index_in_pool(number, shard), window)
        for number, (kind, window) in enumerate(
            zip(config.layer_kinds, config.windows, strict=True)
        )
    ]
    watchdog = Watchdog()
    return MlxRank(
        pools=dict(pools),
        num_pages=num_pages,
        num_device_pages=num_first_pages,
        sparsity=None,
        info=info,
        colocated_ranks=colocated_ranks,
        watchdog=watchdog,
        model=model,
        runner=MlxRunner(config, model, layers, sampler, watchdog),
    )
