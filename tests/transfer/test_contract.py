"""What every backend's sender and receiver must do."""

import dataclasses
import os
import random
from unittest import mock

import pytest
import torch

from kvrelay.cache.layout import NO_PAGE
from kvrelay.common.errors import InvalidRequestError, KVTransferError
from kvrelay.common.faults import Fault
from kvrelay.engine.memory.pool import DevicePool
from kvrelay.proto.handoff_pb2 import Chunk, RoomMessage
from kvrelay.transfer import CommonKVReceiver, CommonKVSender, KVPoll
from kvrelay.transfer.control.heartbeats import HEARTBEAT_INTERVAL_S
from kvrelay.transfer.control.page_ranges import encode_pages
from kvrelay.transfer.pairing import choose_backend
from kvrelay.transfer.plan import CopyRange
from kvrelay.transfer.ranks.rank_transfers import failure_of
from kvrelay.transfer.room import RETRANSMIT_INTERVAL_S
from tests.support.pair import BACKENDS, TIMEOUT_S, Side, World
from tests.support.programs import wait_for
from tests.support.stand_ins import STAND_INS
from tests.support.toy import GROUP, PAGE

SOURCES, DESTINATIONS = [9, 3, 4, 5, 20], [7, 8, 1, 30]  # Decode has the first page already.
NUM_TOKENS = 5 * PAGE - 1


class Rig:
    def __init__(self, world):
        self.world = world
        self.prefill, self.decode = Side(world, "prefill"), Side(world, "decode")
        for page in self.prefill.memory.export(SOURCES):
            page[:] = os.urandom(len(page))

    def open(self, room=1):
        prefill, decode = self.prefill.lane_registry, self.decode.lane_registry
        backend = choose_backend(prefill.me, decode.me)
        self.receiver = decode.open_receiver(room, prefill.me, backend)
        self.sender = prefill.open_sender(room, decode.me, backend, NUM_TOKENS)
        return self

    def poll(self):
        self.world.deliver()
        return self.sender.poll(), self.receiver.poll()

    def bootstrap(self):
        self.sender.invite()
        assert self.poll() == (KVPoll.Bootstrapping, KVPoll.WaitingForInput)
        self.receiver.send_destinations(1, DESTINATIONS)
        assert self.poll() == (KVPoll.WaitingForInput, KVPoll.Transferring)

    def finish(self, status=KVPoll.Success):
        self.sender.send(SOURCES, NUM_TOKENS)
        wait_for(lambda: self.poll() == (status, status), status.name, 20)

    def arrived(self):
        sent, got = self.prefill.memory.export(SOURCES[1:]), self.decode.memory.export(DESTINATIONS)
        return [a == b for a, b in zip(sent, got, strict=True)]


@pytest.fixture(params=BACKENDS + STAND_INS)
def rig(request):
    with World(request.param) as world:
        yield Rig(world).open()


@pytest.mark.parametrize(
    ("base", "arguments"), [(CommonKVSender, [None, None, 1]), (CommonKVReceiver, [None, None])]
)
@pytest.mark.parametrize(
    ("has", "lacks"), [("poll", "failure_exception"), ("failure_exception", "poll")]
)
def test_a_backend_that_lacks_a_method_cannot_be_built(base, arguments, has, lacks):
    with pytest.raises(TypeError, match=lacks):
        type("Incomplete", (base,), {has: lambda self: None})(*arguments)


def test_whole_pages_move_as_they_are_computed_and_no_others_change(rig):
    rig.bootstrap()
    rig.sender.send(SOURCES, 3 * PAGE + 1)
    wait_for(lambda: rig.poll() and rig.arrived() == [True, True, False, False], "a chunk", 20)
    assert rig.poll() == (KVPoll.Transferring, KVPoll.Transferring)
    rig.finish()
    assert all(rig.arrived())
    others = rig.decode.memory.export([page for page in range(64) if page not in DESTINATIONS])
    assert not any(any(page) for page in others)


