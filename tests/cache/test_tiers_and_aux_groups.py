"""The radix cache with each mix of auxiliary cache groups and tiers, under the real scheduler."""

import random
import struct
from collections import Counter
from itertools import product

import pytest

from kvrelay.cache.events import AllBlocksCleared, BlockRemoved, Medium
from kvrelay.cache.hashing import block_hash
from kvrelay.cache.layout import NO_PAGE
from kvrelay.cache.tier_moves import MoveKind
from kvrelay.cache.tiers import LOOKUP_S
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.request import Request
from tests.support.hybrid import GROUPS, DictStore, Hybrid
from tests.support.marks import slow
from tests.support.toy import PAGE, prefix_hashes, toy_output

MODELS = [
    ("full",),
    ("window",),
    ("recurrent",),
    ("full", "window"),
    ("full", "recurrent"),
    ("full", "window", "recurrent"),
]


def submit(worker, prompt, length=2, salt=None, **how):
    request = Request("r", list(prompt), len(prompt), SamplingParams(length, **how), salt)
    worker.scheduler.add(request)
    return request


def serve(worker, prompt, length=2, salt=None):
    """Returns the cached tokens."""
    request = submit(worker, prompt, length, salt)
    worker.finish()
    assert request.output_ids == toy_output(prompt, length)
    return request.num_cached_tokens


class Auditor:
    def __init__(self, worker):
        self.worker = worker
        self.replayed = {medium: set() for medium in Medium}

    def check(self):
        worker, tiers = self.worker, self.worker.tiers
        for event in worker.cache.take_events():
            if isinstance(event, AllBlocksCleared):
                self.replayed = {medium: set() for medium in Medium}
            elif isinstance(event, BlockRemoved):
                assert self.replayed[event.medium] >= set(event.block_hashes)
                self.replayed[event.medium] -= set(event.block_hashes)
            else:
                assert event.parent_block_hash in {None, *self.replayed[event.medium]}
                assert self.replayed[event.medium].isdisjoint(event.block_hashes)
                self.replayed[event.medium] |= set(event.block_hashes)
        for tree, pools in [(tiers.device, worker.pools), (tiers.host, worker.host_pools)]:
            if tree:
                self._check_pages(tree, pools)
        for tree in (tiers.device, *tiers.lower):
            nodes = tree.root.descendants()
            assert self.replayed[tree.medium] == {block_hash(d) for n in nodes for d in n.digests}
            for leaf in (node for node in nodes if not node.children):
                tokens = key_of(leaf)
                assert tree.cached_length(tokens, leaf.cache_salt) == len(tokens), "cannot resume"

    def _check_pages(self, tree, pools):
        """Each page is in one state, and holds what the tree says, locked or not."""
        tables, cached = list(tree._last_node), {name: set() for name in pools}
        for node in tree.root.descendants():
            hashes = prefix_hashes(key_of(node))[-len(node.key) :]
            for i, digest in enumerate(node.digests):
                pages = {s.name: s._entries[digest].page for s in tree.aux_groups if digest in s}
                for name, page in (pages | ({"full": node.pages[i]} if tree.group else {})).items():
                    [last] = struct.unpack("q", pools[name].export([page])[0][-8:])
                    assert last == hashes[(i + 1) * PAGE - 1]
                    cached[name].add(page)
        for name, counts in tree.counts_by_group().items():
            held = {page for t in tables for page in t.aux_groups.get(name, t.pages)} - {NO_PAGE}
            own = [p for t in tables for p in t.aux_groups.get(name, t.pages)[t.num_shared :]]
            own = [page for page in own if page != NO_PAGE]
            assert len(set(own) - cached[name]) == len(own)
            assert held - set(own) <= cached[name]
            assert (counts.held, counts.cached) == (len(held), len(cached[name] - held))
            counts.check()


def key_of(node):
    return [token for above in reversed([*node.path_to_root()]) for token in above.key]


