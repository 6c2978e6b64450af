"""From the settings to each tier's tree and pools."""

import logging
import weakref
from collections.abc import Sequence

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.events import KVCacheEventRecorder, Medium
from kvrelay.cache.layout import CacheGroup, pages_for
from kvrelay.cache.moves import Movers
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.sides import SideCache
from kvrelay.cache.tiers import Tiers
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import available_memory_bytes
from kvrelay.common.settings import EngineSettings
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.loading import LoadedRank
from kvrelay.engine.pool import HostPool
from kvrelay.engine.tiers.archive import Archive
from kvrelay.engine.tiers.mover import Mover
from kvrelay.storage.opening import is_local, open_store
from kvrelay.storage.shelf import Shelf

logger = logging.getLogger(__name__)

_STASH_BYTES = 256 << 20  # Of all ranks together.
_KNOWN_STORED_PAGES = 1 << 16
# Without a group that keeps every page, the tree may be this much longer than the pool.
_PLACES_A_PAGE = 4


def build_tree(
    rank: LoadedRank,
    settings: EngineSettings,
    recorder: KVCacheEventRecorder,
    medium: Medium,
    num_pages: dict[str, int],
) -> RadixCache:
    info, first = rank.info, rank.info.groups[0]
    shape = settings.chunk_size(info.device), settings.pp_size
    sides = [SideCache(g, num_pages[g.name], g.peak_pages(*shape)) for g in info.groups if g.reach]
    name, count = first.name if first.reach is None else None, num_pages[first.name]
    if name is None:
        count = _PLACES_A_PAGE * max(count, pages_for(info.context_length, first.page_size))
    return RadixCache(PageAllocator(count), first.page_size, recorder, medium, sides, name)


def build_tiers(
    rank: LoadedRank, settings: EngineSettings, device: RadixCache, movers: Movers
) -> Tiers:
    host = stored = None
    if counts := _host_pages(rank, settings):
        host = build_tree(rank, settings, device.recorder, Medium.CPU_PINNED, counts)
    if location := settings.storage_cache:
        medium = Medium.DISK if is_local(location) else Medium.EXTERNAL
        counts = dict.fromkeys(rank.num_pages, _KNOWN_STORED_PAGES)
        stored = build_tree(rank, settings, device.recorder, medium, counts)
    stash_pages = _STASH_BYTES // max(group.page_bytes for group in rank.info.groups)
    return Tiers(device, movers, host, stored, max(stash_pages, 1))


def build_mover(rank: LoadedRank, settings: EngineSettings) -> Mover | None:
    """On each rank. None if there are no tiers below the device."""
    host, archive = {}, None
    if counts := _host_pages(rank, settings):
        _check_host_tier(rank.info.groups, counts, rank.num_pages)
        host = {name: HostPool(pool.group, counts[name]) for name, pool in rank.pools.items()}
    elif settings.host_cache_tokens:
        logger.info("HiSparse's host pool is this worker's host tier (--hisparse-host-tokens)")
    if location := settings.storage_cache:
        store = open_store(location, int(settings.storage_cache_gb * 1e9))
        archive = Archive(Shelf(store, *origin_of(rank.info, settings)), dict(rank.pools))
        weakref.finalize(archive, store.close).atexit = False
    return Mover(rank.pools, host, archive) if host or archive else None


def origin_of(info: EngineInfo, settings: EngineSettings) -> tuple[str, str, str, str]:
    """All but the layout that shapes a page's bits. Keys in storage depend on these very words."""
    return info.model, info.weights_revision, info.dtype, f"{info.device} tp={settings.tp_size}"


def _host_pages(rank: LoadedRank, settings: EngineSettings) -> dict[str, int]:
    """The side groups' pools are as much larger than the device's as the first group's is."""
    if not settings.host_cache_tokens or rank.sparsity:
        return {}
    if not (wanted := settings.host_cache_tokens // settings.page_size):
        raise ConfigError(f"--host-cache-tokens must be at least one page of {settings.page_size}")
    on_device = rank.num_pages[rank.info.groups[0].name]
    return {name: -(-count * wanted // on_device) for name, count in rank.num_pages.items()}


def _check_host_tier(
    groups: Sequence[CacheGroup], counts: dict[str, int], on_device: dict[str, int]
) -> None:
    needed, free = sum(counts[g.name] * g.page_bytes for g in groups), available_memory_bytes()
    if needed > free:
        raise ConfigError(
            f"--host-cache-tokens needs {needed >> 20} MiB, but only {free >> 20} MiB is free"
        )
    if counts[name := groups[0].name] <= on_device[name]:
        logger.warning(
            "--host-cache-tokens is no more than the device pool's %d, and the host tier also "
            "holds what the device has, so it adds little",
            on_device[name] * groups[0].page_size,
        )
