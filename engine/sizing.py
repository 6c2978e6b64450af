"""How many pages a rank's pools get."""

import torch

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import available_memory_bytes
from kvrelay.common.settings import EngineSettings, Neighbours

_HOST_MEMORY_FOR_POOLS = 0.25
# Small pages would otherwise be so many that keeping track of them outweighed the model.
_MAX_DEFAULT_PAGES = 1 << 18
_HOT_SHARE_ON_CPU = 1 / 8  # There, HiSparse's two pools divide one budget.
_MAX_DEFAULT_HOST_RATIO = 16


def count_device_pages(
    group: CacheGroup, settings: EngineSettings, device: torch.device, neighbours: Neighbours
) -> int:
    if device.type == "cpu":
        free, budget = _host_memory(neighbours)
        budget *= _HOT_SHARE_ON_CPU if settings.enable_hisparse else 1
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = settings.mem_fraction_static * total / neighbours.on_gpu
        budget = min(share - torch.cuda.memory_reserved(device), 0.9 * free)
    return _count(group, "--max-total-tokens", settings.max_total_tokens, free, budget)


def count_host_pages(
    group: CacheGroup, settings: EngineSettings, device_pages: int, neighbours: Neighbours
) -> int:
    free, budget = _host_memory(neighbours)
    most = _MAX_DEFAULT_HOST_RATIO * device_pages * group.page_bytes
    budget = min(budget * (1 - _HOT_SHARE_ON_CPU), most)
    return _count(group, "--hisparse-host-tokens", settings.hisparse_host_tokens, free, budget)


def _host_memory(neighbours: Neighbours) -> tuple[int, float]:
    """What is free, and this rank's share for pools."""
    free = available_memory_bytes()
    return free, _HOST_MEMORY_FOR_POOLS * free / neighbours.on_host


def _count(group: CacheGroup, flag: str, tokens: int | None, free: int, budget: float) -> int:
    if tokens is None:
        if budget < group.page_bytes:
            raise ConfigError("the weights leave no memory for a KV pool. Use a smaller model.")
        return min(int(budget // group.page_bytes), _MAX_DEFAULT_PAGES)
    num_pages = tokens // group.page_size
    if num_pages == 0:
        raise ConfigError(f"{flag} must be at least one page of {group.page_size}")
    if num_pages * group.page_bytes > free:
        raise ConfigError(
            f"{flag} {tokens} needs {num_pages * group.page_bytes >> 20} MiB, "
            f"but only {free >> 20} MiB is free"
        )
    return num_pages