def run_schedule(rng, names, host, stored, overlap):
    chunk, store = rng.randint(1, 12), DictStore() if stored else None
    least = {"recurrent": GROUPS["recurrent"].peak_pages(chunk, 1)}
    pages = {name: least.get(name, 3) + rng.randint(0, 14) for name in names}
    totals, most = Counter(), 0
    for _ in range(1 + stored):  # The second worker finds what the first has stored.
        worker = Hybrid(pages, rng.randint(2, 40) * host, store, chunk, overlap, rng.randint(1, 5))
        scheduler, movers, auditor, requests = worker.scheduler, worker.movers, Auditor(worker), []
        most = min(worker.cache.max_tokens, 60)
        for step in range(10_000):
            if step < 80 and rng.random() < 0.15:
                size = rng.randint(1, min(most - 1, 30))
                prompt = [rng.randint(1, 2), *rng.choices([1] * 15 + [2], k=size - 1)]
                ends = frozenset(range(rng.choice([0, 100])))
                salt, length = rng.choice([None] * 5 + ["a"]), rng.randint(1, most - size)
                requests.append(submit(worker, prompt, length, salt, stop_token_ids=ends))
            if requests and rng.random() < 0.01:
                scheduler.remove(requests.pop(rng.randrange(len(requests))))
            if rng.random() < 0.02:
                rng.choice([worker.tiers.flush, worker.cache.evict_all, worker.cache.evict_all])()
            if store and rng.random() < 0.03:
                key = rng.choice(list(store))
                store.pop(key) if rng.random() < 0.5 else store.update(
                    {key: store[key][:-1] + b"?"}
                )
            while movers.pending and rng.random() < 0.6:
                movers.carry_out(rng.randrange(len(movers.pending)))
            busy = worker.step()
            if rng.random() < 0.2:
                auditor.check()
            if not busy and step >= 80:
                break
        auditor.check()
        for request in requests:
            prompt, output = request.tokens[: request.num_prompt_tokens], request.output_ids
            assert request.finish_reason
            assert output == toy_output(prompt, len(output))
            assert request.finish_reason == "stop" or not request.num_tokens_left
        for tree in (worker.cache, *worker.tiers.lower):
            assert not any(counts.held for counts in tree.counts_by_group().values())
        done = scheduler.totals
        totals += done.fetched_tokens + Counter(retractions=done.retractions, hits=done.hit_tokens)
    return totals


@pytest.mark.parametrize("seeds", [2, slow(4)])
@pytest.mark.parametrize("names", MODELS, ids="+".join)
def test_with_any_groups_pages_add_up_locked_ones_stay_and_the_events_are_the_contents(
    names, seeds
):
    totals = Counter()
    for seed, host, stored, overlap in product(range(seeds), *[(False, True)] * 3):
        rng = random.Random(f"{seed}{host}{stored}{overlap}{names}")
        totals += run_schedule(rng, names, host, stored, overlap)
    assert {"hits", "host", "storage"} <= set(totals)
    assert totals["retractions"] or names == ("recurrent",)


def test_a_stream_holds_only_its_window_and_may_outgrow_the_pool():
    worker, most = Hybrid({"window": 10}), 0
    request = submit(worker, range(100), 100)
    while worker.step():
        most = max(most, worker.cache.counts().held)
    assert request.output_ids == toy_output(range(100), 100)
    assert most == 3  # Between steps: the window's two pages, and the one that it fills.


def test_a_prefix_whose_window_is_gone_is_no_hit():
    worker = Hybrid({"full": 100, "window": 10})
    serve(worker, range(81))
    assert serve(worker, range(61)) < 40
    assert serve(worker, range(83)) == 80


def test_a_state_is_kept_where_prefixes_fork_and_serves_the_next():
    worker = Hybrid({"full": 100, "recurrent": 8}, chunk=64)
    prompts = [[*range(22), *[100 + i] * 20] for i in range(3)]
    assert [serve(worker, prompt) for prompt in prompts] == [0, 0, 20]
    assert serve(worker, prompts[0]) == 40


def test_the_states_of_a_long_stream_do_not_evict_those_of_other_prompts():
    worker = Hybrid({"full": 200, "recurrent": 8})
    serve(worker, range(21))
    serve(worker, range(500, 600), 200)
    assert serve(worker, range(21)) == 20


