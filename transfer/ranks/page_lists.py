"""What a handoff moves of a request's page table, group by group."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import KVCacheSpec, pages_for


class DestinationPages(NamedTuple):
    first_page: int  # Counted within the prompt.
    pages: list[int]  # Where that one and the rest are to land.


def source_pages(table: PageTable, groups: Sequence[KVCacheSpec]) -> dict[str, list[int]]:
    """Copies, which the cache's later changes do not reach."""
    return {group.name: list(_pages_of(table, group)) for group in groups}


def destination_pages(
    table: PageTable, groups: Sequence[KVCacheSpec], num_tokens: int
) -> dict[str, DestinationPages]:
    """What decode lacks to go on after `num_tokens`, and to cache their whole pages."""
    wanted = {}
    for group in groups:
        first, stop = table.num_shared, pages_for(num_tokens, group.page_size)
        if group.lookback_pages is not None:
            first = max(first, num_tokens // group.page_size - group.lookback_pages)
        wanted[group.name] = DestinationPages(first, _pages_of(table, group)[first:stop])
    return wanted


def _pages_of(table: PageTable, group: KVCacheSpec) -> list[int]:
    return table.pages if group.lookback_pages is None else table.aux_groups[group.name]
