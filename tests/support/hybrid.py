"""The toy engine with any of the cache's parts. Steps and moves happen as late as they may."""

import struct

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.aux_groups import AuxGroupCache
from kvrelay.cache.events import KVCacheEventRecorder, Medium
from kvrelay.cache.layout import NO_PAGE, KVCacheSpec
from kvrelay.cache.radix import RadixCache
from kvrelay.cache.tiers import TieredCache
from kvrelay.engine.engine import Engine, EngineInfo
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.engine.tiers.rank_mover import RankMover
from kvrelay.engine.tiers.storage_io import StorageIO
from kvrelay.storage.page_format import PageStore
from tests.support.toy import GROUP, PAGE, VOCAB_SIZE, CheckedStates, output_of, prefix_hashes

WINDOW = 7
GROUPS = {
    "full": GROUP,
    "window": KVCacheSpec("window", 1, 1, 2, PAGE, "float16", window=WINDOW),
    "recurrent": KVCacheSpec("recurrent", 1, 1, 2, PAGE, "float32"),
}


class DictStore(dict):
    def contains(self, keys):
        return [key in self for key in keys]

    def read(self, key):
        return self.get(key)

    def write(self, key, parts):
        self[key] = b"".join(parts)

    def delete(self, key):
        self.pop(key, None)


class HybridRunner:
    """A page holds hashes of prefixes. Each step reads back all that a model would."""

    def __init__(self, pools, scheduler):
        self._pools, self._states = pools, CheckedStates(scheduler)
        self._unrun, self._results = [], []
        self.batches = []

    def launch(self, scheduled):
        """As on a GPU, the step runs as late as it may, on the pages that it was launched with."""
        self._unrun.append(rows := self._states.update(scheduled))
        self.batches.append([entry for entry, _, _ in rows])

    def synchronize(self):
        while self._unrun:
            self._run_oldest()

    def release(self, slots):
        self._states.release(slots)

    def collect(self):
        if not self._results:
            self._run_oldest()
        return self._results.pop(0)

    def _run_oldest(self):
        rows, sampled = self._unrun.pop(0), []
        for entry, span, state in rows:
            hashes = None if entry.is_stale else prefix_hashes(state.tokens[: span.stop])
            sampled += [self._run(span, hashes)] * span.samples
        self._results.append(output_of(rows, sampled))

    def _run(self, span, hashes):
        """A stale span writes rubbish."""
        for name, pool in self._pools.items():
            pages = span.aux_groups.get(name, span.pages)

            def slot(position, name=name, pool=pool, pages=pages):
                assert pages[position // PAGE] != NO_PAGE
                [page] = pool.export([pages[position // PAGE]])
                return page, 0 if name == "recurrent" else position % PAGE * 8

            back = {"full": span.start, "window": WINDOW - 1, "recurrent": 1}[name]
            for position in range(max(span.start - back, 0), span.start) if hashes else ():
                found = struct.unpack_from("q", *slot(position))
                assert found == (hashes[position],), f"wrong {name} page at {position}"
            for position in range(span.stop - 1 if name == "recurrent" else span.start, span.stop):
                struct.pack_into("q", *slot(position), hashes[position] if hashes else 0)
        return hashes[-1] % VOCAB_SIZE if hashes else 0


class LateMovers:
    def __init__(self, mover, synchronize):
        self._mover, self._synchronize = mover, synchronize
        self.pending, self._finished = [], []

    def start(self, number, move):
        if move.kind.fills_device:
            self._synchronize()
        self.pending.append((number, move))

    def carry_out(self, index=0):
        number, move = self.pending.pop(index)
        self._mover._run(move, lambda worked: self._finished.append((number, worked)))

    def pop_finished(self):
        finished, self._finished = self._finished, []
        return finished


class Hybrid:
    def __init__(
        self, pages, host_pages=0, store=None, chunk=8, overlap=False, running=8, stash_bytes=160
    ):
        """`pages` has the size of each group's pool."""
        self.groups = groups = [GROUPS[name] for name in pages]
        self.now_s = 0.0
        recorder = KVCacheEventRecorder(True, PAGE)

        def tree(medium, sizes):
            aux_groups = [
                AuxGroupCache(g, sizes[g.name], g.peak_pages(chunk, 1))
                for g in groups
                if g.lookback_pages
            ]
            allocator, name = PageAllocator(sizes.get("full", 500)), "full" in sizes
            return RadixCache(
                allocator, PAGE, recorder, medium, aux_groups, "full" if name else None
            )

        self.pools = {g.name: HostPool(g, pages[g.name]) for g in groups}
        self.host_pools = {g.name: HostPool(g, host_pages) for g in groups if host_pages}
        self.cache = tree(Medium.GPU, pages)
        self.page_store = None if store is None else PageStore(store, "toy", "1", "float16", "")
        mover = RankMover(
            self.pools, self.host_pools, self.page_store and StorageIO(self.page_store, self.pools)
        )
        self.movers = LateMovers(mover, self._synchronize)
        self.tiers = TieredCache(
            self.cache,
            self.movers,
            tree(Medium.CPU_PINNED, dict.fromkeys(pages, host_pages)) if host_pages else None,
            self.page_store and tree(Medium.DISK, dict.fromkeys(pages, 500)),
            {group.name: group.page_bytes for group in groups},
            stash_bytes,
            lambda: self.now_s,
        )
        kv_cache = KVCacheManager(self.cache, tiers=self.tiers, synchronize=self._synchronize)
        self.scheduler = Scheduler(kv_cache, Pacer(chunk), running)
        self.runner = HybridRunner(self.pools, self.scheduler)
        info = EngineInfo("toy", "1", VOCAB_SIZE, 4096, "cpu", "float16", "toy", tuple(groups))
        memory = next(iter(self.pools.values()))
        self.engine = Engine(self.scheduler, self.runner, memory, info, overlapped=overlap)

    def _synchronize(self):
        self.runner.synchronize()

    def step(self):
        """False if nothing is left to do."""
        busy = self.scheduler.start_queued_requests(), self.engine.run_batch() is not None
        return any(busy) or bool(self.movers.pending or self.tiers.num_pending_writes)

    def finish(self, moves=True):
        for _ in range(5000):
            while moves and self.movers.pending:
                self.movers.carry_out()
            if not self.step() or not (moves or self.scheduler.started or self.scheduler.waiting):
                return
        raise AssertionError("the engine is stuck")
