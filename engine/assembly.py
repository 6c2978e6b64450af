"""Builds an engine around its first rank: the cache, the scheduler and the runner."""

from collections.abc import Callable

from kvrelay.cache.events import KVCacheEventRecorder, Medium
from kvrelay.common.model_config import ModelSource
from kvrelay.common.overlap import overlaps
from kvrelay.common.settings import ALONE, EngineSettings, Neighbours
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.engine import Engine
from kvrelay.engine.grammar import Grammars
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.loading import LoadedRank, load_rank
from kvrelay.engine.runner.torch_runner import Followers, TorchRunner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.tiers.building import build_mover, build_tiers, build_tree
from kvrelay.engine.tiers.crew import Crew


def load_engine(
    source: ModelSource,
    settings: EngineSettings,
    neighbours: Neighbours = ALONE,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
    record_events: bool = False,
    backend: DeviceBackend | None = None,
) -> Engine:
    """An engine of one rank."""
    rank = load_rank(
        source,
        settings,
        neighbours,
        prefill_only=prefill_only,
        shared_pool=shared_pool,
        backend=backend,
    )
    return build_engine(
        source, settings, rank, None, record_events=record_events, prefill_only=prefill_only
    )


def build_engine(
    source: ModelSource,
    settings: EngineSettings,
    rank: LoadedRank,
    followers: Followers | None,
    *,
    record_events: bool,
    prefill_only: bool = False,
    wake: Callable[[], None] = lambda: None,
) -> Engine:
    """Around the first rank. Another thread calls `wake` when a tier's move or a compile ends."""
    assert rank.ends is not None
    stage, info, max_running = rank.stage, rank.info, settings.max_running_requests
    medium, residency = Medium.GPU, None
    if rank.sparsity:
        medium = Medium.CPU_PINNED
        residency = HiSparseCoordinator(rank.sparsity, rank.num_device_pages, max_running)
    recorder = KVCacheEventRecorder(enabled=record_events, page_size=settings.page_size)
    cache = build_tree(rank, settings, recorder, medium, rank.num_pages)

    overlapped = overlaps(settings, info.device, prefill_only=prefill_only)
    # A prefill worker never samples, so its sampler gets the least room.
    sampler = rank.backend.sampler(info.vocab_size, 1 if prefill_only else max_running)
    runner = TorchRunner(source.config, rank.ends, sampler, stage, followers, max_running)

    tiers = None
    if mover := build_mover(rank, settings):
        crew = Crew(mover, followers, settings.num_ranks, runner.settle, wake)
        tiers = build_tiers(rank, settings, cache, crew)
    chunk_size = settings.chunk_size(info.device)
    return Engine(
        Scheduler(
            cache, chunk_size, max_running, settings.pp_size, residency, tiers, runner.settle
        ),
        runner,
        next(iter(rank.pools.values())),
        info,
        stage.pulse,
        stage.kv.swaps,
        Grammars(source.tokenizer, info.vocab_size, wake),
        lambda: mover.num_storage_failures if mover else 0,
        overlapped,
    )
