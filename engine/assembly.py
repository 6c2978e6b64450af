"""Builds an engine around its first rank: the cache, the scheduler and the runner."""

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.events import KVCacheEventRecorder, Medium
from kvrelay.cache.radix import RadixCache
from kvrelay.common.model_config import ModelSource
from kvrelay.common.settings import ALONE, EngineSettings, Neighbours
from kvrelay.engine.choosing import Chooser
from kvrelay.engine.engine import Engine
from kvrelay.engine.grammar import Grammars
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.loading import LoadedRank, load_rank
from kvrelay.engine.runner import Followers, TorchRunner
from kvrelay.engine.scheduler import Scheduler


def load_engine(
    source: ModelSource,
    settings: EngineSettings,
    neighbours: Neighbours = ALONE,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
    record_events: bool = False,
) -> Engine:
    """An engine of one rank."""
    rank = load_rank(
        source, settings, neighbours, prefill_only=prefill_only, shared_pool=shared_pool
    )
    return build_engine(source, settings, rank, None, record_events=record_events)


def build_engine(
    source: ModelSource,
    settings: EngineSettings,
    rank: LoadedRank,
    followers: Followers | None,
    *,
    record_events: bool,
) -> Engine:
    """Around the first rank."""
    assert rank.ends is not None
    [pool] = rank.pools.values()
    stage, max_running = rank.stage, settings.max_running_requests
    medium, residency = Medium.GPU, None
    if rank.sparsity:
        medium = Medium.CPU_PINNED
        residency = HiSparseCoordinator(rank.sparsity, rank.num_device_pages, max_running)
    recorder = KVCacheEventRecorder(enabled=record_events, page_size=settings.page_size)
    cache = RadixCache(PageAllocator(len(pool.tensor)), settings.page_size, recorder, medium)
    chunk_size = settings.chunk_size(rank.info.device)
    scheduler = Scheduler(cache, chunk_size, max_running, settings.pp_size, residency)
    runner = TorchRunner(source.config, rank.ends, Chooser(rank.ends.logits), stage, followers)
    grammars = Grammars(source.folder, rank.info.vocab_size)
    return Engine(scheduler, runner, pool, rank.info, stage.pulse, stage.kv.swaps, grammars)
