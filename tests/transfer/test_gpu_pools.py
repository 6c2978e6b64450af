"""Pools on a device: staging, streams, checksums, the pinned host tier and NCCL's store.

Where a test can run without a GPU, it also runs on a `DevicePool` of CPU tensors.
"""

import contextlib
import ctypes
import gc
import queue
import random
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from kvrelay.cache.layout import CacheGroup
from kvrelay.cache.moves import Item, Move, Way
from kvrelay.common.settings import ALONE, LOOPBACK, EngineSettings, WorkerSettings
from kvrelay.engine import staging
from kvrelay.engine.mesh import DistributedMesh
from kvrelay.engine.pool import DevicePool, HostPool, PinnedPool
from kvrelay.engine.tiers.building import build_mover
from kvrelay.transfer import BackendContext, KVPoll, OneSidedBackend
from kvrelay.transfer.backends import BackendPlan, plan_backends
from kvrelay.transfer.desk import cause_of
from kvrelay.transfer.station import Station
from kvrelay.transfer.tcp_streams import Landing
from kvrelay.worker.link import SharedBoard

GROUP = CacheGroup("full", 3, 2, 64, 16, "bfloat16")
WHOLE = [(0, GROUP.page_bytes)]
NUM_PAGES, STAGED_PAGES = 48, 3
SOURCES, DESTINATIONS = (random.Random(seed).sample(range(NUM_PAGES), 20) for seed in (0, 1))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Each way that XXH3's last round can end, blocks that are padded, and a recurrent state's size.
BLOCK_SIZES = [8, 132, 256, 1024, 1028, 1088, 8192, 300_004]


@pytest.fixture(autouse=True)
def small_staging_buffers(monkeypatch):
    monkeypatch.setattr(staging, "STAGING_BYTES", STAGED_PAGES * GROUP.page_bytes)


def make_pool(kind, device, group=GROUP):
    if kind == "host":
        return HostPool(group, NUM_PAGES, shared=True)
    if kind == "pinned":
        return PinnedPool(group, NUM_PAGES, torch.device(device), shared=True)
    return DevicePool(group, NUM_PAGES, torch.device(device))


def fill(pool):
    """With random bytes, which it returns as [page][byte]."""
    generator = torch.Generator().manual_seed(0)
    content = torch.randint(256, pool.raw.shape, dtype=torch.uint8, generator=generator)
    pool.raw.copy_(content)
    return content


def holding(content, pages):
    """A pool's bytes, if it has only `content`, in `pages`."""
    expected = torch.zeros(NUM_PAGES, content.shape[1], dtype=torch.uint8)
    expected[pages] = content
    return expected


@contextlib.contextmanager
def busy_default_stream(device):
    """Fails if the block waits for a step that was queued before it."""
    if device == "cpu":
        yield
        return
    gc.collect()  # Unpinning an earlier test's memory would wait for the GPU.
    torch.cuda.synchronize()
    torch.cuda._sleep(6_000_000_000)  # About three seconds.
    yield
    still_busy = not torch.cuda.default_stream().query()
    torch.cuda.synchronize()
    assert still_busy, "the work waited for the default stream"


def hand_over(plan, source, destination, after_send=lambda: None):
    """Moves SOURCES to DESTINATIONS on real sockets and threads. Returns the receiver."""
    commands, stations = queue.SimpleQueue(), []
    identity = "model", "1", "bfloat16", (GROUP,)
    num_tokens = len(SOURCES) * GROUP.page_size
    try:
        for role, pool in (("prefill", source), ("decode", destination)):
            context = BackendContext(
                role, pool, LOOPBACK, LOOPBACK, WorkerSettings(), lambda: None, "a test's secret"
            )
            stations.append(Station(plan, [context], identity, commands.put))
        prefill, decode = (station.handoffs for station in stations)
        assert prefill.me.spec == decode.me.spec
        assert prefill.me.spec.checksums != "off"
        [backend] = plan.starters
        receiver = decode.open_receiver(1, prefill.me, backend)
        sender = prefill.open_sender(1, decode.me, backend, num_tokens)
        sender.invite()
        while receiver.poll().is_open:  # The room's own deadlines end the loop.
            with contextlib.suppress(queue.Empty):
                commands.get(timeout=0.002)()
            receiver.send_destinations(0, DESTINATIONS)
            if sender.room.status is KVPoll.WaitingForInput:
                sender.send(SOURCES, 7 * GROUP.page_size)
                sender.send(SOURCES, num_tokens)
                after_send()
            sender.poll()
        return receiver
    finally:
        for station in stations:
            station.close()


def plan_of(backend):
    return plan_backends(backend, on_gpu=True, on_loopback=True, has_rdma=False)