@pytest.mark.parametrize("tier", ["host", "storage"])
@pytest.mark.parametrize("names", MODELS, ids="+".join)
def test_an_evicted_prefix_comes_back_from_a_lower_tier_and_not_for_another_salt(names, tier):
    tiers = {"host_pages": 99} if tier == "host" else {"store": DictStore()}
    worker = Hybrid(dict.fromkeys(names, 16), **tiers)
    serve(worker, range(42))
    worker.cache.evict_all()
    assert serve(worker, range(42), salt="other") == 0
    assert serve(worker, range(42)) == 40
    assert worker.scheduler.totals.fetched_tokens == {tier: 40}


def test_a_prompt_is_offloaded_while_its_stream_still_runs():
    worker = Hybrid({"full": 40}, host_pages=40)
    request = submit(worker, range(42), 50)
    while len(request.output_ids) < 3:
        worker.step()
        while worker.movers.pending:
            worker.movers.carry_out()
    assert worker.tiers.host.cached_length(range(42), None) == 40


def test_a_damaged_page_is_a_miss_from_there_on_and_is_written_again():
    store = DictStore()
    serve(Hybrid({"full": 16}, store=store), range(42))
    key = list(store)[6]
    store[key] = store[key][:-1] + b"?"
    assert serve(Hybrid({"full": 16}, store=store), range(42)) == 24
    assert serve(Hybrid({"full": 16}, store=store), range(42)) == 40


def test_streams_go_on_while_a_fetch_is_under_way():
    worker = Hybrid({"full": 40}, host_pages=40)
    serve(worker, range(42))
    worker.cache.evict_all()
    stream, fetching = submit(worker, [7], 20), submit(worker, range(42))
    for _ in range(20):
        worker.step()
    assert worker.movers.pending[0][1].kind is MoveKind.LOAD
    assert (stream.finish_reason, fetching.output_ids) == ("length", [])


def test_a_store_that_never_ends_a_write_holds_no_page():
    worker = Hybrid({"full": 16}, store=DictStore())
    submit(worker, range(42))
    for _ in range(30):
        worker.step()
        for index, (_, move) in reversed(list(enumerate(worker.movers.pending))):
            if move.kind is not MoveKind.WRITE:
                worker.movers.carry_out(index)
    assert worker.tiers.num_pending_writes
    assert worker.cache.counts().held == 0


def test_what_waits_for_a_slow_store_is_bounded_in_bytes():
    page_bytes = GROUPS["full"].page_bytes
    worker = Hybrid({"full": 64}, store=DictStore(), stash_bytes=5 * page_bytes)
    for first in range(3):
        submit(worker, range(first, first + 42))
    for _ in range(60):
        worker.step()
        for index, (_, move) in reversed(list(enumerate(worker.movers.pending))):
            if move.kind is not MoveKind.WRITE:
                worker.movers.carry_out(index)
    assert sum(len(move.items) for _, move in worker.movers.pending) == 5
    worker.finish()
    assert worker.tiers.written_tokens["storage"] == 3 * 40


def test_the_overlapped_loop_launches_a_step_before_it_hands_over_the_last():
    plain, overlapped = Hybrid({"full": 16}), Hybrid({"full": 16}, overlap=True)
    serve(plain, range(10), 3)
    request, launched = submit(overlapped, range(10), 3), []
    while overlapped.step():
        launched.append((len(request.output_ids), request.num_launched))
    assert launched[-3:] == [(1, 11), (2, 12), (3, 0)]
    kinds = [
        ForwardMode.PREFILL,
        ForwardMode.PREFILL,
        ForwardMode.CONTINUATION,
        ForwardMode.DECODE,
        ForwardMode.DECODE,
    ]
    for worker in (plain, overlapped):
        assert [entry.mode for [entry] in worker.runner.batches] == kinds


def test_what_storage_has_lost_is_written_again_from_the_device():
    worker = Hybrid({"full": 16}, store=(store := DictStore()))
    serve(worker, range(42))
    store.clear()
    assert serve(worker, range(42)) == 40
    assert len(store) == 10


def test_requests_wait_for_a_silent_store_once_and_only_so_long():
    worker = Hybrid({"full": 40}, store=DictStore())
    first = submit(worker, range(42))
    worker.step()
    assert not worker.scheduler.started
    worker.now_s += LOOKUP_S
    second = submit(worker, range(100, 142))
    assert len(worker.movers.pending) == 1
    worker.finish(moves=False)
    assert first.finish_reason == second.finish_reason == "length"
