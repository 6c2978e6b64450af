"""The tiers below the device, each a tree like the device's own, and the pages' ways between them.

A *flow* is a generator that yields moves, and is sent which of their items worked. It runs between
steps, and keeps the pages of a move locked until that has ended on every rank.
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
_MAX_QUEUED_WRITES = 256  # Past this, the oldest are not written.
_MAX_WRITES = 16  # At once, to each tier.
_LOCKING = (MoveKind.SAVE, MoveKind.LOAD, MoveKind.READ, MoveKind.STASH)


@dataclass(frozen=True)
class TokenPrefix:
    tokens: Sequence[int]
    cache_salt: str | None

    def first(self, num_tokens: int) -> "TokenPrefix":
        return TokenPrefix(self.tokens[:num_tokens], self.cache_salt)

    def length_in(self, tier: RadixCache | None) -> int:
        return tier.cached_length(self.tokens, self.cache_salt) if tier else 0

    def digests(self, page_size: int) -> list[bytes]:
        whole = self.tokens[: len(self.tokens) // page_size * page_size]
        return page_digests(whole, page_size, root_digest(self.cache_salt))


@dataclass
class _Writes:
    queued: deque[TokenPrefix] = field(default_factory=lambda: deque(maxlen=_MAX_QUEUED_WRITES))
    running: set[Flow] = field(default_factory=set)

    @property
    def can_start(self) -> bool:
        return bool(self.queued) and len(self.running) < _MAX_WRITES


class TieredCache:
    """With neither `host` nor `stored`, it does nothing."""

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
        """`stored` lists what storage had when this worker last looked.

        About `stash_bytes` may wait in buffers to be written there. `page_bytes` is by group.
        """
        self.device, self.host, self.stored = device, host, stored
        self.written_tokens: Counter[str] = Counter()
        self._movers = movers
        self._page_bytes, self._stash_room = page_bytes, stash_bytes
        self._clock = clock
        self._numbers = count()
        self._moving: dict[int, tuple[Flow, MoveKind]] = {}
        self._saves, self._stores = _Writes(), _Writes()
        self._lookups: dict[Hashable, tuple[Flow, float]] = {}  # Oldest first, with deadlines.
        self._fetching: Flow | None = None
        self._fetched_for: Hashable = None
        self._fetched_tokens: Counter[str] = Counter()

    @property
    def lower(self) -> list[RadixCache]:
        return [tier for tier in (self.host, self.stored) if tier]

    @property
    def num_pending_writes(self) -> int:
        return sum(len(w.queued) + len(w.running) for w in (self._saves, self._stores))

    @property
    def has_writes_to_start(self) -> bool:
        return self._saves.can_start or (self._stores.can_start and self._stash_room > 0)

    @property
    def is_moving(self) -> bool:
        """Then there may be a deadline to keep."""
        return bool(self._moving)

    def holds_pages(self) -> bool:
        """Whether pages of the device are about to come back."""
        return any(way in _LOCKING for _, way in self._moving.values())

    def cached_length(self, prefix: TokenPrefix) -> int:
        return max(map(prefix.length_in, [self.device, *self.lower]))

    def contents(self) -> list[BlockStored]:
        return [event for tier in (self.device, *self.lower) for event in tier.contents()]

    def flush(self) -> None:
        """Storage is shared, so it keeps what it has."""
        if self.host:
            self.host.evict_all()
        if any(tier.root.children for tier in self.lower):
            self.device.evict_all()
        else:
            self.device.flush()

    def offload(self, prefix: TokenPrefix) -> None:
        """Soon, as far as the device has it by then."""
        for tier, writes in ((self.host, self._saves), (self.stored, self._stores)):
            if tier and prefix.tokens:
                writes.queued.append(prefix)

    def look_up(self, owner: Hashable, prefix: TokenPrefix) -> None:
        """Asks storage what it has, unless it is late with an answer. That takes no page."""
        if not self.stored or (self._lookups and not self.is_looking_up(next(iter(self._lookups)))):
            return
        if len(prefix.tokens) - prefix.length_in(self.device) >= self._page_size:
            flow = self._look_up(self.stored, prefix)
            self._lookups[owner] = flow, self._clock() + LOOKUP_S
            self._resume(flow)

    def is_looking_up(self, owner: Hashable) -> bool:
        return owner in self._lookups and self._clock() < self._lookups[owner][1]

    def fetch(self, owner: Hashable, prefix: TokenPrefix) -> bool:
        """Brings to the device what the tiers have of it. Call it until it says True."""
        if self.is_looking_up(owner) or self._fetching:
            return False
        if owner != self._fetched_for:
            self._fetched_for, self._fetched_tokens = owner, Counter()
            self._fetching = self._fetch(prefix)
            self._resume(self._fetching)
        return not self._fetching

    def pop_fetched_tokens(self) -> Counter[str]:
        """By tier, of the last fetch. Its owner may then fetch again."""
        fetched, self._fetched_tokens, self._fetched_for = self._fetched_tokens, Counter(), None
        return fetched

    def advance(self) -> None:
        """Goes on from the moves that have ended, and starts the writes that are due."""
        for number, worked in self._movers.pop_finished() if self._movers else ():
            self._resume(self._moving.pop(number)[0], worked)
        saves, stores = self._saves, self._stores
        while self.host and saves.can_start:
            saves.running.add(flow := self._save(self.host, saves.queued.popleft()))
            self._resume(flow)
        while self.stored and stores.can_start and self._stash_room > 0:
            stores.running.add(flow := self._store(self.stored, stores.queued.popleft()))
            self._resume(flow)

    @property
    def _page_size(self) -> int:
        return self.device.page_size

    def _resume(self, flow: Flow, worked: list[bool] | None = None) -> None:
        try:
            move = next(flow) if worked is None else flow.send(worked)
        except StopIteration:
            self._saves.running.discard(flow)
            self._stores.running.discard(flow)
            self._lookups = {
                key: each for key, each in self._lookups.items() if each[0] is not flow
            }
            self._fetching = None if flow is self._fetching else self._fetching
            return
        assert self._movers
        number = next(self._numbers)
        self._moving[number] = flow, move.way
        self._movers.start(number, move)

    def _fetch(self, prefix: TokenPrefix) -> Flow:
        if self.host:
            copied, _ = yield from _copy(MoveKind.LOAD, self.host, self.device, prefix)
            self._fetched_tokens["host"] += copied
        for _ in range(2 if self.stored else 0):  # Again, for the side pages before a failure.
            assert self.stored
            copied, failed = yield from _copy(MoveKind.READ, self.stored, self.device, prefix)
            self._fetched_tokens["storage"] += copied
            if failed is None:
                break
            self.stored.forget(prefix.tokens, prefix.cache_salt, failed)

    def _save(self, host: RadixCache, prefix: TokenPrefix) -> Flow:
        copied, _ = yield from _copy(
            MoveKind.SAVE, self.device, host, prefix.first(host.max_tokens)
        )
        self.written_tokens["host"] += copied

    def _look_up(
        self, stored: RadixCache, prefix: TokenPrefix, *, just_written: bool = False
    ) -> Flow:
        digests, groups = prefix.digests(self._page_size), list(stored.counts_by_group())
        found = yield TierMove(
            MoveKind.PROBE, [MoveItem(g, digest) for g in groups for digest in digests]
        )
        of = {g: found[i * len(digests) : (i + 1) * len(digests)] for i, g in enumerate(groups)}
        matched = len([*takewhile(bool, of[stored.group])]) if stored.group else len(digests)
        depth = deepest_resume_point(
            matched, [(side.lookback_pages, of[side.name]) for side in stored.aux_groups]
        )
        if prefix.length_in(stored) > depth * self._page_size:
            stored.forget(prefix.tokens, prefix.cache_salt, depth)
        tokens = prefix.tokens[: depth * self._page_size]
        table = stored.acquire(tokens, prefix.cache_salt)
        if just_written:  # Two writes of one prefix may overlap, and it counts once.
            self.written_tokens["storage"] += len(tokens) - table.num_shared * self._page_size
        if stored.grow(table, depth) and stored.allocate_aux_for_receive(table, len(tokens)):
            stored.insert(table, tokens)
        stored.release(table)

    def _store(self, stored: RadixCache, prefix: TokenPrefix) -> Flow:
        """A stash at a time, from whichever tier still has the pages."""
        source = max([self.device, *filter(None, [self.host])], key=prefix.length_in)
        prefix = prefix.first(prefix.length_in(source))
        known, digests, done = prefix.length_in(stored), prefix.digests(self._page_size), 0
        places = _places(source, known // self._page_size, len(digests))
        while done < len(places):
            source = max([self.device, *filter(None, [self.host])], key=prefix.length_in)
            if prefix.length_in(source) < len(prefix.tokens):
                return
            table, batch = source.acquire(prefix.tokens, prefix.cache_salt), next(self._numbers)
            sizes = list(accumulate(self._page_bytes[group] for group, _ in places[done:]))
            part = places[done : done + max(bisect_right(sizes, self._stash_room), 1)]
            items = [MoveItem(g, digests[i], _page(table, g, i)) for g, i in part]
            self._stash_room -= sizes[len(items) - 1]
            yield TierMove(
                MoveKind.STASH if source is self.device else MoveKind.STASH_HOST, items, batch
            )
            source.release(table)
            worked = yield TierMove(MoveKind.WRITE, items, batch)
            self._stash_room += sizes[len(items) - 1]
            if not all(worked):
                return
            done += len(items)
        # This also tells the store that the whole prefix is in use, and which pages come first.
        yield from self._look_up(stored, prefix, just_written=True)
        if prefix.length_in(stored) < known:
            self._stores.queued.append(prefix)  # It had lost what was taken to be there.


def _copy(
    way: MoveKind, source: RadixCache, target: RadixCache, prefix: TokenPrefix
) -> Generator[TierMove, list[bool], tuple[int, int | None]]:
    """Returns the tokens that `target` has gained, and the first page that failed, if one did."""
    size, held = source.page_size, source.acquire(prefix.tokens, prefix.cache_salt)
    stop, prefix = held.num_shared, prefix.first(held.num_shared * size)
    table = target.acquire(prefix.tokens, prefix.cache_salt)
    first, failed = table.num_shared, None
    if (
        first < stop
        and target.grow(table, stop)
        and target.allocate_aux_for_receive(table, stop * size)
    ):
        digests = prefix.digests(size) if way is MoveKind.READ else [b""] * stop
        places = _places(target, first, stop)
        items = [MoveItem(g, digests[i], _page(held, g, i), _page(table, g, i)) for g, i in places]
        worked = yield TierMove(way, items)
        failed = min((i for (_, i), ok in zip(places, worked, strict=True) if not ok), default=None)
        if failed is None or not target.aux_groups:
            target.insert(table, prefix.tokens[: stop * size if failed is None else failed * size])
    gained = (table.num_shared - first) * size
    source.release(held)
    target.release(table)
    return gained, failed


def _places(tier: RadixCache, first: int, stop: int) -> list[tuple[str, int]]:
    """Each group and page that it takes to resume at `stop`, beyond what resumes at `first`."""
    spans: list[tuple[str, Iterable[int]]] = (
        [(tier.group, range(first, stop))] if tier.group else []
    )
    spans += [
        (side.name, range(max(stop - side.lookback_pages, first), stop)) for side in tier.aux_groups
    ]
    return [(group, index) for group, indices in spans for index in indices]


def _page(table: PageTable, group: str, index: int) -> int:
    return table.aux_groups.get(group, table.pages)[index]
