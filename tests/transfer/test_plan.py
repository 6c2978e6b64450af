"""The copy plan between any two shapes."""

from dataclasses import replace
from itertools import product

import pytest

from kvrelay.cache.base import PageTable
from kvrelay.cache.layout import NO_PAGE, KVCacheSpec
from kvrelay.proto.handoff_pb2 import BackendOffer, Peer, Pool
from kvrelay.transfer.plan import lane_ends_of, plan_lanes, plan_page_copy, shard_of
from kvrelay.transfer.ranks.page_lists import destination_pages
from tests.support.multi_rank import HYBRID, MIXED, PLAIN, SHAPES, WINDOW_ONLY, WINDOWED, shares_of


def worker(layers, pp, tp):
    """Its description, and the blocks in a page of each rank's pool of each group."""
    ranks, blocks = [], {}
    for rank in range(pp * tp):
        pools = []
        for share in shares_of(layers, pp, tp, rank):
            offer = BackendOffer(endpoint=f"{rank} {share.name}".encode())
            pools.append(Pool(shard=shard_of(share), offers=[offer]))
            blocks[rank, share.name] = [
                (share.name, share.first_head + head, share.first_layer + layer)
                for head, layer in product(range(share.num_kv_heads), range(share.num_layers))
            ]
        ranks.append(Peer(shard=pools[0].shard, offers=pools[0].offers, other_pools=pools[1:]))
    ranks[0].followers.extend(ranks[1:])
    return ranks[0], blocks


def place(end):
    return end.rank, end.peer.shard.group


@pytest.mark.parametrize("layers", [PLAIN, WINDOWED, HYBRID, WINDOW_ONLY, MIXED])
def test_each_block_of_each_pool_is_copied_once_from_its_own_place(layers):
    for one, other in product(SHAPES, SHAPES):
        (prefill, held), (decode, wanted) = worker(layers, *one), worker(layers, *other)
        pages = {pool: [[] for _ in blocks] for pool, blocks in wanted.items()}
        for source, destination in plan_lanes(lane_ends_of(prefill), lane_ends_of(decode)):
            cut = plan_page_copy(source.peer.shard, destination.peer.shard, 1)
            assert one != other or (source.rank, len(cut.pieces)) == (destination.rank, 1)
            for start, to, size in cut.pieces:
                for block in range(size):
                    pages[place(destination)][to + block].append(held[place(source)][start + block])
        assert pages == {pool: [[block] for block in blocks] for pool, blocks in wanted.items()}


def test_a_lane_sees_the_offers_of_its_own_pool_alone():
    peer, blocks = worker(WINDOWED, 2, 1)
    seen = {place(end): [offer.endpoint for offer in end.peer.offers] for end in lane_ends_of(peer)}
    assert seen == {(rank, group): [f"{rank} {group}".encode()] for rank, group in blocks}
    assert len(seen) > 2


@pytest.mark.parametrize(
    ("num_tokens", "num_shared", "window", "recurrent"),
    [
        (26, 0, [4, 5, 6], [5, 6]),
        (24, 0, [4, 5], [5]),
        (26, 5, [5, 6], [5, 6]),
        (26, 6, [6], [6]),
        (24, 6, [], []),
        (3, 0, [0], [0]),
    ],
)
def test_decode_asks_only_for_the_aux_pages_that_it_needs_and_lacks(
    num_tokens, num_shared, window, recurrent
):
    full = KVCacheSpec("full", 1, 1, 2, 4, "float16")
    groups = full, replace(full, name="window", window=9), replace(full, name="recurrent")
    aux_groups = {
        name: [base + page if page in kept else NO_PAGE for page in range(8)]
        for name, base, kept in (("window", 100, window), ("recurrent", 200, recurrent))
    }
    table = PageTable(pages=list(range(8)), num_shared=num_shared, aux_groups=aux_groups)
    stop = -(-num_tokens // 4)
    assert destination_pages(table, groups, num_tokens) == {
        "full": (num_shared, list(range(num_shared, stop))),
        "window": (stop - len(window), [100 + page for page in window]),
        "recurrent": (stop - len(recurrent), [200 + page for page in recurrent]),
    }
