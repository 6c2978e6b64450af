"""The cache tiers below the device, host memory and storage, and the copying between them.

Each tier has a `RadixCache` of its own. An operation that takes several moves is written as a
*flow*: a generator that yields a `TierMove`, and is resumed with which of the move's items
succeeded. Flows run between model steps, on the scheduler's thread. A flow keeps a move's pages
locked until the move has ended on every rank.

To *stash* pages is to copy them to a buffer, from which they are written to storage, so that no
page stays locked while storage is slow. *Auxiliary* cache groups (sliding-window KV and recurrent
states) keep only the pages just before a *resume point*, a page boundary at which a cache hit may
end.
"""

import time
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, takewhile

from kvrelay.cache.aux_groups import deepest_resume_point
from kvrelay.cache.base import PageTable
from kvrelay.cache.events import BlockStored
from kvrelay.cache.hashing import page_digests, root_digest
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.tier_moves import MoveExecutor, MoveItem, MoveKind, TierMove

Flow = Generator[TierMove, list[bool], None]

LOOKUP_S = 2.0  # How long a request waits to hear what storage has.
_MAX_QUEUED_WRITES = 256  # Beyond this many queued prefixes, the oldest are dropped unwritten.
_MAX_RUNNING_WRITES = 16  # For each tier.
_LOCKS_DEVICE_PAGES = (MoveKind.SAVE, MoveKind.LOAD, MoveKind.READ, MoveKind.STASH)


