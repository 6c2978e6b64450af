"""Builds an `Engine`: puts the cache, the scheduler and the runner on top of a loaded rank."""

from collections.abc import Callable
from typing import Protocol

from kvrelay.cache.events import KVCacheEventRecorder, Medium
from kvrelay.cache.tier_moves import FollowerMovers
from kvrelay.common.config.overlap import should_overlap
from kvrelay.common.config.settings import (
    NO_COLOCATION,
    ColocatedRanks,
    EngineSettings,
    LatencyTargets,
)
from kvrelay.common.model.source import ModelSource
from kvrelay.engine.backends.base import DeviceBackend
from kvrelay.engine.engine import Engine
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.loaded_rank import LoadedRank
from kvrelay.engine.loading import load_rank
from kvrelay.engine.mlx.choice import uses_mlx
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.runner.torch_runner import FollowerRanks
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.engine.speculation.choose import choose_drafter
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.engine.structured_output.manager import GrammarManager
from kvrelay.engine.tiers.all_ranks_mover import AllRanksMover
from kvrelay.engine.tiers.assembly import build_mover, build_radix_cache, build_tiers


class OtherRanks(FollowerRanks, FollowerMovers, Protocol):
    """The first rank's link to the other ranks, which run the same steps and cache tier copies."""


def load_on_device(
    source: ModelSource,
    settings: EngineSettings,
    colocated_ranks: ColocatedRanks,
    communicator: Communicator,
    *,
    prefill_only: bool,
    shared_pool: bool,
    backend: DeviceBackend | None = None,
) -> LoadedRank:
    """Loads one rank with the loader that `--device` calls for. See `load_rank`."""
    if not backend and uses_mlx(source, settings):
        from kvrelay.engine.mlx.loading import load_mlx_rank  # Only the `mlx` extra installs MLX.

        return load_mlx_rank(
            source, settings, colocated_ranks, prefill_only=prefill_only, shared_pool=shared_pool
        )
    return load_rank(
        source,
        settings,
        colocated_ranks,
        communicator,
        prefill_only=prefill_only,
        shared_pool=shared_pool,
        backend=backend,
    )


def load_engine(
    source: ModelSource,
    settings: EngineSettings,
    colocated_ranks: ColocatedRanks = NO_COLOCATION,
    *,
    prefill_only: bool = False,
    shared_pool: bool = False,
    record_events: bool = False,
    backend: DeviceBackend | None = None,
) -> Engine:
    """Loads a model and builds an engine that has one rank."""
    rank = load_on_device(
        source,
        settings,
        colocated_ranks,
        Communicator(),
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
    followers: OtherRanks | None,
    *,
    record_events: bool,
    prefill_only: bool = False,
    wake: Callable[[], None] = lambda: None,
    targets: LatencyTargets | None = None,
) -> Engine:
    """Builds the engine on a worker's first rank. `followers` are the other ranks, if any.

    `wake` wakes the worker's loop. Other threads call it when a copy between cache tiers ends, or a
    grammar has been compiled.
    """
    info, max_running = rank.info, settings.max_running_requests
    medium, residency = Medium.GPU, None
    if rank.sparsity:  # With HiSparse, the prefix cache's pages are in host memory.
        medium = Medium.CPU_PINNED
        residency = HiSparseCoordinator(rank.sparsity, rank.num_device_pages, max_running)
    recorder = KVCacheEventRecorder(enabled=record_events, page_size=settings.page_size)
    cache = build_radix_cache(rank, settings, recorder, medium, rank.num_pages)

    overlapped = should_overlap(settings, info.device, prefill_only=prefill_only)
    # A prefill worker never samples, so its sampler is sized for a single request.
    runner = rank.make_runner(followers, 1 if prefill_only else max_running)

    tiers = None
    if mover := build_mover(rank, settings):
        all_ranks = AllRanksMover(mover, followers, settings.num_ranks, runner.synchronize, wake)
        tiers = build_tiers(rank, settings, cache, all_ranks)
    kv_cache = KVCacheManager(cache, residency, tiers, runner.synchronize)
    pacer = Pacer(
        settings.chunk_size(info.device),
        chunk_size_is_fixed=settings.chunked_prefill_size is not None,
        targets=targets,
        num_stages=settings.pp_size,
    )
    speculator = None
    if not prefill_only and (
        drafter := choose_drafter(
            source,
            settings,
            rank.draft_model,
            runner_verifies=rank.verifies_drafts,
            overlapped=overlapped,
        )
    ):
        speculator = Speculator(drafter, settings.speculative_num_draft_tokens, info.vocab_size)
    return Engine(
        Scheduler(kv_cache, pacer, max_running, settings.pp_size, speculator),
        runner,
        next(iter(rank.pools.values())),
        info,
        rank.watchdog,
        rank.swap_stats,
        GrammarManager(source.tokenizer, info.vocab_size, wake),
        lambda: mover.num_storage_failures if mover else 0,
        overlapped,
    )
