"""An engine with the real scheduler and cache, and a model that only checks its KV.

A token's KV is a hash of its whole prefix. Every step reads all of it back, so a page that was
lost, reused, stale or written in the wrong place fails at once.
"""

import struct
from itertools import accumulate

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.layout import KVCacheSpec
from kvrelay.cache.radix import RadixCache
from kvrelay.engine.engine import Engine, EngineInfo
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.scheduler.scheduler import Scheduler

PAGE = 4
VOCAB_SIZE = 1000
GROUP = KVCacheSpec("full", 1, 1, 2, PAGE, "float16")  # Eight bytes for each token.


def prefix_hashes(tokens):
    return list(accumulate(tokens, lambda h, token: hash((h, token)), initial=0))[1:]


def toy_output(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(prefix_hashes(tokens)[-1] % VOCAB_SIZE)
    return tokens[len(prompt) :]


class ToyRunner:
    def __init__(self, pool):
        self._pool = pool
        self.batches, self.launched = [], []

    def launch(self, batch):
        self.launched.append(self.forward(batch))

    def collect(self):
        return self.launched.pop(0)

    def forward(self, batch):
        self.batches.append(batch)
        sampled = []
        for entry in batch:
            assert entry.start < entry.stop
            pages = self._pool.export(entry.request.table.pages)
            hashes = prefix_hashes(entry.request.tokens[: entry.stop])
            for position, kv in enumerate(hashes):
                slot = pages[position // PAGE], position % PAGE * 8
                if position >= entry.start:
                    assert position // PAGE >= entry.request.table.num_shared, "a shared page"
                    struct.pack_into("q", *slot, kv)
                assert struct.unpack_from("q", *slot) == (kv,), f"wrong KV at {position}"
            if entry.samples:
                sampled.append(hashes[-1] % VOCAB_SIZE)
        return sampled


def toy_engine(num_pages=64, chunk=8, max_running=8, shared=False):
    pool = HostPool(GROUP, num_pages, shared=shared)
    cache = RadixCache(PageAllocator(num_pages), PAGE, KVCacheEventRecorder(False, PAGE))
    info = EngineInfo("toy", "1", VOCAB_SIZE, 4096, "cpu", "float16", "toy", (GROUP,))
    return Engine(Scheduler(cache, chunk, max_running), ToyRunner(pool), pool, info)
