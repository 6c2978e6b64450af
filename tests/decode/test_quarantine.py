"""Abort, drain, ack and quarantine, step by step, on the real one-sided libraries."""

import pytest

from kvrelay.common.faults import Fault
from kvrelay.transfer.safety.address_windows import FileMapper
from kvrelay.transfer.safety.pending_fences import DRAIN_WAIT_S
from kvrelay.worker.core import quarantine_restart_reason
from tests.support.pair import ONE_SIDED, Client, Side, World
from tests.support.toy import PAGE, toy_output


@pytest.fixture(params=ONE_SIDED)
def world(request):
    with World(request.param) as world:
        yield world


def abort_during_a_write(world, prefill, decode):
    """Returns the sender's background tasks, none of which has run."""
    tasks = []
    world.in_background = tasks.append
    client = Client(prefill, decode, range(3 * PAGE), 1)
    world.run_until(lambda: tasks)
    decode.role.cancel(client.calls[decode])
    assert (decode.held, decode.quarantined) == (0, 3)
    world.in_background = lambda task: task()
    return tasks


def test_the_senders_ack_frees_the_pages_without_a_fence(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    tasks = abort_during_a_write(world, prefill, decode)
    world.in_background = tasks.append
    world.step()
    assert (prefill.held, decode.quarantined) == (0, 3)
    for task in tasks:
        task()
    world.run_until_clean()
    assert (len(world.sent("drained")), world.now_s) == (1, 0)


def test_after_a_failed_write_the_ack_frees_nothing_and_only_the_fence_does(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    prefill.faults.arm("write", Fault("fail"), 1)
    client = Client(prefill, decode, range(3 * PAGE), 1)
    world.run_until(lambda: client.ended and not len(prefill.role))
    world.step()
    assert (world.sent("drained")[0].write_failed, decode.quarantined) == (True, 3)
    world.now_s += DRAIN_WAIT_S
    world.run_until_clean()


def test_a_fence_waits_for_the_healthy_rooms_that_share_its_window(world):
    stalled, healthy, decode = Side(world, "prefill"), Side(world, "prefill"), Side(world, "decode")
    bystander = Client(healthy, decode, [7] * 40, 3)
    world.step(healthy, decode)
    world.workers.remove(healthy)
    tasks = []
    world.in_background = tasks.append
    client = Client(stalled, decode, range(3 * PAGE), 1)
    world.run_until(lambda: tasks)
    world.workers[0] = healthy
    world.in_background = lambda task: task()
    decode.role.cancel(client.calls[decode])
    world.now_s += DRAIN_WAIT_S
    world.step(decode)
    assert decode.quarantined == 3
    world.run_until_clean()
    assert bystander.tokens == toy_output([7] * 40, 3)


def test_a_stream_sits_out_while_revoked_pages_drain_and_is_not_retracted(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=30)
    stream, reserved = Client(None, decode, [1], 100), Client(prefill, decode, [2] * 60, 1)
    world.step(prefill, decode)
    world.run_until(lambda: reserved.ended, decode)
    made = len(stream.tokens)
    world.step(decode, decode)
    assert (len(stream.tokens), decode.quarantined) == (made, 15)
    world.run_until_clean()
    assert (stream.tokens, decode.scheduler.totals.retractions) == (toy_output([1], 100), 0)


def test_if_the_fence_breaks_a_slow_ack_is_awaited_and_a_lost_one_asked_for(world, monkeypatch):
    def out_of_memory(mapper):
        raise OSError("out of address space")

    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=8)
    monkeypatch.setattr(FileMapper, "map", out_of_memory)
    abort_during_a_write(world, prefill, decode)
    world.now_s += 2 * DRAIN_WAIT_S
    world.step(decode)
    assert (
        decode.quarantined,
        quarantine_restart_reason(decode.scheduler, decode.transfer_manager.quarantine),
    ) == (
        3,
        None,
    )
    prefill.faults.arm("send.drained", Fault("drop"), 1)
    world.step(prefill, decode)
    assert (decode.quarantined, prefill.faults.fired()) == (3, {"send.drained:drop": 1})
    world.now_s += 1
    world.run_until_clean()
