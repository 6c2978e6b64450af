"""The faults that take pages away from a worker keep taking them until they are cleared."""

from kvrelay.common.faults import Fault, FaultPoints
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.worker.fault_injection import PageHoarder
from tests.support.multi_rank import QUEST
from tests.support.toy import toy_engine


def test_a_hoard_also_takes_the_pages_that_come_back_later():
    scheduler, faults = toy_engine(num_pages=64).scheduler, FaultPoints(enabled=True)
    cache, hoarder = scheduler.kv_cache.cache, PageHoarder(faults, scheduler)
    cache.grow(stream := cache.acquire([], None), 30)
    faults.arm("loop", Fault("hoard", 60, spare_pages=10), 1)
    assert hoarder.between_steps()
    cache.release(stream)
    assert (hoarder.between_steps(), cache.counts().free) == (True, 10)
    faults.clear()
    assert (hoarder.between_steps(), cache.counts().free) == (False, 64)


def test_a_squeeze_also_takes_the_device_pages_that_come_back_later():
    scheduler, faults = toy_engine().scheduler, FaultPoints(enabled=True)
    scheduler.kv_cache.residency = HiSparseCoordinator(QUEST, 20, 8)
    allocator, hoarder = scheduler.kv_cache.residency.allocator, PageHoarder(faults, scheduler)
    reserved = allocator.allocate(12)
    faults.arm("loop", Fault("squeeze", 60), 1)
    assert hoarder.between_steps()
    allocator.free(reserved)
    assert (hoarder.between_steps(), allocator.num_free) == (True, 0)
    faults.clear()
    assert (hoarder.between_steps(), allocator.num_free) == (False, 20)