def test_a_receiver_that_lacks_nothing_releases_the_sender(rig):
    rig.sender.invite()
    rig.poll()
    rig.receiver.send_destinations(5, [])
    assert rig.poll() == (KVPoll.Success, KVPoll.Success)


@pytest.mark.parametrize("who", ["sender", "receiver"])
def test_failed_is_final_and_both_sides_raise_its_cause(rig, who):
    rig.bootstrap()
    getattr(rig, who).abort("the first cause")
    rig.finish(KVPoll.Failed)
    rig.world.control.extend(rig.world.delivered)
    assert rig.poll() == (KVPoll.Failed, KVPoll.Failed)
    for side in (rig.sender, rig.receiver):
        side.abort("a later cause")
        with pytest.raises(KVTransferError, match="the first cause"):
            side.failure_exception()


def test_one_failed_room_does_not_condemn_the_pair(rig):
    rig.bootstrap()
    rig.sender.send(SOURCES, 2 * PAGE)
    rig.sender.poll()
    rig.receiver.abort("once")
    rig.poll()
    rig.sender.clear()
    rig.receiver.clear()
    rig.open(room=2).bootstrap()
    rig.finish()
    assert all(rig.arrived())


def test_late_messages_do_not_revive_a_cleared_room(rig):
    rig.bootstrap()
    rig.finish()
    rig.sender.clear()
    rig.receiver.clear()
    rig.world.control.extend(rig.world.delivered)
    assert rig.poll() == (KVPoll.Success, KVPoll.Success)
    assert rig.prefill.lane_registry.lanes == rig.decode.lane_registry.lanes == {}


@pytest.mark.parametrize("seed", range(10))
def test_status_only_moves_forward_when_messages_are_doubled_and_reordered(rig, seed):
    rng, statuses, computed = random.Random(seed), [], 0

    def step():
        nonlocal computed
        rig.world.control.extend(rng.sample(rig.world.delivered, min(len(rig.world.delivered), 3)))
        rng.shuffle(rig.world.control)
        statuses.append(rig.poll())
        rig.receiver.send_destinations(1, DESTINATIONS)
        for _ in range(2):
            rig.sender.send(SOURCES, computed := min(computed + rng.randint(0, 3), NUM_TOKENS))
        return statuses[-1] == (KVPoll.Success, KVPoll.Success)

    rig.sender.invite()
    wait_for(step, "success", 20)
    assert all(list(side) == sorted(side) for side in zip(*statuses, strict=True))
    assert all(rig.arrived())


def test_a_source_page_that_changed_after_it_was_sent_fails_its_checksum(rig):
    rig.bootstrap()
    rig.sender.send(SOURCES, NUM_TOKENS)
    rig.prefill.memory.export(SOURCES)[2][5] ^= 1
    rig.finish(KVPoll.Failed)
    with pytest.raises(KVTransferError, match="checksums"):
        rig.receiver.failure_exception()


def test_time_in_a_queue_fails_no_room(rig):
    def wait_long(expected):
        for _ in range(10):
            rig.world.now_s += TIMEOUT_S / 3
            assert rig.poll() == expected

    wait_long((KVPoll.Bootstrapping, KVPoll.Bootstrapping))
    rig.sender.invite()
    wait_long((KVPoll.Bootstrapping, KVPoll.WaitingForInput))
    rig.receiver.send_destinations(1, DESTINATIONS)
    wait_long((KVPoll.WaitingForInput, KVPoll.Transferring))
    rig.finish()


@pytest.mark.parametrize("lost", ["invite", "destinations", "chunk", "done"])
def test_a_lost_message_is_made_up_for(rig, lost):
    for side in (rig.prefill, rig.decode):
        side.faults.arm(f"send.{lost}", Fault("drop"), 1)

    def step():
        rig.world.now_s += RETRANSMIT_INTERVAL_S / 2
        rig.poll()
        rig.receiver.send_destinations(1, DESTINATIONS)
        rig.sender.send(SOURCES, NUM_TOKENS)
        if rig.receiver.room.status is KVPoll.Success:
            rig.receiver.clear()
        return not rig.sender.room.is_open

    rig.sender.invite()
    wait_for(step, "the room to end", 20)
    assert rig.prefill.faults.fired() | rig.decode.faults.fired() == {f"send.{lost}:drop": 1}
    assert rig.receiver.poll() is KVPoll.Success
    assert rig.world.now_s < TIMEOUT_S


