"""How many pages a rank's pools get."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import available_memory_bytes

_HOST_MEMORY_FOR_POOLS = 0.25
# Small pages would otherwise be so many that keeping track of them outweighed the model.
_MAX_DEFAULT_PAGES = 1 << 18
_HOT_SHARE_ON_CPU = 1 / 8  # There, HiSparse's two pools divide one budget.
# HiSparse's host pool over its device pool, where neither size is given.
_MIN_DEFAULT_HOST_RATIO, _MAX_DEFAULT_HOST_RATIO = 2, 16
_LEAST_REQUESTS = 4  # That a side group's pool holds at their peak.
# A real model's state is as large as the KV of thousands of tokens, and each request needs some.
_STATE_BYTES_PER_KV_BYTE = 3
_TOKENS_PER_STATE = 64


@dataclass(frozen=True)
class PoolProportions:
    """The size of each group's pool follows from the first's, in the same way on every rank."""

    groups: tuple[KVCacheSpec, ...]  # Of the whole model.
    settings: EngineSettings
    device: torch.device

    def pages_by_group(self, first_pages: int) -> dict[str, int]:
        first, *aux_groups = self.groups
        return {first.name: first_pages} | {g.name: self._side(g, first_pages) for g in aux_groups}

    def _side(self, group: KVCacheSpec, first_pages: int) -> int:
        settings = self.settings
        peak = group.peak_pages(settings.chunk_size(self.device.type), settings.pp_size)
        least = _LEAST_REQUESTS * peak
        if group.name == "window":
            return max(int(settings.swa_full_tokens_ratio * first_pages), min(first_pages, least))
        if (given := settings.max_mamba_cache_size) is None:
            affordable = _STATE_BYTES_PER_KV_BYTE * first_pages * self.groups[0].page_bytes
            useful = min(first_pages * group.page_size // _TOKENS_PER_STATE, first_pages)
            return max(min(affordable // group.page_bytes, useful), least)
        if given < peak:
            raise ConfigError(
                f"--max-mamba-cache-size {given} is less than the {peak} states that one request "
                "may hold at once"
            )
        return given


def count_device_pages(
    proportions: PoolProportions, own: list[KVCacheSpec], colocated_ranks: ColocatedRanks
) -> int:
    """Of the model's first group, such that this rank's pools fit together."""
    settings, device = proportions.settings, proportions.device

    def cost(first_pages: int) -> int:
        pages = proportions.pages_by_group(first_pages)
        return sum(pages[group.name] * group.page_bytes for group in own)

    if device.type == "cpu":
        free, budget = _host_memory(colocated_ranks)
        budget *= _HOT_SHARE_ON_CPU if settings.enable_hisparse else 1
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = settings.mem_fraction_static * total / colocated_ranks.on_gpu
        budget = min(share - torch.cuda.memory_reserved(device), 0.9 * free)
        if settings.enable_hisparse and settings.hisparse_host_tokens is None:
            # Every token is in the host pool, so a larger device pool could never be filled.
            budget = min(
                budget, _hisparse_host_memory(colocated_ranks)[1] / _MIN_DEFAULT_HOST_RATIO
            )
    if settings.max_total_tokens is None and settings.max_mamba_cache_size and cost(1) > budget:
        raise ConfigError(
            f"--max-mamba-cache-size {settings.max_mamba_cache_size} needs {cost(1) >> 20} MiB, "
            f"but pools get {max(int(budget), 0) >> 20} MiB unless --max-total-tokens is given"
        )
    flag, tokens = "--max-total-tokens", settings.max_total_tokens
    return _count(cost, settings.page_size, flag, tokens, free, budget)


def count_host_pages(
    group: KVCacheSpec, settings: EngineSettings, device_pages: int, colocated_ranks: ColocatedRanks
) -> int:
    """HiSparse's host pool. By default it is never smaller than the device pool."""
    free, budget = _hisparse_host_memory(colocated_ranks)
    flag, tokens = "--hisparse-host-tokens", settings.hisparse_host_tokens
    if tokens is None:
        affordable = min(int(budget) // group.page_bytes, _MAX_DEFAULT_PAGES)
        num_pages = max(min(affordable, _MAX_DEFAULT_HOST_RATIO * device_pages), device_pages)
        flag = "HiSparse's host pool is at least as large as --max-total-tokens, and"
        tokens = num_pages * group.page_size
    return _count(lambda n: n * group.page_bytes, group.page_size, flag, tokens, free, budget)


def _hisparse_host_memory(colocated_ranks: ColocatedRanks) -> tuple[int, float]:
    free, budget = _host_memory(colocated_ranks)
    return free, budget * (1 - _HOT_SHARE_ON_CPU)


def _host_memory(colocated_ranks: ColocatedRanks) -> tuple[int, float]:
    """What is free, and this rank's share for pools."""
    free = available_memory_bytes()
    return free, _HOST_MEMORY_FOR_POOLS * free / colocated_ranks.on_host


def _count(
    cost: Callable[[int], int], size: int, flag: str, tokens: int | None, free: int, budget: float
) -> int:
    """`cost` is the bytes that a number of pages come to, and `size` a page's tokens."""
    if tokens is None:
        if budget < cost(1):
            raise ConfigError("the weights leave no memory for a KV pool. Use a smaller model.")
        return bisect_right(range(1, _MAX_DEFAULT_PAGES + 1), budget, key=cost)
    num_pages = tokens // size
    if num_pages == 0:
        raise ConfigError(f"{flag} must be at least one page of {size}")
    if cost(num_pages) > free:
        raise ConfigError(
            f"{flag} {tokens} needs {cost(num_pages) >> 20} MiB in all pools, "
            f"but only {free >> 20} MiB is free"
        )
    return num_pages
