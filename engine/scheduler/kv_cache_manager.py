"""The owner of each request's KV pages, in every pool of a worker.

A *stream* is a request that is decoding. *Headroom* is room that is kept for the next few tokens of
each running request. The *auxiliary* cache groups are the sliding-window and recurrent layers,
which have pools of their own. *HiSparse* keeps the prefix cache in host memory, and gives each
stream a *hot buffer* on the device for the KV that it attends to.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import pages_for
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.tiers import TieredCache, TokenPrefix
from kvrelay.engine.scheduler.policy.fair_share import WaitReason
from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.engine.scheduler.residency import Residency


class PrefixHit(NamedTuple):
    """What the prefix cache had of a request that has just been given its pages."""

    num_tokens: int
    fetched_tokens: Counter[str]  # Tokens that were fetched for the request, by lower tier.


class Shortage(Enum):
    """The kind of memory that a running request lacks for its next step."""

    PAGES = auto()  # Pages of the prefix cache's pools.
    HOT_BUFFER = auto()  # Device pages for HiSparse's hot buffer.


class KVCacheManager:
    """Allocates, caches and frees a request's pages. The scheduler decides when.

    A request's KV can be in three places, and this class keeps them consistent:

    - `cache`, the prefix cache, which owns the pages of `Request.table`;
    - `tiers`, the host memory and storage below the cache;
    - `residency`, the device pages that HiSparse adds when the cache is in host memory.

    A request's calls come in this order: `start_storage_lookup`, `fetch_prefix`, `allocate`, then
    `grow` and `cache_computed` as it runs, and finally `free`.
    """

    def __init__(
        self,
        cache: RadixCache,
        residency: Residency | None = None,
        tiers: TieredCache | None = None,
        synchronize: Callable[[], None] = lambda: None,
    ) -> None:
        """`synchronize` waits for the launched steps, which may still write to freed pages."""
        self.cache = cache
        self.residency = residency or Residency()
        self.tiers = tiers or TieredCache(cache)
        self.page_size = cache.page_size
        self._synchronize = synchronize
        self._fetching_for: Request | None = None  # The tiers fetch for one request at a time.
        # Requests whose page table may have changed since the model runner was last sent it.
        self._changed_tables: set[Request] = set()

    # Questions about a request that has not started.

    def num_missing_tokens(self, request: Request) -> int:
        """The tokens of the request's prefill that no tier is known to have."""
        return request.prefill_length - self.tiers.cached_length(_reusable_prefix(request))

    def num_pages_at_start(self, request: Request) -> int:
        """The pages that the request needs to start, counting those of a cached prefix."""
        return pages_for(request.num_tokens_at_start, self.page_size)

    def num_held_prefix_pages(self, request: Request) -> int:
        """The pages of the request's prefix that running requests hold, and so take no new room."""
        prefix = _reusable_prefix(request)
        return self.cache.num_held_pages(prefix.tokens, prefix.cache_salt)

    def is_fully_cached(self, request: Request) -> bool:
        """Whether the prefix cache has all of the request's prefill."""
        return _reusable_prefix(request).length_in(self.cache) == request.prefill_length

    def prefill_fits_device(self, request: Request) -> bool:
        """Whether the prefill fits in HiSparse's empty device pool. True without HiSparse."""
        return self.residency.prefill_fits_device(request)

    def device_has_room_for(self, requests: Iterable[Request]) -> bool:
        """Whether HiSparse's device pool has room now for `requests`. True without HiSparse."""
        return self.residency.device_has_room_for(requests)

    def will_cache_prefix_of(self, prefilling: Request, request: Request) -> bool:
        """Whether the next page that `prefilling` completes is also a page of `request`."""
        stop = (prefilling.table.num_shared + 1) * self.page_size
        return (
            stop <= min(prefilling.prefill_length, request.prefill_length)
            and prefilling.cache_salt == request.cache_salt
            and prefilling.tokens[:stop] == request.tokens[:stop]
        )

    # The lower tiers.

    def poll_tier_copies(self) -> None:
        """Applies the results of finished copies between tiers, and starts those that are due."""
        self.tiers.advance()

    def start_storage_lookup(self, request: Request) -> None:
        """Asks storage, in the background, how much of the request's prefix it has."""
        self.tiers.look_up(request, _reusable_prefix(request))

    def start_storage_recheck(self, request: Request) -> None:
        """Like `start_storage_lookup`, but only if `num_missing_tokens` relies on stored pages.

        `num_missing_tokens` is up to date once `is_storage_lookup_pending` is False.
        """
        prefix, tiers = _reusable_prefix(request), self.tiers
        if prefix.length_in(tiers.stored) > max(map(prefix.length_in, (self.cache, tiers.host))):
            tiers.look_up(request, prefix)

    def is_storage_lookup_pending(self, request: Request) -> bool:
        return self.tiers.is_looking_up(request)

    def reset_fetch_turn(self) -> None:
        """Lets the next request that calls `fetch_prefix` be the one that the tiers fetch for."""
        self._fetching_for = None

    def fetch_prefix(self, request: Request, running: Sequence[Request]) -> WaitReason | None:
        """Brings the request's prefix up from the lower tiers, once the whole request would fit.

        Call it at each step. It returns why the request must wait, or None when nothing is left to
        fetch.
        """
        if request.remote_prefill or not self.tiers.lower:
            return None
        prefix, tiers = _reusable_prefix(request), self.tiers
        table = self.cache.acquire(prefix.tokens, prefix.cache_salt)
        has_room = self._fits(request, table, running)
        self.cache.release(table)
        if not has_room:
            return WaitReason.NO_PAGES
        if tiers.is_looking_up(request):
            return WaitReason.NOT_YET
        if self._fetching_for in (None, request):
            self._fetching_for = request
            is_done = tiers.fetch(request, prefix)
        else:
            is_done = tiers.cached_length(prefix) == prefix.length_in(self.cache)
        return None if is_done else WaitReason.NOT_YET

    def pages_return_soon(self) -> bool:
        """Whether a copy between tiers has locked pages, which it unlocks when it ends."""
        return self.tiers.holds_pages()

    # A running request's pages.

    def allocate(self, request: Request, running: Sequence[Request]) -> PrefixHit | None:
        """Locks the request's cached prefix, and allocates pages for the rest of its tokens.

        Returns None, and takes nothing, if some pool lacks the room.
        """
        cache = self.cache
        table = cache.acquire(_reusable_prefix(request).tokens, request.cache_salt)
        num_cached = table.num_shared * self.page_size
        prefills_here = not request.remote_prefill and num_cached < request.prefill_length
        if not (
            self._fits(request, table, running)
            and self.residency.reserve(request, prefills_here=prefills_here)
            and cache.grow(table, self.num_pages_at_start(request))
            and (
                not request.remote_prefill
                or cache.allocate_aux_for_receive(table, request.prefill_length)
            )
        ):
            self.residency.release(request)
            cache.release(table)
            return None
        request.table = table
        if request.remote_prefill:
            # A launched step may still write to these pages for their last owner. It must not
            # overwrite the KV that the prefill worker sends.
            self._synchronize()
        fetched: Counter[str] = Counter()
        if request is self._fetching_for:
            fetched, self._fetching_for = self.tiers.pop_fetched_tokens(), None
        return PrefixHit(num_cached, fetched)

    def max_chunk_stop(self, request: Request, stop: int) -> int:
        """How far towards token `stop` the request's next chunk of prefill may go."""
        return self.cache.max_step_end(request.table, request.num_launched, stop)

    def streams_to_grow(self, streams: list[Request]) -> list[Request]:
        """The streams that need `grow` before their next token. The rest have room for it."""
        if (
            self.residency.cache_is_on_host
        ):  # Under HiSparse, a hot buffer may need to grow at any token.
            return streams
        page_size = self.page_size
        return [request for request in streams if not request.num_launched % page_size]

    def grow(self, request: Request, stop: int) -> Shortage | None:
        """Makes room for a step that computes the request up to token `stop`, evicting if need be.

        Returns None on success, and otherwise the kind of memory that is lacking.
        """
        cache, table, start = self.cache, request.table, request.num_launched
        num_pages = pages_for(stop, self.page_size)
        if num_pages > pages_for(start, self.page_size):
            self._changed_tables.add(request)
        if num_pages > len(table.pages) and not cache.grow(table, num_pages):
            return Shortage.PAGES
        if cache.aux_groups and not cache.allocate_aux_for_step(table, start, stop):
            return Shortage.PAGES
        if request.phase is not Phase.PREFILLING and not self.residency.grow(request):
            return Shortage.HOT_BUFFER
        return None

    def grow_for_draft(self, request: Request, num_tokens: int) -> int:
        """Makes room for up to `num_tokens` after the launched ones, and returns for how many."""
        if not self.grow(request, request.num_launched + num_tokens):
            return num_tokens
        self.free_draft_pages(request)
        return min(num_tokens, -request.num_launched % self.page_size)

    def free_draft_pages(self, request: Request) -> None:
        """Takes back the pages after the launched tokens, so that no draft holds one for long."""
        self.cache.shrink(request.table, pages_for(request.num_launched, self.page_size))

    def cache_computed(self, request: Request) -> None:
        """Inserts the request's newly completed pages into the prefix cache.

        KV that was decoded under HiSparse's lossy sparse attention is inexact. It stays out of the
        cache, as `prefill_length` ends before it.
        """
        table, num_exact = request.table, min(request.num_computed, request.prefill_length)
        if num_exact // self.page_size > (before := table.num_shared):
            # A page that the cache already has replaces the request's own copy in its table.
            self.cache.insert(table, request.tokens[:num_exact])
            self._changed_tables.add(request)
            # A *resume point* is a prefix length, in pages, from which later requests are likely to
            # continue. Offload each one that has just been cached.
            for point in {at for at in table.resume_points if before < at <= table.num_shared}:
                self._offload(request, point)

    def pop_changed_tables(self, requests: Iterable[Request]) -> set[Request]:
        """Returns those of `requests` whose page table has changed, and marks them unchanged."""
        changed = self._changed_tables.intersection(requests)
        self._changed_tables -= changed
        return changed

    def num_pages_of(self, request: Request) -> int:
        """The pages that the request holds, over all pools."""
        return request.table.num_held + self.residency.num_pages_of(request)

    def quarantine(self, request: Request) -> list[int]:
        """Takes the request's own pages out of use, because a failed transfer may write to them.

        Returns the pages, which nothing reuses until they are passed to `end_quarantine`.
        """
        return self.cache.quarantine(request.table)

    def end_quarantine(self, pages: list[int]) -> None:
        self.cache.end_quarantine(pages)

    def free(self, request: Request) -> None:
        """Takes back all the request's pages. Those with exact KV stay in the prefix cache."""
        self.cache_computed(request)
        self._offload(request, request.table.num_shared)
        self.cache.release(request.table)
        self.residency.release(request)
        self._changed_tables.discard(request)

    def _offload(self, request: Request, num_pages: int) -> None:
        """Queues the request's first pages to be copied to the lower tiers."""
        tokens = request.tokens[: num_pages * self.page_size]
        self.tiers.offload(TokenPrefix(tokens, request.cache_salt))

    def _fits(self, request: Request, table: PageTable, running: Sequence[Request]) -> bool:
        """Whether every pool has room for `request`, beside the headroom of the running requests.

        `table` holds the request's cached prefix.
        """
        num_pages = self.num_pages_at_start(request)
        # The - 1 is a request's newest token, which has no KV yet.
        needed_soon = [
            (other, pages_for(other.num_tokens_with_headroom - 1, self.page_size))
            for other in running
        ]
        headroom = sum(max(pages - len(other.table.pages), 0) for other, pages in needed_soon)
        return self.cache.can_grow(table, num_pages, headroom) and all(
            group.num_available - group.shortfall(table, num_pages, is_stream=False)
            >= sum(
                group.shortfall(other.table, pages, is_stream=other.phase is not Phase.PREFILLING)
                for other, pages in needed_soon
            )
            for group in self.cache.aux_groups
        )


def _reusable_prefix(request: Request) -> TokenPrefix:
    """The tokens whose KV may come from a cache. Prompt logprobs need every token computed."""
    stop = 0 if request.needs_prompt_logprobs else request.prefill_length
    return TokenPrefix(request.tokens[:stop], request.cache_salt)
