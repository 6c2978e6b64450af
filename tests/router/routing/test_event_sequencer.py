"""Whatever happens to the KV events, the router's index comes to equal the cache."""

import asyncio
import random

import pytest

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.event_codec import encode_batch
from kvrelay.cache.event_log import KVEventLog
from kvrelay.cache.events import BlockStored, KVCacheEventRecorder, Medium
from kvrelay.cache.radix import RadixCache
from kvrelay.router.routing.event_sequencer import KVEventSequencer
from kvrelay.router.routing.kv_index import KVIndex
from kvrelay.router.routing.prompt import HashedPrompt, PageHashing

PAGE = 2
SALTS = [None, "a", "b"]


class World:
    """A worker, a router, and a network that loses, doubles, reorders and garbles."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.hashing = PageHashing(PAGE, self.rng.choice(["default", "dynamo"]))
        self.prompts = []
        self.restart_worker()

    def restart_worker(self):
        self.cache = RadixCache(PageAllocator(24), PAGE, KVCacheEventRecorder(True, PAGE))
        self.log = KVEventLog(self.rng.choice([1, 4, 100]), self.hashing.id_format)
        self.history = {}  # What a lookup of each prompt gave, by the next sequence number.
        self.restart_router()  # It sees the new incarnation, and starts a new sequencer.
        self.publish()

    def restart_router(self):
        self.index, self.in_flight = KVIndex(), []
        self.sequencer = KVEventSequencer(self.index)

    def serve(self):
        rng = self.rng
        start, salt = rng.choice(self.prompts) if self.prompts else ([], None)
        tokens = start[: rng.randrange(20)] + rng.choices(range(3), k=rng.randrange(1, 9))
        self.prompts.append((tokens, rng.choice([salt, salt, *SALTS])))
        table = self.cache.acquire(*self.prompts[-1])
        self.cache.grow(table, len(tokens) // PAGE)
        self.cache.insert(table, tokens)
        self.cache.release(table)
        self.publish()

    def flush(self):
        self.cache.flush()
        self.publish()

    def publish(self):
        if events := self.cache.take_events():
            self.in_flight += [self.log.append(events)] * self.rng.choice([0, 1, 1, 1, 2])
        found = [self.cache.cached_length(*prompt) for prompt in self.prompts]
        self.history[self.log.next_sequence] = found

    def deliver(self):
        if self.in_flight:
            at = self.rng.choice([0, 0, self.rng.randrange(len(self.in_flight))])
            sequence, payload = self.in_flight.pop(at)
            self.sequencer.receive(sequence, payload[:-3] if self.rng.random() < 0.05 else payload)

    def meanwhile(self):
        for _ in range(self.rng.randrange(3) if self.faulty else 0):
            self.rng.choice([self.serve, self.deliver])()

    async def replay(self, sequence):
        batches = self.log.since(sequence)
        self.meanwhile()
        return batches[: self.rng.choice([None, None, 1, 0])] if self.faulty else batches

    async def snapshot(self):
        snapshot = self.log.snapshot(self.cache.contents())
        self.meanwhile()
        return snapshot

    def check(self):
        """The index is never a mixture: it is the cache as it was at the sequencer's number."""
        if self.sequencer.next_sequence is not None:
            found = self.history[self.sequencer.next_sequence]
            for (tokens, salt), length in zip(self.prompts, found, strict=False):
                hashes = HashedPrompt.of([*tokens, 0], salt).hashes(self.hashing)
                assert self.index.overlap(hashes) == {Medium.GPU: length // PAGE}

    async def run(self):
        self.faulty = True
        actions = [self.serve, self.deliver, self.flush, self.restart_router, self.restart_worker]
        for _ in range(80):
            self.rng.choices(actions, [30, 30, 1, 1, 0.5])[0]()
            if self.sequencer.is_behind and self.rng.random() < 0.2:
                await self.sequencer.repair(self)
            self.check()
        self.faulty = False
        self.sequencer.note_published(self.log.next_sequence)
        for _ in range(2):  # Repairs stop.
            if self.sequencer.is_behind:
                await self.sequencer.repair(self)
        assert self.sequencer.next_sequence == self.log.next_sequence
        self.check()
        assert len(self.index.tiers[Medium.GPU]) == self.cache.counts().cached
        return self.sequencer


def run_worlds(seeds):
    async def run():
        return [await World(seed).run() for seed in seeds]

    return asyncio.run(run())


def test_the_index_equals_the_cache_through_losses_and_restarts():
    replicas = run_worlds(range(150))
    assert any(sequencer.num_replays > sequencer.num_snapshots == 1 for sequencer in replicas)
    assert any(sequencer.num_snapshots > 1 for sequencer in replicas)


def test_the_property_catches_a_sequencer_that_steps_over_gaps(monkeypatch):
    receive = KVEventSequencer.receive

    def careless(self, sequence, payload):
        if self.next_sequence is not None:
            self.next_sequence = max(self.next_sequence, sequence)
        receive(self, sequence, payload)

    monkeypatch.setattr(KVEventSequencer, "receive", careless)
    with pytest.raises(AssertionError):
        run_worlds(range(20))


def test_an_action_waits_for_the_batches_that_a_job_has_caused():
    sequencer, done = KVEventSequencer(KVIndex()), []
    sequencer.next_sequence = 0
    sequencer.when_reached(1, lambda: done.append(True))
    assert (done, sequencer.is_behind) == ([], True)
    sequencer.receive(0, encode_batch(0, [BlockStored([1], None, [], 1)]))
    assert (done, sequencer.is_behind) == ([True], False)
