"""Picks from a request's page table the pages that a handoff moves, for each cache group."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import KVCacheSpec, pages_for


class DestinationPages(NamedTuple):
    """The pages of one cache group that decode asks prefill to fill."""

    first_page: int  # Index within the prompt.
    pages: list[int]  # Page ids in decode's pool, from `first_page` on.


def source_pages(table: PageTable, groups: Sequence[KVCacheSpec]) -> dict[str, list[int]]:
    """A snapshot of the page table by group, which the cache's later changes do not affect."""
    return {group.name: list(_pages_of(table, group)) for group in groups}


def destination_pages(
    table: PageTable, groups: Sequence[KVCacheSpec], num_tokens: int
) -> dict[str, DestinationPages]:
    """The pages that decode needs to continue after `num_tokens`, and to cache that prefix.

    Pages that decode found in its own cache are left out. An auxiliary cache group (a sliding
    window or a recurrent state) needs only its last few pages.
    """
    destinations = {}
    for group in groups:
        first, stop = table.num_shared, pages_for(num_tokens, group.page_size)
        if group.lookback_pages is not None:
            first = max(first, num_tokens // group.page_size - group.lookback_pages)
        destinations[group.name] = DestinationPages(first, _pages_of(table, group)[first:stop])
    return destinations


def _pages_of(table: PageTable, group: KVCacheSpec) -> list[int]:
    return table.pages if group.lookback_pages is None else table.aux_groups[group.name]
