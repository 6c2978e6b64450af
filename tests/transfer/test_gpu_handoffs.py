"""Handoffs to and from pools on a device. Most also run on a `DevicePool` of CPU tensors."""

import contextlib
import ctypes
import queue
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from kvrelay.common.config.settings import LOOPBACK, EngineSettings, WorkerSettings
from kvrelay.engine.parallel.communicator import DistributedCommunicator
from kvrelay.transfer import BackendContext, KVPoll, OneSidedBackend
from kvrelay.transfer.assembly import RankTransport
from kvrelay.transfer.backends.registry import BackendPlan, plan_backends
from kvrelay.transfer.backends.tcp_streams import ReceiveTarget
from kvrelay.transfer.ranks.rank_transfers import failure_of
from kvrelay.worker.ranks.link import ReplicatedStore
from tests.support.device_pools import (
    DESTINATIONS,
    DEVICES,
    GROUP,
    SOURCES,
    STAGED_PAGES,
    WHOLE,
    busy_default_stream,
    fill,
    holding,
    make_pool,
)


def hand_over(plan, source, destination, after_send=lambda: None):
    """Moves SOURCES to DESTINATIONS on real sockets and threads. Returns the receiver."""
    commands, transports = queue.SimpleQueue(), []
    identity = "model", "1", None, "bfloat16", (GROUP,)
    num_tokens = len(SOURCES) * GROUP.page_size
    try:
        for role, pool in (("prefill", source), ("decode", destination)):
            context = BackendContext(
                role, pool, LOOPBACK, LOOPBACK, WorkerSettings(), lambda: None, "a test's secret"
            )
            transports.append(RankTransport(plan, [context], identity, commands.put))
        prefill, decode = (transport.lane_registry for transport in transports)
        assert prefill.me.spec == decode.me.spec
        assert prefill.me.spec.checksums != "off"
        [backend] = plan.factories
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
        for transport in transports:
            transport.close()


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
    assert receiver.room.status is KVPoll.Success, failure_of(receiver)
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
    assert "checksums" in str(failure_of(receiver))


@pytest.mark.parametrize("device", DEVICES)
def test_staged_bytes_do_not_reach_the_pool_after_the_fence(device):
    pool = make_pool("device", device)
    target = ReceiveTarget(0, pool, [0, 1, 2, 3], WHOLE)
    filled = []

    def fill_and_fence_in_the_second_batch(piece):
        piece[:] = b"\1" * len(piece)
        filled.append(piece)
        if len(filled) > STAGED_PAGES:
            target.fence()

    target.land(target.claim(0, 4, GROUP.page_bytes), fill_and_fence_in_the_second_batch)
    assert pool.raw[:4].cpu().amax(1).tolist() == [1, 1, 1, 0]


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
    communicator = DistributedCommunicator(
        0, EngineSettings(), ReplicatedStore(lambda _: None), LOOPBACK, torch.device("cpu")
    )
    store = dist.PrefixStore("group", communicator._store)
    store.set("one", "1")
    assert (store.check(["one"]), store.check(["one", "two"])) == (True, False)
    assert store.clone().get("one") == b"1"
