"""Decides how many pages a rank's KV pools get, from the flags and the free memory.

There is a pool for each *cache group*, a set of layers that share a page table. The first group's
pool is sized directly. The later, *auxiliary* groups (sliding window and recurrent state) are sized
in proportion to it. *HiSparse* adds a pool in host memory for all KV, beside the device pool.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import available_memory_bytes

_HOST_MEMORY_FOR_POOLS = 0.25  # The fraction of free memory that a machine's ranks take in all.
# With small pages, the bookkeeping for a larger pool would take more memory than the model.
_MAX_DEFAULT_PAGES = 1 << 18
# On a CPU, HiSparse's two pools come out of one budget. The device pool gets this fraction.
_DEVICE_SHARE_ON_CPU = 1 / 8
# Bounds on the size of HiSparse's host pool relative to its device pool, if no flag gives a size.
_MIN_DEFAULT_HOST_RATIO, _MAX_DEFAULT_HOST_RATIO = 2, 16
# By default an auxiliary group's pool has room for this many requests at their peak use.
_MIN_REQUESTS = 4
# By default the recurrent pool takes at most `_STATE_BYTES_PER_KV_BYTE` bytes for each byte of the
# first pool, and has at most one state for every `_TOKENS_PER_STATE` tokens of the first pool. The
# byte limit is generous because a real model's state is as large as the KV of thousands of tokens,
# and every request needs several states.
_STATE_BYTES_PER_KV_BYTE = 3
_TOKENS_PER_STATE = 64


@dataclass(frozen=True)
class PoolProportions:
    """Derives the size of every cache group's pool from the size of the first group's pool.

    The rule uses only the whole model and the flags, so every rank gets the same sizes.
    """

    groups: tuple[KVCacheSpec, ...]  # The whole model's groups, not one rank's part of them.
    settings: EngineSettings
    device: torch.device

    def pages_by_group(self, first_pages: int) -> dict[str, int]:
        first, *aux_groups = self.groups
        aux_pages = {group.name: self._aux_pages(group, first_pages) for group in aux_groups}
        return {first.name: first_pages} | aux_pages

    def _aux_pages(self, group: KVCacheSpec, first_pages: int) -> int:
        settings = self.settings
        peak = group.peak_pages(settings.chunk_size(self.device.type), settings.pp_size)
        minimum = _MIN_REQUESTS * peak
        if group.name == "window":
            return max(int(settings.swa_full_tokens_ratio * first_pages), min(first_pages, minimum))
        if (given := settings.max_mamba_cache_size) is None:
            affordable = _STATE_BYTES_PER_KV_BYTE * first_pages * self.groups[0].page_bytes
            useful = min(first_pages * group.page_size // _TOKENS_PER_STATE, first_pages)
            if settings.max_total_tokens is None:  # States must not take the KV's part of a budget.
                minimum = min(minimum, max(affordable // group.page_bytes, peak))
            return max(min(affordable // group.page_bytes, useful), minimum)
        if given < peak:
            raise ConfigError(
                f"--max-mamba-cache-size {given} is less than the {peak} states that one request "
                "may hold at once"
            )
        return given


def count_device_pages(
    proportions: PoolProportions,
    rank_groups: list[KVCacheSpec],
    colocated_ranks: ColocatedRanks,
    draft_page_bytes: int = 0,
) -> int:
    """Return the pages for the first group, such that all of this rank's pools fit in memory.

    `rank_groups` has the rank's part of each cache group. A draft model's pool has as many pages as
    the first group's, each of `draft_page_bytes`.
    """
    settings, device = proportions.settings, proportions.device

    def total_bytes(first_pages: int) -> int:
        pages = proportions.pages_by_group(first_pages)
        own_bytes = sum(pages[group.name] * group.page_bytes for group in rank_groups)
        return own_bytes + first_pages * draft_page_bytes

    if device.type == "cpu":
        free, budget = _host_memory(colocated_ranks)
        budget *= _DEVICE_SHARE_ON_CPU if settings.enable_hisparse else 1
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
    num_states = settings.max_mamba_cache_size
    if settings.max_total_tokens is None and num_states and total_bytes(1) > budget:
        raise ConfigError(
            f"--max-mamba-cache-size {num_states} needs {total_bytes(1) >> 20} MiB, "
            f"but pools get {max(int(budget), 0) >> 20} MiB unless --max-total-tokens is given"
        )
    flag, tokens = "--max-total-tokens", settings.max_total_tokens
    return _count_pages(total_bytes, settings.page_size, flag, tokens, free, budget)


def count_host_pages(
    group: KVCacheSpec, settings: EngineSettings, device_pages: int, colocated_ranks: ColocatedRanks
) -> int:
    """Return the pages for HiSparse's host pool, by default no fewer than `device_pages`."""
    free, budget = _hisparse_host_memory(colocated_ranks)
    flag, tokens = "--hisparse-host-tokens", settings.hisparse_host_tokens
    if tokens is None:
        affordable = min(int(budget) // group.page_bytes, _MAX_DEFAULT_PAGES)
        num_pages = max(min(affordable, _MAX_DEFAULT_HOST_RATIO * device_pages), device_pages)
        flag = "HiSparse's host pool is at least as large as --max-total-tokens, and"
        tokens = num_pages * group.page_size
    return _count_pages(lambda n: n * group.page_bytes, group.page_size, flag, tokens, free, budget)


def count_spare_pages(
    page_bytes: int, device: torch.device, colocated_ranks: ColocatedRanks
) -> int:
    """Return the pages that a pool may have if it is added after the rank's other pools."""
    if device.type == "cpu":
        budget = _host_memory(colocated_ranks)[1]
    else:
        torch.cuda.empty_cache()
        # The other half of the free memory is left for the activations of the steps.
        budget = torch.cuda.mem_get_info(device)[0] / 2 / colocated_ranks.on_gpu
    if budget < page_bytes:
        raise ConfigError("no memory is left for another KV pool. Lower --max-total-tokens.")
    return int(budget // page_bytes)


def _hisparse_host_memory(colocated_ranks: ColocatedRanks) -> tuple[int, float]:
    free, budget = _host_memory(colocated_ranks)
    return free, budget * (1 - _DEVICE_SHARE_ON_CPU)


def _host_memory(colocated_ranks: ColocatedRanks) -> tuple[int, float]:
    """Return the machine's free bytes, and the bytes that this rank may use for pools."""
    free = available_memory_bytes()
    return free, _HOST_MEMORY_FOR_POOLS * free / colocated_ranks.on_host


def _count_pages(
    total_bytes: Callable[[int], int],
    page_size: int,
    flag: str,
    tokens: int | None,
    free: int,
    budget: float,
) -> int:
    """Return the pages for `tokens`, or the most that fit in `budget` if `tokens` is None.

    `total_bytes` maps a number of pages to the bytes that the pools then take. `flag` starts the
    error message, and names the flag that `tokens` came from. `free` and `budget` are in bytes.
    """
    if tokens is None:
        if budget < total_bytes(1):
            raise ConfigError(
                f"the pools need at least {total_bytes(1) >> 20} MiB, but by default they get "
                f"{max(int(budget), 0) >> 20} MiB of the {free >> 20} MiB that the weights leave. "
                f"Size them with {flag}, or use a smaller model."
            )
        return bisect_right(range(1, _MAX_DEFAULT_PAGES + 1), budget, key=total_bytes)
    num_pages = tokens // page_size
    if num_pages == 0:
        raise ConfigError(f"{flag} must be at least one page of {page_size}")
    if total_bytes(num_pages) > free:
        raise ConfigError(
            f"{flag} {tokens} needs {total_bytes(num_pages) >> 20} MiB in all pools, "
            f"but only {free >> 20} MiB is free"
        )
    return num_pages
