"""From the settings to each tier's tree and pools."""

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
from kvrelay.engine.loading import LoadedRank
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.tiers.rank_mover import RankMover
from kvrelay.engine.tiers.storage_io import StorageIO
from kvrelay.storage.page_format import PageStore
from kvrelay.storage.registry import is_local, open_store

logger = logging.getLogger(__name__)

_KNOWN_STORED_PAGES = 1 << 16
# Without a group that keeps every page, the tree may be this much longer than the pool.
_PLACES_A_PAGE = 4


def build_radix_cache(
    rank: LoadedRank,
    settings: EngineSettings,
    recorder: KVCacheEventRecorder,
    medium: Medium,
    num_pages: dict[str, int],
) -> RadixCache:
    info, first = rank.info, rank.info.groups[0]
    shape = settings.chunk_size(info.device), settings.pp_size
    aux_groups = [
        AuxGroupCache(g, num_pages[g.name], g.peak_pages(*shape))
        for g in info.groups
        if g.lookback_pages
    ]
    name, count = first.name if first.lookback_pages is None else None, num_pages[first.name]
    if name is None:
        count = _PLACES_A_PAGE * max(count, pages_for(info.context_length, first.page_size))
    return RadixCache(PageAllocator(count), first.page_size, recorder, medium, aux_groups, name)


def build_tiers(
    rank: LoadedRank, settings: EngineSettings, device: RadixCache, movers: MoveExecutor
) -> TieredCache:
    host = stored = None
    page_bytes = {group.name: group.page_bytes for group in rank.info.groups}
    if counts := _host_pages(rank, settings):
        host = build_radix_cache(rank, settings, device.recorder, Medium.CPU_PINNED, counts)
    if location := settings.storage_cache:
        medium = Medium.DISK if is_local(location) else Medium.EXTERNAL
        room = int(settings.storage_cache_gb * 1e9) if is_local(location) else sys.maxsize
        counts = {g: max(min(room // n, _KNOWN_STORED_PAGES), 1) for g, n in page_bytes.items()}
        stored = build_radix_cache(rank, settings, device.recorder, medium, counts)
    return TieredCache(device, movers, host, stored, page_bytes)


def build_mover(rank: LoadedRank, settings: EngineSettings) -> RankMover | None:
    """On each rank. None if there are no tiers below the device."""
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
    if storage_io:  # So that no request waits for a store to connect.
        mover.start(
            TierMove(MoveKind.PROBE, [MoveItem(next(iter(rank.pools)), bytes(32))]), lambda _: None
        )
    return mover


def storage_key_origin(info: EngineInfo, settings: EngineSettings) -> tuple[str, str, str, str]:
    """All but the layout that shapes a page's bits. Keys in storage depend on these very words."""
    return info.model, info.files_revision, info.dtype, f"{info.device} tp={settings.tp_size}"


def _host_pages(rank: LoadedRank, settings: EngineSettings) -> dict[str, int]:
    """The side groups' pools are as much larger than the device's as the first group's is."""
    if not settings.host_cache_tokens or rank.sparsity:
        return {}
    if not (wanted := settings.host_cache_tokens // settings.page_size):
        raise ConfigError(f"--host-cache-tokens must be at least one page of {settings.page_size}")
    on_device = rank.num_pages[rank.info.groups[0].name]
    return {name: -(-count * wanted // on_device) for name, count in rank.num_pages.items()}


def _check_host_tier(rank: LoadedRank, counts: dict[str, int]) -> None:
    """Unpinned memory is touched only as it is used, so what others have reserved looks free."""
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