@dataclass(frozen=True)
class TokenPrefix:
    """A run of tokens from the start of a request, with the request's cache salt."""

    tokens: Sequence[int]
    cache_salt: str | None

    def first(self, num_tokens: int) -> "TokenPrefix":
        return TokenPrefix(self.tokens[:num_tokens], self.cache_salt)

    def length_in(self, tier: RadixCache | None) -> int:
        """How many of the tokens a tier has cached. 0 if there is no such tier."""
        return tier.cached_length(self.tokens, self.cache_salt) if tier else 0

    def digests(self, page_size: int) -> list[bytes]:
        """The digests of the prefix's whole pages."""
        whole = self.tokens[: len(self.tokens) // page_size * page_size]
        return page_digests(whole, page_size, root_digest(self.cache_salt))


@dataclass
class _WriteQueue:
    """The prefixes that wait to be written to one tier, and the flows that are writing."""

    queued: deque[TokenPrefix] = field(default_factory=lambda: deque(maxlen=_MAX_QUEUED_WRITES))
    running: set[Flow] = field(default_factory=set)

    @property
    def can_start(self) -> bool:
        return bool(self.queued) and len(self.running) < _MAX_RUNNING_WRITES


class TieredCache:
    """Decides which prefixes move between the device, the host tier and storage.

    The scheduler calls it, and a `MoveExecutor` copies the bytes. With neither `host` nor `stored`,
    nothing ever moves. An `owner` is any key for the request on whose behalf a call is made.
    """

    def __init__(
        self,
        device: RadixCache,
        movers: MoveExecutor | None = None,
        host: RadixCache | None = None,
        stored: RadixCache | None = None,
        page_bytes: Mapping[str, int] = {},
        stash_bytes: int = 256 << 20,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`stored` holds no KV: it is an index of what storage had when this worker last looked.

        `page_bytes` has the bytes of one page for each cache group. About `stash_bytes` of pages
        may wait in buffers to be written to storage.
        """
        self.device, self.host, self.stored = device, host, stored
        self.written_tokens: Counter[str] = Counter()  # By tier.
        self._movers = movers
        self._page_bytes, self._free_stash_bytes = page_bytes, stash_bytes
        self._clock = clock
        self._ids = count()
        self._moving: dict[int, tuple[Flow, MoveKind]] = {}  # Running moves, by number.
        self._host_writes, self._storage_writes = _WriteQueue(), _WriteQueue()
        # Running lookups by owner, oldest first, each with its deadline.
        self._lookups: dict[Hashable, tuple[Flow, float]] = {}
        self._fetching: Flow | None = None  # Only one fetch runs at a time.
        self._fetch_owner: Hashable = None
        self._fetched_tokens: Counter[str] = Counter()  # By tier, for the current fetch.

    @property
    def lower(self) -> list[RadixCache]:
        """The tiers below the device that this worker has."""
        return [tier for tier in (self.host, self.stored) if tier]

    @property
    def num_pending_writes(self) -> int:
        return sum(
            len(w.queued) + len(w.running) for w in (self._host_writes, self._storage_writes)
        )

    @property
    def has_writes_to_start(self) -> bool:
        return self._host_writes.can_start or (
            self._storage_writes.can_start and self._free_stash_bytes > 0
        )

    @property
    def is_moving(self) -> bool:
        """Whether a move is running. The worker's loop must then wake to check lookup deadlines."""
        return bool(self._moving)

    def holds_pages(self) -> bool:
        """Whether a running move has locked device pages, which will be released when it ends."""
        return any(kind in _LOCKS_DEVICE_PAGES for _, kind in self._moving.values())

    def cached_length(self, prefix: TokenPrefix) -> int:
        """The most tokens of the prefix that any one tier has."""
        return max(map(prefix.length_in, [self.device, *self.lower]))

    def contents(self) -> list[BlockStored]:
        return [event for tier in (self.device, *self.lower) for event in tier.contents()]

    def flush(self) -> None:
        """Empty the device and the host tier. Storage is shared, so it keeps its pages."""
        if self.host:
            self.host.evict_all()
        if any(tier.root.children for tier in self.lower):
            self.device.evict_all()
        else:
            self.device.flush()

    def offload(self, prefix: TokenPrefix) -> None:
        """Queue the prefix for the lower tiers. Each write copies what is cached when it starts."""
        for tier, writes in ((self.host, self._host_writes), (self.stored, self._storage_writes)):
            if tier and prefix.tokens:
                writes.queued.append(prefix)

    def look_up(self, owner: Hashable, prefix: TokenPrefix) -> None:
        """Start asking storage how much of the prefix it has. This locks no device page.

        Does nothing while an earlier lookup is overdue, since storage is then too slow to wait for.
        """
        if not self.stored or (self._lookups and not self.is_looking_up(next(iter(self._lookups)))):
            return
        if len(prefix.tokens) - prefix.length_in(self.device) >= self._page_size:
            flow = self._look_up(self.stored, prefix)
            self._lookups[owner] = flow, self._clock() + LOOKUP_S
            self._resume(flow)

    def is_looking_up(self, owner: Hashable) -> bool:
        """Whether the owner's lookup is still running, and within its deadline."""
        return owner in self._lookups and self._clock() < self._lookups[owner][1]

    def fetch(self, owner: Hashable, prefix: TokenPrefix) -> bool:
        """Start copying to the device what the lower tiers have of the prefix.

        Returns True once the owner's fetch has ended. Until then, call this again after `advance`.
        """
        if self.is_looking_up(owner) or self._fetching:
            return False
        if owner != self._fetch_owner:
            self._fetch_owner, self._fetched_tokens = owner, Counter()
            self._fetching = self._fetch(prefix)
            self._resume(self._fetching)
        return not self._fetching

    def pop_fetched_tokens(self) -> Counter[str]:
        """The tokens that the last fetch brought from each tier. Its owner may then fetch again."""
        fetched, self._fetched_tokens, self._fetch_owner = self._fetched_tokens, Counter(), None
        return fetched

    def advance(self) -> None:
        """Resume the flows whose moves have ended, and start the queued writes that fit."""
        for number, succeeded in self._movers.pop_finished() if self._movers else ():
            self._resume(self._moving.pop(number)[0], succeeded)
        host_writes, storage_writes = self._host_writes, self._storage_writes
        while self.host and host_writes.can_start:
            host_writes.running.add(
                flow := self._write_to_host(self.host, host_writes.queued.popleft())
            )
            self._resume(flow)
        while self.stored and storage_writes.can_start and self._free_stash_bytes > 0:
            storage_writes.running.add(
                flow := self._write_to_storage(self.stored, storage_writes.queued.popleft())
            )
            self._resume(flow)

    @property
    def _page_size(self) -> int:
        return self.device.page_size

    def _resume(self, flow: Flow, succeeded: list[bool] | None = None) -> None:
        """Run a flow until it ends or yields its next move, and start that move."""
        try:
            move = next(flow) if succeeded is None else flow.send(succeeded)
        except StopIteration:
            self._host_writes.running.discard(flow)
            self._storage_writes.running.discard(flow)
            self._lookups = {
                key: each for key, each in self._lookups.items() if each[0] is not flow
            }
            self._fetching = None if flow is self._fetching else self._fetching
            return
        assert self._movers
        number = next(self._ids)
        self._moving[number] = flow, move.kind
        self._movers.start(number, move)

    def _fetch(self, prefix: TokenPrefix) -> Flow:
        if self.host:
            copied, _ = yield from _copy(MoveKind.LOAD, self.host, self.device, prefix)
            self._fetched_tokens["host"] += copied
        # With auxiliary groups, a read that fails part way caches nothing. The second round reads
        # up to the last resume point before the failed page.
        for _ in range(2 if self.stored else 0):
            assert self.stored
            copied, failed_page = yield from _copy(MoveKind.READ, self.stored, self.device, prefix)
            self._fetched_tokens["storage"] += copied
            if failed_page is None:
                break
            self.stored.forget(prefix.tokens, prefix.cache_salt, failed_page)

    def _write_to_host(self, host: RadixCache, prefix: TokenPrefix) -> Flow:
        copied, _ = yield from _copy(
            MoveKind.SAVE, self.device, host, prefix.first(host.max_tokens)
        )
        self.written_tokens["host"] += copied

    def _look_up(
        self, stored: RadixCache, prefix: TokenPrefix, *, just_written: bool = False
    ) -> Flow:
        """Probe storage for each page of the prefix, and make the index `stored` agree."""
        digests, groups = prefix.digests(self._page_size), list(stored.counts_by_group())
        found = yield TierMove(
            MoveKind.PROBE, [MoveItem(g, digest) for g in groups for digest in digests]
        )
        length = len(digests)
        present = {g: found[i * length : (i + 1) * length] for i, g in enumerate(groups)}
        matched = len([*takewhile(bool, present[stored.group])]) if stored.group else length
        depth = deepest_resume_point(
            matched, [(aux.lookback_pages, present[aux.name]) for aux in stored.aux_groups]
        )
        if prefix.length_in(stored) > depth * self._page_size:
            stored.forget(prefix.tokens, prefix.cache_salt, depth)
        tokens = prefix.tokens[: depth * self._page_size]
        table = stored.acquire(tokens, prefix.cache_salt)
        if just_written:  # Counted here, so that overlapping writes of one prefix count once.
            self.written_tokens["storage"] += len(tokens) - table.num_shared * self._page_size
        if stored.grow(table, depth) and stored.allocate_aux_for_receive(table, len(tokens)):
            stored.insert(table, tokens)
        stored.release(table)

    def _write_to_storage(self, stored: RadixCache, prefix: TokenPrefix) -> Flow:
        """Write the pages that storage lacks, one stash at a time."""
        source = self._best_source(prefix)
        prefix = prefix.first(prefix.length_in(source))
        known, digests, done = prefix.length_in(stored), prefix.digests(self._page_size), 0
        needed = _pages_to_copy(source, known // self._page_size, len(digests))
        while done < len(needed):
            source = self._best_source(prefix)
            if prefix.length_in(source) < len(prefix.tokens):
                return
            table, stash_id = source.acquire(prefix.tokens, prefix.cache_salt), next(self._ids)
            sizes = list(accumulate(self._page_bytes[group] for group, _ in needed[done:]))
            part = needed[done : done + max(bisect_right(sizes, self._free_stash_bytes), 1)]
            items = [MoveItem(g, digests[i], _page_id(table, g, i)) for g, i in part]
            self._free_stash_bytes -= sizes[len(items) - 1]
            yield TierMove(
                MoveKind.STASH if source is self.device else MoveKind.STASH_HOST, items, stash_id
            )
            source.release(table)
            succeeded = yield TierMove(MoveKind.WRITE, items, stash_id)
            self._free_stash_bytes += sizes[len(items) - 1]
            if not all(succeeded):
                return
            done += len(items)
        # The lookup updates the index `stored`. Its probe also gives the store an eviction hint:
        # that the whole prefix is in use, and in which order the pages come.
        yield from self._look_up(stored, prefix, just_written=True)
        if prefix.length_in(stored) < known:
            # Storage has lost pages that this write skipped because the index listed them. Write
            # again.
            self._storage_writes.queued.append(prefix)

    def _best_source(self, prefix: TokenPrefix) -> RadixCache:
        """The device or the host tier, whichever has more of the prefix."""
        return max([self.device, *filter(None, [self.host])], key=prefix.length_in)


def _copy(
    kind: MoveKind, source: RadixCache, target: RadixCache, prefix: TokenPrefix
) -> Generator[TierMove, list[bool], tuple[int, int | None]]:
    """Copy what `target` lacks of the prefix from `source`, and cache it there.

    Returns how many tokens `target` has gained, and the index of the first page that failed, if
    any.
    """
    size, source_table = source.page_size, source.acquire(prefix.tokens, prefix.cache_salt)
    stop, prefix = source_table.num_shared, prefix.first(source_table.num_shared * size)
    table = target.acquire(prefix.tokens, prefix.cache_salt)
    first, failed_page = table.num_shared, None
    if (
        first < stop
        and target.grow(table, stop)
        and target.allocate_aux_for_receive(table, stop * size)
    ):
        digests = prefix.digests(size) if kind is MoveKind.READ else [b""] * stop
        needed = _pages_to_copy(target, first, stop)
        items = [
            MoveItem(g, digests[i], _page_id(source_table, g, i), _page_id(table, g, i))
            for g, i in needed
        ]
        succeeded = yield TierMove(kind, items)
        failed_page = min(
            (i for (_, i), ok in zip(needed, succeeded, strict=True) if not ok), default=None
        )
        if failed_page is None or not target.aux_groups:
            target.insert(
                table, prefix.tokens[: stop * size if failed_page is None else failed_page * size]
            )
    gained = (table.num_shared - first) * size
    source.release(source_table)
    target.release(table)
    return gained, failed_page


def _pages_to_copy(tier: RadixCache, first: int, stop: int) -> list[tuple[str, int]]:
    """The (group, page index) pairs that extend a cache hit of `first` pages to `stop` pages."""
    spans: list[tuple[str, Iterable[int]]] = (
        [(tier.group, range(first, stop))] if tier.group else []
    )
    spans += [
        (aux.name, range(max(stop - aux.lookback_pages, first), stop)) for aux in tier.aux_groups
    ]
    return [(group, index) for group, indices in spans for index in indices]


def _page_id(table: PageTable, group: str, index: int) -> int:
    return table.aux_groups.get(group, table.pages)[index]
