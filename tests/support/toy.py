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
from kvrelay.engine.runner.request_states import RequestStates, describe_step
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.outputs import ModelRunnerOutput
from kvrelay.engine.scheduler.policy.pacer import Pacer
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


class CheckedStates:
    """A toy runner's copy of the requests, which is checked against the scheduler at each step."""

    def __init__(self, scheduler):
        self._scheduler, self._states = scheduler, RequestStates()

    def update(self, scheduled):
        """For each request of the step: the scheduler's record, its span and the runner's state."""
        states = self._states.update(scheduled)
        batch, spans = self._scheduler.in_flight[-1], describe_step(scheduled, states)
        rows = list(zip(batch, spans, states, strict=True))
        for entry, span, state in rows:
            request = entry.request
            assert (span.start, span.stop, span.samples) == (entry.start, entry.stop, entry.samples)
            assert (span.pages, span.aux_groups) == (request.table.pages, request.table.aux_groups)
            assert state.tokens[: len(request.tokens)] == request.tokens
        return rows

    def release(self, slots):
        self._states.release(slots)


def output_of(rows, sampled):
    """Records the tokens of a step. `sampled` has one for each of its `rows` that samples."""
    tokens = iter(sampled)
    output = ModelRunnerOutput([[next(tokens)] if span.samples else [] for _, span, _ in rows])
    for (_, _, state), token_ids in zip(rows, output.sampled_token_ids, strict=True):
        state.tokens += token_ids
    return output


class ToyRunner:
    def __init__(self, pool, scheduler):
        self._pool, self._states = pool, CheckedStates(scheduler)
        self.batches, self.launched = [], []

    def launch(self, scheduled):
        rows = self._states.update(scheduled)
        self.launched.append(output_of(rows, self.forward(rows)))

    def release(self, slots):
        self._states.release(slots)

    def collect(self):
        return self.launched.pop(0)

    def forward(self, rows):
        self.batches.append([entry for entry, _, _ in rows])
        sampled = []
        for entry, span, state in rows:
            assert span.start < span.stop
            pages = self._pool.export(span.pages)
            hashes = prefix_hashes(state.tokens[: span.stop])
            for position, kv in enumerate(hashes):
                slot = pages[position // PAGE], position % PAGE * 8
                if position >= span.start:
                    assert position // PAGE >= entry.request.table.num_shared, "a shared page"
                    struct.pack_into("q", *slot, kv)
                assert struct.unpack_from("q", *slot) == (kv,), f"wrong KV at {position}"
            if span.samples:
                sampled.append(hashes[-1] % VOCAB_SIZE)
        return sampled


def toy_engine(num_pages=64, chunk=8, max_running=8, shared=False):
    pool = HostPool(GROUP, num_pages, shared=shared)
    cache = RadixCache(PageAllocator(num_pages), PAGE, KVCacheEventRecorder(False, PAGE))
    info = EngineInfo("toy", "1", VOCAB_SIZE, 4096, "cpu", "float16", "toy", (GROUP,))
    scheduler = Scheduler(KVCacheManager(cache), Pacer(chunk), max_running)
    return Engine(scheduler, ToyRunner(pool, scheduler), pool, info)
