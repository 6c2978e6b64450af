"""Pools on a device: staging, streams, checksums, the pinned host tier and NCCL.

These tests need only the engine's libraries. Most also run on a `DevicePool` of CPU tensors.
"""

import gc
import queue
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.cache.tier_moves import MoveItem, MoveKind, TierMove
from kvrelay.common.config.settings import LOOPBACK, NO_COLOCATION, EngineSettings
from kvrelay.engine.memory.pool import DevicePool, HostPool
from kvrelay.engine.parallel.communicator import DistributedCommunicator
from kvrelay.engine.tiers.assembly import build_mover
from tests.support.device_pools import (
    DESTINATIONS,
    DEVICES,
    GROUP,
    NUM_PAGES,
    SOURCES,
    STAGED_PAGES,
    WHOLE,
    busy_default_stream,
    fill,
    holding,
    make_pool,
)

# Each way that XXH3's last round can end, blocks that are padded, and a recurrent state's size.
BLOCK_SIZES = [8, 132, 256, 1024, 1028, 1088, 8192, 300_004]


@pytest.mark.parametrize("device", DEVICES)
def test_any_number_of_pages_goes_through_one_small_buffer(device):
    pool = make_pool("device", device)
    content, addresses, got = fill(pool), set(), []
    for batch in pool.read_batches(SOURCES, WHOLE):
        assert len(batch) <= STAGED_PAGES
        addresses.add(torch.frombuffer(batch[0], dtype=torch.uint8).data_ptr())
        assert torch.frombuffer(batch[0], dtype=torch.uint8).is_pinned() == (device == "cuda")
        got += map(bytes, batch)
    for _, buffers in pool.landing_batches(SOURCES):
        assert len(buffers) <= STAGED_PAGES
        addresses.add(torch.frombuffer(buffers[0], dtype=torch.uint8).data_ptr())
    assert b"".join(got) == content[SOURCES].numpy().tobytes()
    assert len(addresses) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_stalled_reader_keeps_its_bytes_and_holds_up_no_other(device):
    pool = make_pool("device", device)
    content = fill(pool)
    readers = [pool.read_batches([page], WHOLE) for page in range(5)]
    pages = [next(reader)[0] for reader in readers]
    assert b"".join(pages) == content[:5].numpy().tobytes()


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_named_extents_of_a_page_are_written(device):
    source, destination = make_pool("device", device), make_pool("device", device)
    content, size = fill(source), GROUP.block_bytes
    extents = [(size, size), (4 * size, 2 * size)]
    for buffers in source.read_batches([5], extents):
        destination.commit([9], buffers, extents)
    assert destination.checksums([9], extents) == source.checksums([5], extents)
    content[5, :size] = content[5, 2 * size : 4 * size] = 0
    assert torch.equal(destination.raw.cpu(), holding(content[[5]], [9]))


@pytest.mark.gpu
def test_staging_and_checksums_take_next_to_no_gpu_memory():
    pool = make_pool("device", "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pool.checksums(SOURCES, WHOLE)
    pool.commit(DESTINATIONS, pool.export(SOURCES), WHOLE)
    assert torch.cuda.max_memory_allocated() - before < GROUP.page_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("block_bytes", BLOCK_SIZES)
def test_a_gpu_computes_the_checksums_that_a_cpu_does(block_bytes):
    group = KVCacheSpec("recurrent", 3, 1, block_bytes // 4, 16, "float32")
    pools = [make_pool(kind, "cuda", group) for kind in ("host", "device", "pinned")]
    for pool in pools:
        fill(pool)
    for extents in ([(0, group.page_bytes)], [(2 * block_bytes, block_bytes)]):
        on_cpu, on_gpu, across_the_bus = (pool.checksums(SOURCES, extents) for pool in pools)
        assert on_gpu == on_cpu
        assert across_the_bus == on_cpu


@pytest.mark.gpu
def test_checksums_reach_pages_beyond_8_gib():
    group = replace(GROUP, num_layers=128)
    pool, host = DevicePool(group, 9000, torch.device("cuda")), HostPool(group, 1)
    pool.raw[8999].copy_(fill(host)[0])
    whole = [(0, group.page_bytes)]
    assert pool.checksums([8999], whole) == host.checksums([0], whole)


@pytest.mark.parametrize("device", DEVICES)
def test_pages_return_unchanged_from_the_host_tier(device):
    pool = make_pool("device", device)
    content, outcomes = fill(pool), queue.SimpleQueue()
    rank = SimpleNamespace(
        pools={"full": pool},
        num_pages={"full": NUM_PAGES},
        info=SimpleNamespace(groups=(GROUP,), device=device),
        sparsity=None,
        colocated_ranks=NO_COLOCATION,
    )
    mover = build_mover(rank, EngineSettings(host_cache_tokens=2 * NUM_PAGES * 16, page_size=16))
    assert mover._host["full"].raw.is_pinned() == (device == "cuda")

    def move(way, sources, targets):
        items = [MoveItem("full", b"", *pair) for pair in zip(sources, targets, strict=True)]
        mover.start(TierMove(way, items), outcomes.put)
        assert outcomes.get(timeout=30) == [True] * len(items)

    with busy_default_stream(device):
        move(MoveKind.SAVE, SOURCES, range(50, 70))
        assert torch.equal(mover._host["full"].raw[50:70], content[SOURCES])
        move(MoveKind.LOAD, range(50, 70), DESTINATIONS)
        assert b"".join(pool.export(DESTINATIONS)) == content[SOURCES].numpy().tobytes()


@pytest.mark.gpu
def test_kernels_and_backends_see_the_same_bytes_of_a_pinned_pool():
    for value in (1, 2, 3):  # A later pool may get the address of an earlier one.
        pool = make_pool("pinned", "cuda")
        assert pool.tensor.is_cuda
        pool.tensor[7].view(torch.uint8).fill_(value)
        torch.cuda.synchronize()
        assert set(pool.export([7])[0]) == {value}
        del pool
        gc.collect()


@pytest.mark.parametrize("device", DEVICES)
def test_a_group_of_one_rank_reduces_on_our_store(device):
    notes = {}
    board = SimpleNamespace(post=notes.__setitem__, read=notes.__getitem__, has=notes.__contains__)
    communicator = DistributedCommunicator(
        0, EngineSettings(), board, LOOPBACK, torch.device(device)
    )
    group, x = communicator._join("alone", 0, 1), torch.arange(4.0, device=device)
    group.allreduce([x]).wait()
    assert x.tolist() == [0, 1, 2, 3]
    assert any(key.startswith("alone") for key in notes)
    group.shutdown()