def test_a_dead_peer_fails_the_room_within_3_s_and_a_stuck_one_at_its_deadline(rig):
    def wait(answering):
        started_s = rig.world.now_s
        while rig.receiver.poll() is not KVPoll.Failed:
            rig.world.now_s += HEARTBEAT_INTERVAL_S
            rig.decode.heartbeats.beat()
            rig.world.deliver() if answering else rig.world.control.clear()
        rig.receiver.clear()
        rig.sender.clear()
        return rig.world.now_s - started_s, str(failure_of(rig.receiver))

    waited_s, cause = wait(answering=False)
    assert (waited_s < 3, "prefill-0 is dead" in cause) == (True, True)
    rig.open(room=2)
    waited_s, cause = wait(answering=True)
    assert (waited_s, "prefill-0 is alive but stuck" in cause) == (TIMEOUT_S, True)


@pytest.mark.parametrize(
    ("side", "point", "action", "cause"),
    [
        ("prefill", "write", "fail", "cannot send KV to decode-1: an injected fault"),
        ("decode", "land", "fail", "an injected fault"),
        ("decode", "land", "corrupt", "checksums"),
        ("prefill", "write", "drop", "checksums|did not land"),
    ],
)
def test_a_fault_fails_its_room_and_not_the_next(rig, side, point, action, cause):
    getattr(rig, side).faults.arm(point, Fault(action), 1)
    rig.bootstrap()
    rig.sender.send(SOURCES, NUM_TOKENS)
    if (rig.world.backend, action) == ("shm", "drop"):
        rig.finish()  # The sender moves no byte, so it has none to drop.
        return

    def failed():
        rig.world.now_s += 1 if action == "drop" else 0
        return rig.poll() == (KVPoll.Failed, KVPoll.Failed)

    wait_for(failed, "the failure", 20)
    with pytest.raises(KVTransferError, match=cause):
        rig.receiver.failure_exception()
    assert getattr(rig, side).faults.fired() == {f"{point}:{action}": 1}
    rig.sender.clear()
    rig.receiver.clear()
    rig.open(room=2).bootstrap()
    rig.finish()
    assert all(rig.arrived())


def test_no_write_lands_once_the_receiver_says_that_none_may(rig):
    rig.bootstrap()
    rig.receiver.clear()
    rig.world.control.clear()  # The sender never hears of it.
    if rig.world.backend in STAND_INS:  # These have no fence, so they must never say it.
        assert (rig.receiver.start_fence(), rig.receiver.may_be_written()) == (False, True)
        return
    if rig.receiver.may_be_written():
        assert rig.receiver.start_fence()
    assert not rig.receiver.may_be_written()
    rig.sender.send(SOURCES, NUM_TOKENS)
    rig.poll()
    rig.sender.clear()
    # A later room on other pages shows that the late write has come and gone.
    rig.open(room=2).sender.invite()
    rig.poll()
    rig.receiver.send_destinations(4, [63])
    rig.poll()
    rig.finish()
    assert not any(any(page) for page in rig.decode.memory.export(DESTINATIONS))


def test_a_write_that_never_returns_fails_its_room(rig):
    rig.bootstrap()
    rig.world.in_background = lambda task: None
    rig.sender.send(SOURCES, NUM_TOKENS)
    for _ in range(2 * TIMEOUT_S):
        rig.world.now_s += 1
        rig.poll()
    with pytest.raises(KVTransferError, match="no write to decode-1 ends in time"):
        rig.receiver.failure_exception()


