from itertools import pairwise

import pytest

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVCacheEventRecorder,
    Medium,
)
from kvrelay.cache.radix import RadixCache
from tests.support.nodes import node

FIRST, SECOND, THIRD = -3488128144981237669, 5674439469042975057, -1307369107475853156


@pytest.fixture
def recorder():
    return KVCacheEventRecorder(enabled=True, page_size=4)


def test_a_child_that_continues_the_last_store_merges_into_it(recorder):
    top = node(range(1, 9))
    recorder.record_store(top)
    recorder.record_store(node(range(9, 13), top))
    assert recorder.take() == [BlockStored([FIRST, SECOND, THIRD], None, list(range(1, 13)), 4)]
    assert recorder.take() == []


def test_a_short_last_page_has_an_event_of_its_own(recorder):
    recorder.record_store(node(range(5, 11), node(range(1, 5))))
    assert recorder.take() == [
        BlockStored([SECOND], FIRST, [5, 6, 7, 8], 4),
        BlockStored([7909853307631089426], SECOND, [9, 10], 2),
    ]


def test_events_merge_only_within_a_medium(recorder):
    top = node(range(1, 9))
    leaf = node(range(9, 13), top)
    recorder.record_store(top)
    recorder.record_store(leaf, Medium.CPU_PINNED)
    recorder.record_remove(leaf)
    recorder.record_remove(top)
    recorder.record_remove(leaf, Medium.CPU_PINNED)
    recorder.record_all_cleared()
    assert recorder.take()[1:] == [
        BlockStored([THIRD], SECOND, [9, 10, 11, 12], 4, Medium.CPU_PINNED),
        BlockRemoved([THIRD, FIRST, SECOND]),
        BlockRemoved([THIRD], Medium.CPU_PINNED),
        AllBlocksCleared(),
    ]


def test_siblings_stay_apart_and_carry_their_salt_and_key(recorder):
    recorder.record_store(node(range(1, 5), salt="tenant-a"))
    recorder.record_store(node(pairwise(range(1, 6))))
    assert recorder.take() == [
        BlockStored([3718046898735569995], None, [1, 2, 3, 4], 4, cache_salt="tenant-a"),
        BlockStored([-638950109823820341], None, [(1, 2), (2, 3), (3, 4), (4, 5)], 4),
    ]


def test_a_disabled_recorder_keeps_nothing():
    recorder = KVCacheEventRecorder(enabled=False, page_size=4)
    recorder.record_store(node(range(4)))
    recorder.record_remove(node(range(4)))
    recorder.record_all_cleared()
    recorder.enqueue(BlockRemoved([1]))
    assert recorder.take() == []


def test_a_cache_cannot_be_built_without_a_recorder(recorder):
    with pytest.raises(TypeError, match="KVCacheEventRecorder"):
        RadixCache(PageAllocator(4), 4, None)
    assert RadixCache(PageAllocator(4), 4, recorder).take_events() == [AllBlocksCleared()]
