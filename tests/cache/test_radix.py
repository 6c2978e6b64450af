import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import PageCounts
from kvrelay.cache.events import AllBlocksCleared, BlockRemoved, KVCacheEventRecorder
from kvrelay.cache.hashing import block_hash
from kvrelay.cache.radix import RadixCache

PAGE = 2


def make_cache(num_pages):
    return RadixCache(PageAllocator(num_pages), PAGE, KVCacheEventRecorder(True, PAGE))


def put(cache, tokens, salt=None):
    table = cache.acquire(tokens, salt)
    assert cache.grow(table, len(tokens) // PAGE)
    cache.insert(table, tokens)
    cache.release(table)


def test_eviction_takes_the_tail_of_the_least_recently_used():
    cache = make_cache(6)
    old, recent = [1, 1, 2, 2, 3, 3], [4, 4, 5, 5, 6, 6]
    for tokens in (recent, old, recent, [7, 7]):
        put(cache, tokens)
    assert [cache.cached_length(tokens, None) for tokens in (old, recent)] == [4, 6]


def test_salts_share_no_page():
    cache = make_cache(6)
    put(cache, [1, 2, 3, 4], "a")
    assert [cache.cached_length([1, 2, 3, 4], salt) for salt in ("a", "b", None)] == [4, 0, 0]


def test_freeing_a_page_twice_raises():
    allocator = PageAllocator(2)
    pages = allocator.allocate(1)
    allocator.free(pages)
    with pytest.raises(RuntimeError, match="twice"):
        allocator.free(pages)


def test_pages_that_do_not_add_up_raise():
    with pytest.raises(RuntimeError, match="add up"):
        PageCounts(total=4, free=1, cached=1, held=1).check()


class CacheMachine(RuleBasedStateMachine):
    """Writes into each page the prefix that it stands for, and reads it back on every step."""

    def __init__(self):
        super().__init__()
        self.cache = make_cache(14)
        self.tables = []
        self.contents = {}
        self.replayed = set()

    def tree(self):
        """Each cached page, with its prefix and its hash."""
        stack = [(child, ()) for child in self.cache.root.children.values()]
        while stack:
            node, above = stack.pop()
            stack += [(child, above + node.key) for child in node.children.values()]
            for i, (page, digest) in enumerate(zip(node.pages, node.digests, strict=True)):
                yield page, (node.cache_salt, above + node.key[: (i + 1) * PAGE]), digest

    @rule(tokens=st.lists(st.integers(0, 1), max_size=12), salt=st.sampled_from([None, None, "a"]))
    def start(self, tokens, salt):
        cached = {prefix for _, prefix, _ in self.tree()}
        ends = range(PAGE, len(tokens) + 1, PAGE)
        longest = max((n for n in ends if (salt, tuple(tokens[:n])) in cached), default=0)
        assert self.cache.cached_length(tokens, salt) == longest
        table = self.cache.acquire(tokens, salt)
        assert table.num_shared * PAGE == longest
        counts, wanted = self.cache.counts(), -(-len(tokens) // PAGE)
        fits = wanted - table.num_shared <= counts.free + counts.cached
        assert self.cache.grow(table, wanted) == fits
        if not fits:
            self.cache.release(table)
            return
        for i in range(table.num_shared, wanted):
            self.contents[table.pages[i]] = (salt, tuple(tokens[: (i + 1) * PAGE]))
        self.tables.append((table, tokens))

    @precondition(lambda self: self.tables)
    @rule(which=st.integers(0, 99), length=st.integers(0, 12), end=st.booleans())
    def insert(self, which, length, end):
        table, tokens = self.tables[which % len(self.tables)]
        self.cache.insert(table, tokens if end else tokens[:length])
        if end:
            self.release(which)

    @precondition(lambda self: self.tables)
    @rule(which=st.integers(0, 99))
    def release(self, which):
        self.cache.release(self.tables.pop(which % len(self.tables))[0])

    @rule()
    def flush(self):
        self.cache.flush()
        assert self.cache.counts().cached == 0

    @invariant()
    def every_page_holds_the_prefix_that_it_is_used_for(self):
        for page, prefix, _ in self.tree():
            assert self.contents[page] == prefix
        for table, tokens in self.tables:
            for i, page in enumerate(table.pages):
                assert self.contents[page] == (table.cache_salt, tuple(tokens[: (i + 1) * PAGE]))

    @invariant()
    def pages_add_up(self):
        held = {page for table, _ in self.tables for page in table.pages}
        cached = {page for page, _, _ in self.tree()} - held
        free = 14 - len(held) - len(cached)
        assert self.cache.counts() == PageCounts(14, free, len(cached), len(held))

    @invariant()
    def replayed_events_are_the_contents(self):
        for event in self.cache.take_events():
            if isinstance(event, AllBlocksCleared):
                self.replayed.clear()
            elif isinstance(event, BlockRemoved):
                assert self.replayed >= set(event.block_hashes)
                self.replayed -= set(event.block_hashes)
            else:
                assert event.parent_block_hash in {None, *self.replayed}
                assert self.replayed.isdisjoint(event.block_hashes)
                self.replayed |= set(event.block_hashes)
        assert self.replayed == {block_hash(digest) for _, _, digest in self.tree()}


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=200, stateful_step_count=60)