def test_another_incarnation_is_not_heard(rig):
    rig.sender.invite()
    rig.world.control[0].from_incarnation = "an earlier one"
    assert rig.poll() == (KVPoll.Bootstrapping, KVPoll.Bootstrapping)


def test_pages_that_were_not_asked_for_fail_the_room(rig):
    rig.bootstrap()
    chunk = Chunk(first_page=4, pages=encode_pages([1, 2]))
    rig.receiver.on_message(RoomMessage(from_incarnation="prefill-0", chunk=chunk))
    assert rig.poll() == (KVPoll.Failed, KVPoll.Failed)


@pytest.mark.parametrize("held", [[9, NO_PAGE, 4, 5, 20], SOURCES[:-1]])
def test_a_sender_that_lacks_a_wanted_page_fails_the_room_and_sends_no_other(held):
    with World("tcp") as world:
        rig = Rig(world).open()
        rig.bootstrap()
        rig.sender.send(held, NUM_TOKENS)
        rig.poll()
        assert "pages that prefill has not kept" in str(failure_of(rig.receiver))
        assert not world.sent("chunk")


def test_each_backends_classes_implement_the_contract(rig):
    assert isinstance(rig.sender, CommonKVSender)
    assert isinstance(rig.receiver, CommonKVReceiver)
    for side in (rig.sender, rig.receiver):
        with pytest.raises(RuntimeError, match="has not failed"):
            side.failure_exception()


def test_a_room_cannot_be_opened_twice(rig):
    rig.decode.transfer_manager.open_receiver(2, rig.prefill.transfer_manager.me, "")
    with pytest.raises(InvalidRequestError, match="already in use"):
        rig.decode.transfer_manager.open_receiver(2, rig.prefill.transfer_manager.me, "")


def test_pools_on_a_device_are_staged_through_the_host(monkeypatch):
    def device_pool(group, num_pages, shared):
        return DevicePool(GROUP, num_pages, torch.device("cpu"))

    monkeypatch.setattr("tests.support.toy.HostPool", device_pool)
    with World("auto") as world:
        rig = Rig(world).open()
        rig.prefill.memory.tensor.normal_()
        assert not any(rig.arrived())
        rig.bootstrap()
        rig.finish()
        assert all(rig.arrived())
        assert [offer.name for offer in rig.prefill.lane_registry.me.offers] == ["tcp"]


def test_a_device_checksum_sees_any_bit_and_any_swap_in_its_own_block():
    pool = DevicePool(dataclasses.replace(GROUP, num_layers=2), 2, torch.device("cpu"))
    pool.tensor.normal_()
    whole = [(0, pool.group.page_bytes)]
    clean, [page] = pool.checksums([1, 0], whole), pool.export([0])
    page = bytes(page)
    flips = [(int.from_bytes(page, "little") ^ 1 << bit) for bit in range(8 * GROUP.block_bytes)]
    changed = [flip.to_bytes(len(page), "little") for flip in flips] + [
        page[4:8] + page[:4] + page[8:]
    ]
    for data in changed:
        pool.commit([0], [memoryview(bytearray(data))], whole)
        sums = pool.checksums([1, 0], whole)
        assert [sums[i : i + 8] == clean[i : i + 8] for i in (0, 8, 16, 24)] == [
            True,
            True,
            False,
            True,
        ]


def test_nixl_addresses_the_receivers_own_kind_of_memory():
    """As when a GPU sends to a HiSparse worker's host pool."""
    with World("nixl") as world:
        rig = Rig(world)
        sender, receiver = (
            side.lane_registry._backends[role]["full", "nixl"]._library
            for role, side in (("prefill", rig.prefill), ("decode", rig.decode))
        )
        assert receiver.endpoint().startswith(b"DRAM ")
        with (
            mock.patch.object(sender, "agent") as agent,
            mock.patch.object(sender, "_kind", "VRAM"),
        ):
            sender._prepare(receiver.endpoint(), [CopyRange(0, 0, 8)])
        assert [call.args[1] for call in agent.get_xfer_descs.call_args_list] == ["VRAM", "DRAM"]