def routes():
    for backend, source, destination in [
        ("tcp", "device", "device"),
        ("tcp", "device", "host"),
        ("tcp", "host", "device"),
        ("shm", "host", "device"),
    ]:
        yield backend, source, destination, "cpu"
        yield pytest.param(backend, source, destination, "cuda", marks=pytest.mark.gpu)
    yield pytest.param("tcp", "device", "pinned", "cuda", marks=pytest.mark.gpu)
    yield pytest.param("shm", "host", "pinned", "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("backend", "source", "destination", "device"), list(routes()))
def test_a_prefix_larger_than_the_staging_buffer_arrives_whole(
    backend, source, destination, device
):
    source, destination = make_pool(source, device), make_pool(destination, device)
    content = fill(source)
    receiver = hand_over(plan_of(backend), source, destination)
    assert receiver.room.status is KVPoll.Success, cause_of(receiver)
    assert torch.equal(destination.raw.cpu(), holding(content[SOURCES], DESTINATIONS))


@pytest.mark.gpu
def test_a_handoff_does_not_wait_for_later_steps():
    source, destination = make_pool("device", "cuda"), make_pool("device", "cuda")
    content = fill(source)
    with busy_default_stream("cuda"):
        assert hand_over(plan_of("tcp"), source, destination).room.status is KVPoll.Success
    assert torch.equal(destination.raw.cpu(), holding(content[SOURCES], DESTINATIONS))


@pytest.mark.parametrize("device", DEVICES)
def test_a_bit_that_changes_between_a_device_and_a_host_fails_the_room(device):
    source, destination = make_pool("device", device), make_pool("host", device)
    fill(source)
    receiver = hand_over(
        plan_of("tcp"),
        source,
        destination,
        lambda: source.raw[SOURCES[-1], -1:].bitwise_xor_(1).cpu(),
    )
    assert "checksums" in str(cause_of(receiver))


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


@pytest.mark.parametrize("device", DEVICES)
def test_staged_bytes_do_not_reach_the_pool_after_the_fence(device):
    pool = make_pool("device", device)
    landing = Landing(0, pool, [0, 1, 2, 3], WHOLE)
    filled = []

    def fill_and_fence_in_the_second_batch(piece):
        piece[:] = b"\1" * len(piece)
        filled.append(piece)
        if len(filled) > STAGED_PAGES:
            landing.fence()

    landing.land(landing.claim(0, 4, GROUP.page_bytes), fill_and_fence_in_the_second_batch)
    assert pool.raw[:4].cpu().amax(1).tolist() == [1, 1, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("block_bytes", BLOCK_SIZES)
def test_a_gpu_computes_the_checksums_that_a_cpu_does(block_bytes):
    group = CacheGroup("recurrent", 3, 1, block_bytes // 4, 16, "float32")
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
        neighbours=ALONE,
    )
    mover = build_mover(rank, EngineSettings(host_cache_tokens=2 * NUM_PAGES * 16, page_size=16))
    assert mover._host["full"].raw.is_pinned() == (device == "cuda")

    def move(way, sources, targets):
        items = [Item("full", b"", *pair) for pair in zip(sources, targets, strict=True)]
        mover.start(Move(way, items), outcomes.put)
        assert outcomes.get(timeout=30) == [True] * len(items)

    with busy_default_stream(device):
        move(Way.SAVE, SOURCES, range(50, 70))
        assert torch.equal(mover._host["full"].raw[50:70], content[SOURCES])
        move(Way.LOAD, range(50, 70), DESTINATIONS)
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
def test_a_one_sided_library_writes_on_a_thread_that_is_bound_to_the_gpu(device, monkeypatch):
    source, destination = make_pool("device", device), make_pool("device", device)
    bound, seen = set(), []
    bind = source.bind_thread
    monkeypatch.setattr(source, "bind_thread", lambda: (bind(), bound.add(threading.get_ident())))

    def write(endpoint, copies):
        context = ctypes.c_void_p()
        if device == "cuda":
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        seen.append((threading.get_ident() in bound, bool(context.value)))

    library = mock.Mock(write=write, endpoint=lambda: b"")
    plan = BackendPlan({"mine": lambda context: OneSidedBackend("mine", library, context)}, False)
    hand_over(plan, source, destination)
    assert set(seen) == {(True, device == "cuda")}


def test_torch_can_ask_our_store_whether_keys_are_set():
    mesh = DistributedMesh(
        0, EngineSettings(), SharedBoard(lambda _: None), LOOPBACK, torch.device("cpu")
    )
    store = dist.PrefixStore("group", mesh._store)
    store.set("one", "1")
    assert (store.check(["one"]), store.check(["one", "two"])) == (True, False)
    assert store.clone().get("one") == b"1"


@pytest.mark.parametrize("device", DEVICES)
def test_a_group_of_one_rank_reduces_on_our_store(device):
    board = SharedBoard(lambda _: None)
    mesh = DistributedMesh(0, EngineSettings(), board, LOOPBACK, torch.device(device))
    group, x = mesh._join("alone", 0, 1), torch.arange(4.0, device=device)
    group.allreduce([x]).wait()
    assert x.tolist() == [0, 1, 2, 3]
    assert any(key.startswith("alone") for key in board._notes)
    group.shutdown()
