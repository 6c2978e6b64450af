"""Builds each tier's radix cache, pools and mover from the settings.

The *tiers* of the prefix cache are the device, host memory and storage. A *mover* copies pages
between them. A *cache group* is a set of layers that share a pool of pages. The *auxiliary* groups,
sliding window and recurrent, keep only some of a request's pages.
"""

import logging
import sys
import weakref

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.aux_groups import AuxGroupCache
from kvrelay.cache.events import KVCacheEventRecorder, Medium
from kvrelay.cache.layout import pages_for
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.tier_moves import MoveExecutor, MoveItem, MoveKind, TierMove
from kvrelay.cache.tiers import TieredCache
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import available_memory_bytes
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.loaded_rank import LoadedRank
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.tiers.rank_mover import RankMover
from kvrelay.engine.tiers.storage_io import StorageIO
from kvrelay.storage.page_format import PageStore
from kvrelay.storage.registry import is_local, open_store

logger = logging.getLogger(__name__)

# How many of storage's pages, for each cache group, a worker keeps in its index.
_MAX_INDEXED_STORED_PAGES = 1 << 16
# If a model has only auxiliary cache groups, its radix tree holds placeholder ids rather than
# pages. The tree gets this many ids for each page of the pool.
_PLACEHOLDERS_PER_PAGE = 4


def build_radix_cache(
    rank: LoadedRank,
    settings: EngineSettings,
    recorder: KVCacheEventRecorder,
    medium: Medium,
    num_pages: dict[str, int],
) -> RadixCache:
    """The cache of the tier `medium`, with `num_pages` pages for each cache group."""
    info, first = rank.info, rank.info.groups[0]
    chunk_size = settings.chunk_size(info.device)
    aux_groups = [
        AuxGroupCache(g, num_pages[g.name], g.peak_pages(chunk_size, settings.pp_size))
        for g in info.groups
        if g.lookback_pages
    ]
    name, count = first.name if first.lookback_pages is None else None, num_pages[first.name]
    if name is None:  # Even the first group is auxiliary.
        count = _PLACEHOLDERS_PER_PAGE * max(count, pages_for(info.context_length, first.page_size))
    return RadixCache(PageAllocator(count), first.page_size, recorder, medium, aux_groups, name)


def build_tiers(
    rank: LoadedRank, settings: EngineSettings, device: RadixCache, movers: MoveExecutor
) -> TieredCache:
    """On rank 0: the bookkeeping of the tiers below the `device` cache."""
    host = stored = None
    page_bytes = {group.name: group.page_bytes for group in rank.info.groups}
    if counts := _host_pages(rank, settings):
        host = build_radix_cache(rank, settings, device.recorder, Medium.CPU_PINNED, counts)
    if location := settings.storage_cache:
        medium = Medium.DISK if is_local(location) else Medium.EXTERNAL
        max_bytes = int(settings.storage_cache_gb * 1e9) if is_local(location) else sys.maxsize
        counts = {
            g: max(min(max_bytes // n, _MAX_INDEXED_STORED_PAGES), 1) for g, n in page_bytes.items()
        }
        stored = build_radix_cache(rank, settings, device.recorder, medium, counts)
    return TieredCache(device, movers, host, stored, page_bytes)


def build_mover(rank: LoadedRank, settings: EngineSettings) -> RankMover | None:
    """On every rank: allocate the host tier and open storage. None if the worker has neither."""
    host, storage_io = {}, None
    if counts := _host_pages(rank, settings):
        _check_host_tier(rank, counts)
        host = {name: HostPool(pool.group, counts[name]) for name, pool in rank.pools.items()}
        if rank.info.device == "cuda":
            for pool in host.values():
                pool.pin()
    elif settings.host_cache_tokens:
        logger.info("HiSparse's host pool is this worker's host tier (--hisparse-host-tokens)")
    if location := settings.storage_cache:
        store = open_store(location, int(settings.storage_cache_gb * 1e9))
        storage_io = StorageIO(
            PageStore(store, *storage_key_origin(rank.info, settings)), dict(rank.pools)
        )
        weakref.finalize(storage_io, store.close).atexit = False
    if not (host or storage_io):
        return None
    mover = RankMover(rank.pools, host, storage_io)
    if storage_io:  # Probe for a dummy page now, so that no request waits for the store to connect.
        mover.start(
            TierMove(MoveKind.PROBE, [MoveItem(next(iter(rank.pools)), bytes(32))]), lambda _: None
        )
    return mover


def storage_key_origin(info: EngineInfo, settings: EngineSettings) -> tuple[str, str, str, str]:
    """What goes into a stored page's key because it affects the KV's bits, besides the layout.

    These exact strings are part of storage format 1. Changing one orphans every stored page.
    """
    return info.model, info.files_revision, info.dtype, f"{info.device} tp={settings.tp_size}"


def _host_pages(rank: LoadedRank, settings: EngineSettings) -> dict[str, int]:
    """The host tier's size in pages for each cache group, or {} if there is no host tier.

    --host-cache-tokens sizes the first group. The other groups keep the same ratio to it as on the
    device.
    """
    if not settings.host_cache_tokens or rank.sparsity:
        return {}
    if not (wanted := settings.host_cache_tokens // settings.page_size):
        raise ConfigError(f"--host-cache-tokens must be at least one page of {settings.page_size}")
    on_device = rank.num_pages[rank.info.groups[0].name]
    return {name: -(-count * wanted // on_device) for name, count in rank.num_pages.items()}


def _check_host_tier(rank: LoadedRank, counts: dict[str, int]) -> None:
    """Raise if the host tier cannot fit in memory, and warn if it is risky or useless.

    A pool in host memory uses no RAM until its pages are touched. So the memory that other ranks,
    and this rank's own pools on a CPU, have reserved still looks free.
    """
    groups, on_device, pools = rank.info.groups, rank.num_pages, rank.pools.values()
    needed = sum(counts[pool.group.name] * pool.group.page_bytes for pool in pools)
    reserved, free = sum(p.num_bytes for p in pools if p.gpu is None), available_memory_bytes()
    if needed + reserved > free:
        raise ConfigError(
            f"--host-cache-tokens needs {needed >> 20} MiB, but only "
            f"{max(free - reserved, 0) >> 20} MiB is free"
        )
    if (needed + reserved) * rank.colocated_ranks.on_host > free:
        logger.warning(
            "if all %d ranks here have as large a host tier, they will run out of memory as it "
            "fills. Lower --host-cache-tokens.",
            rank.colocated_ranks.on_host,
        )
    if counts[name := groups[0].name] <= on_device[name]:
        logger.warning(
            "--host-cache-tokens is no more than the device pool's %d, and the host tier also "
            "holds what the device has, so it adds little",
            on_device[name] * groups[0].page_size,
        )
