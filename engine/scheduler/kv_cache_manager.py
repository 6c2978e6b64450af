"""Whether a waiting request should start now: what it needs, and what the others soon will."""

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import pages_for
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.tiers import TokenPrefix
from kvrelay.engine.scheduler.request import Phase, Request

# A new request must leave each stream this much room to grow, or it would be retracted at once.
HEADROOM_TOKENS = 32


def reusable(request: Request) -> TokenPrefix:
    """The tokens whose KV may come from a cache."""
    stop = 0 if request.needs_prompt_logprobs else request.prefill_length
    return TokenPrefix(request.tokens[:stop], request.cache_salt)


def pages_needed(request: Request, page_size: int) -> int:
    num_tokens = len(request.tokens) if request.generation else request.prefill_length
    return pages_for(num_tokens, page_size)


def fits(cache: RadixCache, request: Request, table: PageTable, started: list[Request]) -> bool:
    """Whether every pool has room for it, beside what the started requests will soon take."""
    num_pages = pages_needed(request, cache.page_size)
    soon = [(r, _reach(r, cache.page_size)) for r in started]
    headroom = sum(max(pages - len(r.table.pages), 0) for r, pages in soon)
    return cache.can_grow(table, num_pages, headroom) and all(
        side.num_available - side.shortfall(table, num_pages, is_stream=False)
        >= sum(
            side.shortfall(r.table, pages, is_stream=r.phase is not Phase.PREFILLING)
            for r, pages in soon
        )
        for side in cache.aux_groups
    )


def will_cache(ahead: Request, request: Request, page_size: int) -> bool:
    """Whether the next page that `ahead` completes is one of `request`'s too."""
    stop = (ahead.table.num_shared + 1) * page_size
    return (
        stop <= min(ahead.prefill_length, request.prefill_length)
        and ahead.cache_salt == request.cache_salt
        and ahead.tokens[:stop] == request.tokens[:stop]
    )


def _reach(request: Request, page_size: int) -> int:
    num_tokens = len(request.tokens) - 1 + min(request.num_tokens_left, HEADROOM_TOKENS)
    return pages_for(num_tokens, page_size)
